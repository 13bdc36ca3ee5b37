"""Grammars and the operator's logits processors, on a model that knows nothing and so tries everything."""

import asyncio
import json
import re
import threading
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import torch

import shoal
from shoal.actors.gateway import grammar_validator
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.engine.sampling import grammar_manager
from shoal.engine.sampling.grammar import GrammarCompiler
from shoal.kernels.cpu import native
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, collect_stream
from tests.support.json_schemas import varied_schemas
from tests.support.models.checkpoints import EOS

ENDING = dict.fromkeys(b'"}]', 4) | {EOS: 4}
LIST = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 12, "maxItems": 12}
PROCESSOR = f"no_echo={Path(__file__).parents[3]}/examples/logits_processors.py:NoRepeatedNgram"


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return shoal.LLM(tiny_folder, logits_processors=[PROCESSOR, "broken=builtins:dict"])


@pytest.fixture(scope="module")
def job(tiny_folder):
    settings = build_model_settings({"model": str(tiny_folder), "logits_processors": [PROCESSOR]})
    frontend = Frontend(settings, read_model_config(settings))
    return lambda **fields: frontend.prepare_completion(
        {"prompt": "Hello", "max_tokens": 200, "seed": 1, "logprobs": 1} | fields
    )


def guided(job, count, **fields):
    return [replace(job(seed=i, json_schema=LIST, **fields).requests()[0], id=str(i)) for i in range(count)]


def test_every_finished_reply_to_200_schemas_validates(llm):
    refused = cut = 0
    for seed, schema in enumerate(varied_schemas(200)):
        try:
            (reply,) = llm.generate("JSON:", guided_json=schema, logit_bias=ENDING, max_tokens=300, seed=seed)
        except ValueError:
            refused += 1
            continue
        cut += reply.finish_reason == "length"
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
    assert refused <= 10 and cut <= 20


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"^\d{3}/[a-c]+$"}, r"[0-9]{3}/[a-c]+"),
        ({"guided_regex": "é{2}"}, "éé"),
        ({"structured_outputs": {"regex": ""}}, ""),
        ({"guided_choice": ["a.b", "(c/\n", "語"]}, r"a\.b|\(c/\n|語"),
        ({"structured_outputs": {"choice": ["yes"]}, "ignore_eos": True}, "yes"),
        ({"ebnf": '\ufeffroot ::= "(" root ")" | digit\r\n\r\ndigit ::= [0-9]\r\n'}, r"\(*\d\)*"),
        ({"guided_grammar": 'start: "SELECT " NAME\nNAME: /[ab]{3}/'}, "SELECT [ab]{3}"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*\}"),
        ({"json_schema": json.dumps(LIST)}, r"\[[\d,\s]+\]"),
        ({"structured_outputs": {"json": LIST, "disable_any_whitespace": True}}, r"\[[\d,]+\]"),
        (
            {
                "structured_outputs": {
                    "json": {"type": "object", "properties": {}},
                    "disable_additional_properties": True,
                }
            },
            r"\{\s*\}",
        ),
    ],
)
def test_each_kind_of_constraint(llm, fields, pattern):
    for reply in llm.generate("a", n=4, max_tokens=900, seed=0, logit_bias=ENDING | {ord("}"): 8}, **fields):
        assert reply.finish_reason == "stop" and re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize("pull", [{"logit_bias": dict.fromkeys(b" \n\t", 100)}, {"min_tokens": 64}])
def test_white_space_is_bounded_and_the_end_is_reached(llm, pull):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    (reply,) = llm.generate("a", guided_json=schema, max_tokens=400, **pull)
    assert reply.finish_reason == "stop" and list(json.loads(reply.text)) == ["ok"] and len(reply.text) < 200


def test_min_tokens_holds_where_the_grammar_lets_it(llm):
    assert llm.generate("a", regex="x*", min_tokens=9, logit_bias={EOS: 100})[0].text == "x" * 9


