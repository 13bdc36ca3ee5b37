"""The clients' rollouts, from a small HTTP server that runs `/generate` on a real engine."""

import asyncio
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import shoal
from shoal.api.errors import ApiError
from shoal.api.sglang_generate import GenerateReply
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.images import image_file_bytes, new_frontend, noise_image, user_messages

PROMPT = list(range(60, 80))
PICTURE = noise_image(60, 36)
OPTIONS = {"max_tokens": 3, "ignore_eos": True, "seed": 5}


@pytest.fixture(scope="module")
def frontend(seeded):
    return new_frontend(seeded("qwen3_vl")[0], max_logprobs=256)


@pytest.fixture(scope="module")
def url(seeded, frontend):
    engine = new_engine(seeded("qwen3_vl")[0], max_model_len=256, kv_cache_memory_bytes=4 << 20)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                reply = GenerateReply(frontend, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                for outputs in run_requests(engine, *reply.output_processor.requests()).values():
                    reply.output_processor.process_outputs(outputs)
                status, body = 200, reply.build_materialized_body()
            except ApiError as error:
                status, body = error.status, error.body()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_kind_of_logprob_is_that_of_transformers(seeded, frontend, url):
    client = shoal.Client(url)
    asked = {"top_logprobs": 256, "prompt_logprobs": 2, "logprob_token_ids": torch.tensor([9, 4])}
    (rollout,) = client.generate(PROMPT, **OPTIONS, **asked, logprob_start_len=3)
    with torch.no_grad():
        logits = seeded("qwen3_vl")[1](torch.tensor([PROMPT + rollout.token_ids])).logits
    expected = logits[0, 3:-1, : frontend.model_config.vocab_size].log_softmax(1)
    assert rollout.prompt_logprobs == pytest.approx(expected[range(16), PROMPT[4:]].tolist(), abs=1e-3)
    tops = rollout.prompt_top_logprobs + rollout.top_logprobs
    named = rollout.prompt_token_id_logprobs + rollout.token_id_logprobs
    for top, by_id, count, row in zip(tops, named, [2] * 16 + [256] * 3, expected, strict=True):
        assert list(top.values()) == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)
        assert top | by_id == pytest.approx({token: float(row[token]) for token in [*top, 9, 4]}, abs=1e-3)

    # A teacher scores the student's most likely tokens at each position.
    rows = [list(top) for top in rollout.prompt_top_logprobs]
    (scored,) = client.generate(PROMPT, max_tokens=0, logprob_start_len=3, prompt_logprob_token_ids=rows)
    assert scored.prompt_token_id_logprobs == rollout.prompt_top_logprobs
    (plain,) = client.generate(PROMPT, **OPTIONS)
    assert (plain.logprobs, plain.top_logprobs, plain.prompt_logprobs) == (rollout.logprobs, None, None)


def test_chats_and_images_in_each_form_give_the_rollouts_of_their_tokens(url, frontend, tmp_path):
    client = shoal.Client(url)
    path = tmp_path / "picture.png"
    path.write_bytes(image_file_bytes(PICTURE))
    chats = [user_messages("what is", PICTURE), user_messages("hello")]
    prompts = [frontend.tokenize({"messages": chat})["tokens"] for chat in chats]
    expected = client.chat(chats, **OPTIONS, n=2)
    assert [rollout.prompt_token_ids for rollout in expected[::2]] == prompts
    for image in (PICTURE, [path], path.read_bytes()):
        assert client.generate(prompts, images=[image, None], **OPTIONS, n=2) == expected
    for source in ({"image": PICTURE}, {"path": str(path)}):
        content = [{"type": "text", "text": "what is"}, {"type": "image", **source}]
        assert client.chat([{"role": "user", "content": content}], **OPTIONS) == expected[:1]
    assert client.generate(prompts[0], images=noise_image(60, 36, 1), **OPTIONS) != expected[:1]
    with pytest.raises(shoal.ClientError, match="exclude each other"):  # so the template's options reach the server
        client.chat(chats[1], add_generation_prompt=True, continue_final_message=True)
    assert asyncio.run(shoal.AsyncClient(url).chat(chats, **OPTIONS, n=2)) == expected
    with pytest.raises(ValueError, match="one entry for each of the 2 prompts"):
        client.generate(prompts, images=[PICTURE])
    with pytest.raises(shoal.ClientError, match="neither a session nor image_data"):
        client.chat(chats[1], images=PICTURE)


def test_a_client_and_its_errors_can_be_pickled(url):
    client, async_client = pickle.loads(pickle.dumps((shoal.Client(url), shoal.AsyncClient(url))))
    with client:
        assert client.generate(PROMPT, **OPTIONS) == asyncio.run(async_client.generate(PROMPT, **OPTIONS))
        with pytest.raises(shoal.ClientError) as caught:
            client.generate(PROMPT, weight_version="other")
    assert pickle.loads(pickle.dumps(caught.value)).status == 409
