"""Measures the API's costlier features: chat with a schema, hostile schemas, a folder of schemas, and embeddings."""

import argparse
import asyncio
import itertools
import json
import random
import shlex
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp

from shoal.ops.bench.harness import servers
from shoal.ops.bench.harness.workloads import WORKLOADS

Json = dict[str, Any]

_PERSON = {
    "name": {"type": "string"},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["author", "editor", "reader"]},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}},
}
# Too long to end within the workload's tokens.
_PEOPLE = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON]}}
_PROSE = """the river ran past a small town where people kept boats and grew apples while their children learned to
read old maps of distant coasts because every winter brought storms that changed harbours bridges roads and markets"""


def _text(words: int) -> str:
    return " ".join(random.choices(_PROSE.split(), k=words))


def _session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(1800))


async def _stream(session: aiohttp.ClientSession, words: int, tokens: int, **fields: Any) -> list[float]:
    """Streams a chat with a random prompt of `words` words, and returns the time at which each chunk arrived."""
    body = {"messages": [{"role": "user", "content": _text(words)}], "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True} | fields
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        chunks = [(time.perf_counter(), line) async for line in reply.content if line.startswith(b"data: {")]
    if json.loads(chunks[-1][1][6:])["choices"][0]["finish_reason"] != "length":
        raise RuntimeError("a reply ended before its tokens were made")
    return [when for when, _ in chunks]


async def _rate(session: aiohttp.ClientSession, schemas: list[Json | None]) -> float:
    """Runs one chat for each schema, at the chat workload's concurrency, and returns the tokens per second."""
    load = WORKLOADS["chat"]
    pending = iter(schemas)

    async def run_stream() -> None:
        for schema in pending:
            await _stream(session, load.prompt_tokens - 40, load.output_tokens, guided_json=schema)

    began = time.perf_counter()
    await asyncio.gather(*(run_stream() for _ in range(load.streams)))
    return len(schemas) * load.output_tokens / (time.perf_counter() - began)


async def schema_rate(url: str, runs: int) -> None:
    """Compares the rate of plain chat with that under one shared schema, and under a new schema per request."""
    count = WORKLOADS["chat"].prompts
    rates: dict[str, list[float]] = {"plain": [], "one schema": [], "a new schema each": []}
    async with _session(url) as session:
        await _stream(session, 8, 8, guided_json=_PEOPLE)
        for _ in range(runs):
            kinds: list[list[Json | None]] = [[None], [_PEOPLE], [_PEOPLE | {"title": _text(5)} for _ in range(count)]]
            for name, schemas in zip(rates, kinds, strict=True):
                rates[name].append(await _rate(session, list(itertools.islice(itertools.cycle(schemas), count))))
    for name, samples in rates.items():
        share = statistics.median(samples) / statistics.median(rates["plain"])
        print(f"chat, {name}: {statistics.median(samples):.0f} tokens/s, {share:.0%}")


def _hostile(number: int) -> Json:
    """Returns a costly constraint. By `number` it is large, slow at each token, ambiguous, or exponential to
    compile.
    """
    property_names = [f"{number}{_text(1)}{i}" for i in range(20_000)]
    kinds: list[Json] = [
        {"guided_json": {"type": "object", "properties": {name: {"type": "integer"} for name in property_names}}},
        {"guided_regex": f"[a-z ]*[a-m][a-z ]{{{200 + number}}}x"},
        {"guided_grammar": f'start: a+ "{number}"\na: a a | a a a | /[a-z ]/'},
        {"guided_json": {"allOf": [{"anyOf": [{"pattern": f"{i}{j}{number}"} for j in "abc"]} for i in range(12)]}},
    ]
    return kinds[number % len(kinds)]


async def beside_hostile(url: str) -> None:
    """Compares a stream's gaps between tokens alone, and while two clients send hostile constraints."""
    async with _session(url) as session:
        outcomes = Counter[int]()

        async def attack(first: int) -> None:
            for number in itertools.count(first):
                constraint = hostile[number % len(hostile)]
                body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 32} | constraint
                async with session.post("/v1/chat/completions", json=body) as reply:
                    outcomes[reply.status] += 1

        hostile = [_hostile(number) for number in range(64)]
        for name, attackers in (("alone", 0), ("beside hostile schemas", 2)):
            tasks = [asyncio.create_task(attack(33 * i)) for i in range(attackers)]
            gaps = [1000 * (b - a) for a, b in itertools.pairwise(await _stream(session, 8, 1500))]
            for task in tasks:
                task.cancel()
            print(f"a stream {name}: {statistics.median(gaps):.0f} ms between tokens, at worst {max(gaps):.0f}")
        print(f"the hostile calls' statuses: {dict(outcomes)}")