def test_the_bits_are_the_same_when_preempted_resumed_overlapped_or_slow(tiny_folder, job, monkeypatch):
    requests = guided(job, 6, presence_penalty=0.5, logits_processors=[{"name": "no_echo", "args": {"size": 6}}])
    requests.append(Request("plain", [1, 2], SamplingParams(max_tokens=40, logprobs=1, presence_penalty=0.5)))
    flags = {"logits_processors": (PROCESSOR,), "max_model_len": 256}

    def results(engine, *own):
        return {key: output_bits(outputs) for key, outputs in run_requests(engine, *own).items()}

    quiet = results(engine := new_engine(tiny_folder, **flags), *requests)
    resumed = replace(requests[0], output=[token for token, *_ in quiet["0"][:9]])
    assert results(engine, resumed)["0"] == quiet["0"][9:]
    assert results(tight := new_engine(tiny_folder, kv_cache_memory_bytes=16 * 24576, **flags), *requests) == quiet
    assert tight.stats().preemptions
    assert (
        results(
            overlapped := new_engine(tiny_folder, PaddedCpuBackend(torch.float32), max_num_seqs=8, **flags), *requests
        )
        == quiet
    )
    assert overlapped.stats().work.steps <= max(map(len, quiet.values())) + 2  # none sat out every other step
    monkeypatch.setattr(grammar_manager, "_MASK_ALLOWANCE_SECONDS", -0.01)
    assert results(overlapped, *requests) == quiet

    # Now a grammar turns slow in mid-reply, with a row launched, and its masks come when the engine has nothing to run.
    late, outputs, voids = [], {}, 0
    monkeypatch.setattr(grammar_manager, "_MASK_ALLOWANCE_SECONDS", 1)
    engine = Engine(
        EngineConfig(model=str(tiny_folder), max_num_seqs=8, **flags), PaddedCpuBackend(torch.float32), wake=int
    )
    engine._grammar_manager._masking.submit = engine._grammar_manager._compiling.submit = late.append
    for request in requests:
        engine.add_request(request)
    while engine.has_work or late:
        while not engine.has_work and late:
            late.pop()()
        for compiled in engine._grammar_manager._cache.values() if len(outputs.get("0", ())) == 9 else ():
            compiled.debt = 1
        for output in engine.step():
            outputs.setdefault(output.id, []).append(output)
        voids += any(seq.constraints.discard_sample for seq in engine._scheduler.resident)
    assert voids and {key: output_bits(own) for key, own in outputs.items()} == quiet


def test_a_grammar_that_is_compiling_or_slow_holds_up_no_other_sequence(tiny_folder, job, monkeypatch):
    woken, gate = threading.Semaphore(0), threading.Semaphore(0)
    compile_, consume = GrammarCompiler.compile, grammar_manager.GrammarState._consume

    def held(work):
        return lambda *arguments: (
            threading.current_thread() is threading.main_thread() or gate.acquire(),
            work(*arguments),
        )[1]

    monkeypatch.setattr(GrammarCompiler, "compile", held(compile_))
    monkeypatch.setattr(grammar_manager.GrammarState, "_consume", held(consume))
    monkeypatch.setattr(grammar_manager, "_MASK_ALLOWANCE_SECONDS", -1)
    engine = Engine(EngineConfig(model=str(tiny_folder)), wake=woken.release)
    plain = Request("plain", [1], SamplingParams(max_tokens=9))
    assert {key: len(own) for key, own in run_requests(engine, *guided(job, 1), plain).items()} == {"plain": 9}
    gate.release(2)
    assert woken.acquire(timeout=60)
    assert {key: len(own) for key, own in run_requests(engine, plain).items()} == {"0": 1, "plain": 9}
    gate.release()


