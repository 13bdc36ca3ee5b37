import contextlib
import json
import uuid


@contextlib.contextmanager
def streaming(server, streams, tokens):
    """The body runs once every stream has begun. Afterwards the list holds each one's tokens and logprobs."""
    ask = {"max_tokens": tokens, "logprobs": 0, "stream": True, "ignore_eos": True, "return_token_ids": True}
    ask["cache_salt"] = uuid.uuid4().hex  # or a replica that served an earlier lot would have no page to fetch
    calls = [server.send("/v1/completions", ask | {"prompt": [i + 1] * 40, "seed": i}) for i in range(streams)]
    replies, results = [call.getresponse() for call in calls], []
    firsts = [reply.readline() for reply in replies]
    yield results
    for first, reply in zip(firsts, replies, strict=True):
        *events, done = [line.removeprefix(b"data: ") for line in (first + reply.read()).splitlines() if line]
        choices = [json.loads(event)["choices"][0] for event in events]
        pairs = (zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True) for c in choices if c["logprobs"])
        results.append([pair for chunk in pairs for pair in chunk])
        assert done == b"[DONE]" and len(results[-1]) == tokens