async def try_schemas(url: str, folder: Path) -> None:
    """Generates under each JSON schema in the folder, and counts the refused, cut, valid and invalid replies."""
    import jsonschema

    outcomes = Counter[str]()
    pending = iter(sorted(folder.glob("*.json")))

    async def run_stream(session: aiohttp.ClientSession) -> None:
        for path in pending:
            schema = json.loads(path.read_bytes())
            body = {"messages": [{"role": "user", "content": "Give a short example in JSON."}], "max_tokens": 400}
            async with session.post("/v1/chat/completions", json=body | {"guided_json": schema, "seed": 0}) as reply:
                answer = await reply.json()
            if not reply.ok:
                outcomes["refused"] += 1
                print(f"{path.name}: {answer['error']['message'][:150]}")
            elif answer["choices"][0]["finish_reason"] == "length":
                outcomes["cut by length"] += 1
            else:
                validator = jsonschema.validators.validator_for(schema)(schema)
                document = json.loads(answer["choices"][0]["message"]["content"])
                errors = [error.message for error in validator.iter_errors(document)]
                outcomes["invalid" if errors else "valid"] += 1
                if errors:
                    print(f"{path.name}: INVALID: {errors[0][:150]}")

    async with _session(url) as session:
        await asyncio.gather(*(run_stream(session) for _ in range(32)))
    print(dict(outcomes))


async def embeddings(url: str, model: str, runs: int) -> None:
    """Compares the texts embedded per second with sentence-transformers, on three loads.

    On two Ice Lake cores, Shoal and sentence-transformers embedded 247 and 185 texts a second in calls of 512 short
    texts (5 to 40 words), 40 and 36 in calls of 128 long ones (100 to 220 words), and 96 and 50 with one short text a
    call.
    """
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(model, device="cpu")
    loads = {  # words in a text, texts in a call, and calls
        "short texts": (range(5, 40), 512, 2),
        "passages": (range(100, 220), 128, 2),
        "one at a time": (range(5, 40), 1, 256),
    }
    async with _session(url) as session:

        async def embed_with_shoal(texts: list[str]) -> None:
            body = {"input": texts, "encoding_format": "base64"}
            async with session.post("/v1/embeddings", json=body, raise_for_status=True) as reply:
                await reply.json()

        async def embed_with_peer(texts: list[str]) -> None:
            peer.encode(texts)

        for name, (words, size, calls) in loads.items():
            rates: dict[Any, list[float]] = {embed_with_shoal: [], embed_with_peer: []}
            for _ in range(runs):
                batches = [[_text(random.choice(words)) for _ in range(size)] for _ in range(calls)]
                for embed, samples in rates.items():
                    await embed(batches[0][:8])
                    began = time.perf_counter()
                    for batch in batches:
                        await embed(batch)
                    samples.append(size * calls / (time.perf_counter() - began))
            shoal_rate, peer_rate = map(statistics.median, rates.values())
            ratio = shoal_rate / peer_rate
            print(f"{name}: {shoal_rate:.0f} texts/s; sentence-transformers {peer_rate:.0f}; {ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.api", description=__doc__)
    parser.add_argument("what", choices=["rate", "hostile", "schemas", "embeddings"])
    parser.add_argument("--model", help="default: SmolLM2-135M-Instruct, or for embeddings all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, default=Path(), help="a folder of .json files, for `schemas`")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    embeds = options.what == "embeddings"
    model = options.model or (
        "sentence-transformers/all-MiniLM-L6-v2" if embeds else "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    with servers.run_server(shlex.join([sys.executable, "-m", "shoal", "serve", model, "--port", "{port}"])) as server:
        if embeds:
            asyncio.run(embeddings(server.url, model, options.runs))
        elif options.what == "schemas":
            asyncio.run(try_schemas(server.url, options.folder))
        elif options.what == "rate":
            asyncio.run(schema_rate(server.url, options.runs))
        else:
            asyncio.run(beside_hostile(server.url))


if __name__ == "__main__":
    main()