def test_a_stream_with_a_schema_survives_failover(tiny_folder, job):
    (request,) = job(json_schema=LIST).requests()

    async def main():
        async with LocalFleet(tiny_folder) as site:
            for name in "ab":
                await site.add(name)
            site.pace = 0.01
            first = await (stream := site.gateway.open(request)).next_outputs()
            site.servers[site.gateway.replica_of(stream)].stop()
            return first + await collect_stream(stream), stream.num_attempts

    outputs, placements = asyncio.run(main())
    assert placements == 2 and output_bits(outputs) == output_bits(
        run_requests(new_engine(tiny_folder), request)[request.id]
    )


def test_hostile_grammars_are_refused_with_a_reason_and_cost_only_their_worker(tiny_folder, job, monkeypatch):
    nested = {
        f"d{i}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}, {"minimum": j}]} for j in range(9)]}
        for i in range(40)
    }
    causes = [
        ({"json_schema": {"type": "not-a-type"}}, "not-a-type"),
        ({"json_schema": {"$ref": "#"}}, "cannot be used: ."),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/schema"}}, "cannot be used: ."),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$defs": nested | {"d40": {}}, "$ref": "#/$defs/d0"}}, "cannot be used: ."),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"ebnf": "start: " + "(" * 100_000}, "cannot be used: ."),
    ]
    monkeypatch.setattr(grammar_validator, "COMPILE_SECONDS", 2)

    async def main():
        validator = grammar_validator.GrammarValidator(read_model_config(EngineConfig(model=str(tiny_folder))))
        for fields, cause in causes:
            with pytest.raises(ApiError, match=cause):
                await validator.validate(job(**fields))
        await validator.validate(good := job(ebnf='root ::= "a"'))
        assert "gbnf" not in good.requests()[0].grammar
        await validator.close()

    asyncio.run(main())


def test_two_constraints_and_too_large_a_one_are_refused(job):
    with pytest.raises(ApiError, match="guided_regex and regex both"):
        job(regex="a", guided_regex="b")
    with pytest.raises(ApiError, match="the limit is 1048576"):
        job(regex="a" * 2**20)


def test_a_processor_is_chosen_by_name_with_arguments(llm):
    ask = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
    plain = llm.generate("a", **ask)[0].token_ids
    (reply,) = llm.generate("a", logits_processors=[{"name": "no_echo", "args": {"size": 1}}], **ask)
    assert len(set(plain)) < len(set(reply.token_ids)) == 60


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ("os:system", "the operator has registered: no_echo, broken"),
        ({"name": "no_echo", "args": {"size": 0}}, "refused its arguments: size must be"),
        ({"qualname": "os.system"}, "logits_processors"),
        ("broken", "'broken' failed: TypeError"),
    ],
)
def test_a_bad_choice_of_processor_is_refused(llm, chosen, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate("a", logits_processors=[chosen])


def test_a_processor_that_leaves_no_token_ends_only_its_own_request(tiny_folder, job):
    (stuck,) = job(regex="aa", logits_processors=[{"name": "no_echo", "args": {"size": 1}}]).requests()
    outputs = run_requests(new_engine(tiny_folder, logits_processors=(PROCESSOR,)), stuck, *guided(job, 1))
    assert outputs[stuck.id][-1].is_client_error and outputs["0"][-1].finish_reason == "stop"
    with pytest.raises(StartupError, match="cannot be loaded from nowhere"):
        new_engine(tiny_folder, logits_processors=("a=nowhere:B",))


@pytest.mark.parametrize("isa", native.supported_isas())
def test_masks_are_applied_as_the_reference_does(isa):
    torch.manual_seed(0)
    ours, masks = torch.randn(4, 96)[:, :83], torch.randint(256, (2, 12), dtype=torch.uint8)
    expected, rows = ours.clone(), torch.tensor([3, 1], dtype=torch.int32)
    CpuBackend(torch.float32, isa).apply_token_bitmask(ours, rows, masks)
    ReferenceBackend(torch.float32).apply_token_bitmask(expected, rows, masks)
    assert torch.equal(ours, expected) and ours.isinf().any(1).tolist() == [False, True, False, True]
