"""Streams completions from a server while a test disturbs it."""

import contextlib
import json
import uuid


@contextlib.contextmanager
def streaming(server, streams, tokens):
    """Starts streams, and runs the block once each has begun. The yielded list then gets their tokens and logprobs."""
    body = {"max_tokens": tokens, "logprobs": 0, "stream": True, "ignore_eos": True, "return_token_ids": True}
    body["cache_salt"] = uuid.uuid4().hex  # or a replica that served an earlier batch would have no page to fetch
    calls = [server.send("/v1/completions", body | {"prompt": [i + 1] * 40, "seed": i}) for i in range(streams)]
    replies = [call.getresponse() for call in calls]
    results = []
    firsts = [reply.readline() for reply in replies]
    yield results
    for first, reply in zip(firsts, replies, strict=True):
        *events, done = [line.removeprefix(b"data: ") for line in (first + reply.read()).splitlines() if line]
        choices = [json.loads(event)["choices"][0] for event in events]
        pairs = (zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True) for c in choices if c["logprobs"])
        results.append([pair for chunk in pairs for pair in chunk])
        assert done == b"[DONE]" and len(results[-1]) == tokens
