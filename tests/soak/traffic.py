"""Seeded calls of every kind, and what came of each."""

import asyncio
import hashlib
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp

from tests.support.models.checkpoints import PROSE

MODEL_NAME = "soaked"
ADAPTERS = ("first", "second")
TIMEOUT_SECONDS = 600  # seconds; longer than the fleet holds a call
BROKEN_CONNECTION = (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError)

_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 60}, "count": {"type": "integer"}},
    "required": ["name", "count"],
    "additionalProperties": False,
}


@dataclass
class SoakRequest:
    """One call of the soak, and its outcome once it has been sent."""

    id: str
    path: str
    body: dict
    leaves_after: int | None = None  # tokens, after which its client hangs up
    sent: float = 0.0
    ended: float = 0.0
    failure: str | None = None
    was_cut: bool = False  # its connection broke
    tokens: int = 0
    longest_pause: float = 0.0
    digest: str = field(default="", repr=False)  # of each choice's tokens, logprobs, text and finish


def make_request(seed, number):
    rng = random.Random(f"{seed}/{number}")

    def prose(most):
        start = rng.randrange(len(PROSE) - most)
        return PROSE[start : start + rng.randint(8, most)]

    # A few openings are common, so that caches, stores and donors all get hits.
    start = 300 * rng.randrange(6)
    opening = PROSE[start : start + rng.choice([0, 100, 300, 500])]
    text = opening + prose(150)
    length = rng.choice([1, 20, 60, 150, 300])
    body = {
        "model": rng.choice([MODEL_NAME, MODEL_NAME, *ADAPTERS]),
        "seed": number,
        "temperature": rng.choice([0, 0.7, 1]),
    }
    plain = body | {"prompt": text, "max_tokens": length, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}
    chat = body | {"messages": [{"role": "user", "content": text}], "max_tokens": length, "logprobs": True}
    chat |= {"return_token_ids": True}
    schema = {"type": "json_schema", "json_schema": {"name": "thing", "schema": _SCHEMA}}
    sampling = {"max_new_tokens": length, "sampling_seed": number, "top_p": 0.9, "ignore_eos": True}
    response = body | {"input": text, "max_output_tokens": max(length, 16), "include": ["message.output_text.logprobs"]}
    kinds = [
        (5, "/v1/completions", plain | {"stream": True}, None),
        (1, "/v1/completions", plain | {"stream": True, "n": 3, "temperature": 1, "presence_penalty": 0.5}, None),
        (1, "/v1/completions", plain | {"stream": True, "max_tokens": 300}, rng.randint(1, 100)),
        (1, "/v1/completions", plain | {"echo": True, "priority": rng.randint(-1, 1)}, None),
        (2, "/v1/chat/completions", chat | {"stream": True}, None),
        (1, "/v1/chat/completions", chat | {"response_format": schema}, None),
        (1, "/generate", {"text": text, "sampling_params": sampling, "return_logprob": True}, None),
        (1, "/v1/responses", response, None),
    ]
    (kind,) = rng.choices(kinds, [kind[0] for kind in kinds])
    return SoakRequest(f"soak-{number}", *kind[1:])


async def send_request(session, call):
    call.sent = time.monotonic()
    try:
        async with session.post(call.path, json=call.body, headers={"X-Request-Id": call.id}) as reply:
            if not reply.ok:
                raise ValueError(f"{reply.status} {await reply.text()}")
            choices = await _read_stream(reply, call) if call.body.get("stream") else _read_whole(await reply.json())
        call.tokens = sum(len(tokens) for tokens, *_ in choices)
        if call.body.get("ignore_eos") and call.body.get("stream"):
            due = call.leaves_after or len(choices) * call.body["max_tokens"]
            if call.tokens != due:
                raise ValueError(f"it had {call.tokens} tokens, not {due}")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        call.failure = repr(error)
        call.was_cut = isinstance(error, BROKEN_CONNECTION)
    else:
        call.digest = hashlib.sha256(json.dumps(choices).encode()).hexdigest()
    call.ended = time.monotonic()
    return call


def _read_choice(choice):
    logprobs = choice.get("logprobs") or {}
    scores = logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content") or ()]
    text = (choice.get("delta") or choice.get("message") or {}).get("content") or choice.get("text") or ""
    finish = [choice["finish_reason"]] if choice["finish_reason"] else []
    return choice.get("token_ids") or [], scores, list(text), finish


def _read_whole(reply):
    if "choices" in reply:
        return [_read_choice(choice) for choice in reply["choices"]]
    if "meta_info" in reply:
        info = reply["meta_info"]
        return [(reply["output_ids"], info["output_token_logprobs"], reply["text"], info["finish_reason"])]
    parts = [part for item in reply["output"] for part in item["content"]]
    return [
        ([entry for part in parts for entry in part["logprobs"]], [part["text"] for part in parts], reply["status"])
    ]


async def _read_stream(reply, call):
    choices = [([], [], [], []) for _ in range(call.body.get("n", 1))]
    last_chunk_time = None
    async for line in reply.content:
        if not line.startswith(b"data: {"):
            continue
        if "error" in (chunk := json.loads(line[6:])):
            raise ValueError(chunk["error"])
        now = time.monotonic()
        call.longest_pause = max(call.longest_pause, now - (last_chunk_time or now))
        last_chunk_time = now
        for choice in chunk["choices"]:
            for so_far, new in zip(choices[choice["index"]], _read_choice(choice), strict=True):
                so_far += new
        if call.leaves_after and len(choices[0][0]) >= call.leaves_after:
            reply.close()
            return [[part[: call.leaves_after] for part in choices[0][:2]]]
    if any(len(finishes) != 1 for *_, finishes in choices):
        raise ValueError("a choice did not finish just once")
    return choices


class SoakTraffic:
    """Closed-loop clients, and every call that they have sent."""

    def __init__(self, session, seed, clients):
        self.calls = []
        self._session = session
        self._seed = seed
        self._clients = clients

    async def until(self, moment):
        """Runs the clients until that time. Each sends its next call as its last one ends."""

        async def client():
            while time.monotonic() < moment:
                call = make_request(self._seed, len(self.calls))
                self.calls.append(call)
                if (await send_request(self._session, call)).failure:
                    await asyncio.sleep(1)

        await asyncio.gather(*(client() for _ in range(self._clients)))
