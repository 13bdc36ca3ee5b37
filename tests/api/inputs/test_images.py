"""From what a client sends to a prompt with images. The only hosts here are servers that the tests start."""

import base64
import contextlib
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import AddedToken

from shoal.api.errors import ApiError
from shoal.api.inputs import image_fetching
from shoal.api.pooling.inputs import prepare_input_requests
from shoal.api.pooling.protocol import PoolingInputBody
from shoal.api.responses.protocol import parse_responses_body, to_chat_body, to_stored_item
from shoal.api.sglang_generate import GenerateReply
from shoal.configs.errors import StartupError
from shoal.models.vision.decoding import decode_image
from tests.support.models.checkpoints import edit_json
from tests.support.models.images import (
    IMAGE_TOKEN,
    VISION_CHAT_TEMPLATE,
    data_url,
    hf_image_processor,
    image_file_bytes,
    new_frontend,
    noise_image,
    user_messages,
)

PICTURE = noise_image(60, 36)
FILE = image_file_bytes(PICTURE)


@pytest.fixture(scope="module")
def folder(seeded):
    return seeded("qwen3_vl")[0]


def prompt_of(frontend, *parts, **options):
    return frontend.prepare_chat({"messages": user_messages(*parts, **options)}).requests()[0]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_pictures_of_any_shape_are_cut_as_transformers_cuts_them(seeded, family):
    geometry = new_frontend(seeded(family)[0]).model_config.spec.vision.geometry
    rng = random.Random(0)
    for size in [
        (1, 1),
        (48, 48),
        (199, 1),
        (2, 300),
        *((rng.randint(1, 199), rng.randint(1, 199)) for _ in range(60)),
    ]:
        expected = hf_image_processor(family)([picture := noise_image(*size)], return_tensors="pt")
        pieces = torch.tensor(np.array(geometry.preprocess(picture, False)))
        layout = geometry.token_layout(size, False)
        if family == "idefics3":
            torch.testing.assert_close(pieces, expected.pixel_values[0], atol=1e-6, rtol=0)
        else:
            assert expected.image_grid_thw.tolist() == [
                [1, layout.tokens_per_run // layout.num_columns * 2, layout.num_columns * 2]
            ]
        assert layout.num_runs == len(pieces)


def test_low_detail_takes_one_tile_and_is_another_image_to_the_cache(seeded):
    frontend = new_frontend(seeded("idefics3")[0])
    (high,), (low,) = (prompt_of(frontend, PICTURE, detail=detail).images for detail in ("high", "low"))
    assert (len(high.run_starts), len(low.run_starts)) == (5, 1) and high.digest != low.digest


@pytest.mark.parametrize(("family", "tokens"), [("idefics3", 5 * 9), ("qwen3_vl", 64)])
def test_the_operator_can_have_large_pictures_scaled_down(seeded, tmp_path, family, tokens):
    shutil.copytree(seeded(family)[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "preprocessor_config.json", size={"longest_edge": 144})
    usual, limited = (new_frontend(tmp_path, max_image_tokens=most) for most in (None, 64))
    counts = [prompt_of(frontend, noise_image(200, 200)).prompt.count(IMAGE_TOKEN) for frontend in (usual, limited)]
    assert counts[0] > 64 and counts[1] == tokens


def test_a_picture_is_taken_as_a_viewer_shows_it():
    def seen(picture, *kind, **options):
        return np.asarray(decode_image(image_file_bytes(picture, *kind, **options))).astype(int)

    rotation = Image.Exif()
    rotation[0x0112] = 6
    assert np.array_equal(seen(PICTURE.rotate(90, expand=True), exif=rotation), PICTURE)
    assert seen(PICTURE, "JPEG", exif=rotation).shape == (60, 36, 3)
    plain = {
        (255, 255, 255): [Image.new("RGBA", (8, 8), (9, 9, 9, 0)), Image.new("LA", (8, 8), (9, 0))],
        (255, 127, 127): [Image.new("RGBA", (8, 8), (255, 0, 0, 128))],
        (100, 100, 100): [Image.new("L", (8, 8), 100), Image.new("I;16", (8, 8), 100 * 257)],
    }
    for colour, pictures in plain.items():
        assert all((seen(picture) == colour).all() for picture in pictures)
    assert (seen(Image.new("P", (8, 8), 0), "GIF", transparency=0) == 255).all()
    assert abs(seen(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG") - (0, 255, 255)).max() < 3
    assert np.array_equal(seen(PICTURE, "WEBP", lossless=True), seen(PICTURE, "BMP"))


def test_base64_as_encoders_write_it(folder):
    wrapped = base64.encodebytes(FILE).decode()
    safe = base64.urlsafe_b64encode(FILE).decode().rstrip("=")
    for url in (f"DATA:image/jpeg;name=a;BASE64,{wrapped}", f"data:;base64,{safe}"):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
        assert new_frontend(folder).prepare_chat({"messages": messages}).requests()[0].images[0].data == FILE


def test_the_image_token_in_a_users_text_takes_no_image(folder):
    request = prompt_of(new_frontend(folder), "<image>", PICTURE, "a<image>", PICTURE)
    assert [image.run_starts for image in request.images] == [(7,), (26,)] and request.prompt.count(
        IMAGE_TOKEN
    ) == 2 * 15 + 2
    assert not prompt_of(new_frontend(folder), "<image>").images


def test_an_image_token_that_the_template_writes_reaches_a_pooling_prompt(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=VISION_CHAT_TEMPLATE + "<image>")
    processor = prepare_input_requests(
        new_frontend(tmp_path, convert="embed"), PoolingInputBody(messages=user_messages("a"))
    )
    assert processor.requests()[0].prompt[-1] == IMAGE_TOKEN


def test_tokenize_gives_a_texts_own_pieces_and_counts_an_images_tokens(folder):
    frontend = new_frontend(folder)
    frontend.model_config.tokenizer.add_tokens([AddedToken("<wide>", rstrip=True)])
    assert frontend.tokenize({"prompt": "<wide> ", "return_token_strs": True})["token_strs"][-1] == "<wide> "
    seen = frontend.tokenize({"messages": user_messages(PICTURE), "return_token_strs": True})
    assert seen["tokens"].count(IMAGE_TOKEN) == seen["token_strs"].count("<image>") == 15


def test_responses_and_rollouts_make_the_prompt_that_a_chat_does(folder):
    frontend = new_frontend(folder)
    url = data_url(PICTURE)
    chat = prompt_of(frontend, "a", PICTURE)
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url, "detail": "auto"}]
    body, _ = parse_responses_body({"input": [{"role": "user", "content": parts}]})
    processors = [frontend.prepare_chat(to_chat_body(body, [to_stored_item(item, "id") for item in body.input]))]
    processors += [
        GenerateReply(frontend, content).output_processor
        for content in (
            {"input_ids": chat.prompt, "image_data": [url]},
            {"input_ids": [chat.prompt], "image_data": [[url.partition(",")[2]]]},
        )
    ]
    assert [(processor.requests()[0].prompt, processor.requests()[0].images) for processor in processors] == [
        (chat.prompt, chat.images)
    ] * 3
    (text,) = GenerateReply(frontend, {"text": "a<image>", "image_data": url}).output_processor.requests()
    assert text.images[0].runs == [range(2, 17)]
    for content, cause in [
        ({"text": "a"}, "places for 0 images"),
        ({"input_ids": [IMAGE_TOKEN]}, "take 15 image tokens"),
        ({"input_ids": [IMAGE_TOKEN, 1] * 15}, "runs of 15"),
    ]:
        with pytest.raises(ApiError, match=cause):
            GenerateReply(frontend, content | {"image_data": url})
    for nothing in ([None], [[]], [""], []):
        assert not GenerateReply(frontend, {"text": "a", "image_data": nothing}).output_processor.requests()[0].images
    with pytest.raises(ApiError, match="a session"):
        GenerateReply(frontend, {"text": "<image>", "image_data": url}, history=[])


@pytest.mark.parametrize(
    ("parts", "settings", "cause"),
    [
        ([PICTURE, b"GIF"], {}, "image 2: it is in none of the formats"),
        ([image_file_bytes(PICTURE, "TIFF")], {}, "none of the formats"),
        ([FILE[:900]], {}, "cannot be read"),
        (["data:image/png;base64,@@@@"], {}, "base64 is not valid"),
        (["data:image/svg+xml,<svg/>"], {}, "must have the form"),
        (["file:///picture.png"], {}, "must begin with data:"),
        ([PICTURE], {"max_image_bytes": "1KB"}, "limit of 1,000 bytes"),
        ([image_file_bytes(Image.new("1", (8000, 8000)))], {}, "8000 by 8000 pixels"),
        ([noise_image(402, 2)], {}, "200 times the other"),
        ([PICTURE] * 11, {"max_image_pixels": 60 * 36}, "image 11: .* 10 times"),
        ([PICTURE] * 129, {}, "the limit is 128"),
        ([PICTURE] * 3, {"max_model_len": 40}, "image 3: .* the images take 45"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(folder, parts, settings, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        prompt_of(new_frontend(folder, **settings), *parts)
    assert refusal.value.status == 400


@contextlib.contextmanager
def host():
    """Gives its address and the paths that it is asked for."""
    requested_paths = []
    stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            target = self.path if self.path == "/loop" else self.path.partition("/to/")[2]
            self.send_response(302 if target else 404 if self.path == "/missing" else 200)
            self.send_header("location", target)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(FILE)
                while self.path == "/endless":
                    self.wfile.write(FILE)
            stopping.wait(60 * (self.path == "/slow"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requested_paths
        finally:
            stopping.set(), server.shutdown()


def test_only_allowed_hosts_are_asked_at_every_redirect(folder, monkeypatch):
    with host() as (first, _), host() as (second, _), host() as (forbidden, requested_paths):
        frontend = new_frontend(folder, allow_image_host=[first, second, "127.0.0.1"], max_image_bytes=1 << 20)
        for path in ("/", "/to//again", f"/to/http://{second}/"):
            assert prompt_of(frontend, f"http://{first}{path}").images[0].data == FILE
        refusals = {
            f"{forbidden}/": "is not allowed",
            f"{first}@{forbidden}/": "is not allowed",
            f"{first}/to/http://{forbidden}/": "is not allowed",
            f"{first}/to/file:///picture.png": "must begin with",
            f"{first}/loop": "more than 5 times",
            f"{first}/missing": "status 404",
            f"{first}/endless": "larger than the limit",
            f"{first}/slow": "did not come within",
        }
        for rest, cause in refusals.items():
            monkeypatch.setattr(image_fetching, "FETCH_TIMEOUT_SECONDS", 0.2 if "slow" in rest else 60)
            with pytest.raises(ApiError, match=cause):
                prompt_of(frontend, f"http://{rest}")
        with pytest.raises(ApiError, match="allow-image-host"):
            prompt_of(new_frontend(folder), f"http://{forbidden}/")
        assert not requested_paths
    with pytest.raises(ApiError, match="could not be fetched"):
        prompt_of(frontend, f"http://{first}/")


def test_which_urls_a_list_of_hosts_allows(folder):
    hosts = ("a.test", "*.b.test", "c.test:81", "[::1]:82")
    for url in ("https://A.test/x", "http://a.test:80", "http://x.y.b.test", "http://c.test:81", "http://[::1]:82"):
        assert image_fetching.is_host_allowed(image_fetching.URL(url), hosts)
    for url in (
        "http://a.test:81",
        "http://xa.test",
        "http://a.test.x",
        "http://b.test",
        "http://xb.test",
        "http://c.test",
    ):
        assert not image_fetching.is_host_allowed(image_fetching.URL(url), hosts)
    with pytest.raises(StartupError, match="no scheme or path"):
        new_frontend(folder, allow_image_host="https://a.test")
