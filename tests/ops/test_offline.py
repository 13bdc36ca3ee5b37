import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import shoal
from tests.support.models.adapters import make_peft_model
from tests.support.models.checkpoints import PROSE, TINY_VOCAB, oracle_logprobs
from tests.support.services.server import wait_for


@pytest.fixture(scope="module")
def llm(real_folder):
    return shoal.LLM(real_folder)


def test_generate_and_chat(llm):
    days, numbers = llm.generate(["Monday, Tuesday,", "1, 2, 3,"], temperature=0, stop=",", logprobs=2)
    assert (days.text, days.finish_reason, numbers.text) == (" Wednesday", "stop", " 4")
    assert [len(top) for top in days.top_logprobs] == [2] * len(days.token_ids)
    assert llm.generate(days.prompt_token_ids, temperature=0, stop=",", logprobs=2) == [days]

    conversations = [
        [{"role": "user", "content": f"What is the capital of {country}?"}] for country in ("France", "Japan")
    ]
    answers = llm.chat(conversations, n=2, temperature=0, max_tokens=20)
    assert [("Paris" in answer.text, "Tokyo" in answer.text) for answer in answers] == [(True, False)] * 2 + [
        (False, True)
    ] * 2
    assert answers[2].text == answers[3].text == llm.chat(conversations[1:], temperature=0, max_tokens=20)[0].text


def test_an_adapter_is_read_anew_at_each_call(seeded, tmp_path):
    (folder, base) = seeded("llama")
    prompt = list(range(40))
    llm = shoal.LLM(folder)
    for seed in (0, 1, None, 1):
        reference = base if seed is None else make_peft_model(base, tmp_path, seed=seed)
        (completion,) = llm.generate(prompt, adapter=None if seed is None else tmp_path, logprobs=0, ignore_eos=True)
        expected = oracle_logprobs(reference, prompt + completion.token_ids, TINY_VOCAB)[-len(completion.token_ids) :]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    with pytest.raises(ValueError, match="no folder"):
        llm.generate(prompt, adapter=tmp_path / "none")
    for settings, cause in (({"max_loras": 0}, "takes no adapters"), ({"lora_memory_bytes": 99}, "room for 99")):
        with pytest.raises(ValueError, match=cause):
            shoal.LLM(folder, **settings).generate(prompt, adapter=tmp_path)


def test_a_batch_is_not_held_to_the_servers_limits(tiny_folder):
    assert len(shoal.LLM(tiny_folder).generate(["a"] * 3000, max_tokens=1)) == 3000


def test_an_interrupt_between_scheduling_and_running_leaves_no_unwritten_page_cached(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    prompt = PROSE[:400]
    options = {"temperature": 0, "logprobs": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shoal.kernels.cpu.native.NativeThreadPool.run", interrupt)
        llm.generate(prompt, **options)
    assert llm.generate(prompt, **options) == llm.generate(prompt, **options, cache_salt="fresh")


def test_an_idle_engine_has_no_thread_awake(real_folder):
    before = {thread.id for thread in psutil.Process().threads()}
    llm = shoal.LLM(real_folder, cpu_threads=3)
    llm.generate("a")
    started = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in before]
    assert len(started) >= 2

    def switches():
        time.sleep(0.05)
        return [(thread.status(), thread.num_ctx_switches()) for thread in started]

    wait_for(lambda: (first := switches()) == switches() and {status for status, _ in first} == {"sleeping"}, 20)


def test_mistakes_raise_and_leave_the_engine_usable(llm, tiny_folder):
    with pytest.raises(ValueError, match="empty"):
        llm.generate(["fine", ""])
    with pytest.raises(ValueError, match="stream"):
        llm.generate("fine", stream=True)
    with pytest.raises(shoal.StartupError, match="replicas"):
        shoal.LLM(tiny_folder, replicas=2)
    assert len(llm.generate("fine", max_tokens=1)) == 1


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import shoal", {"torch", "ray", "pydantic"}),
        ("import shoal; shoal.LLM(sys.argv[1]).generate('a')", {"ray", "transformers"}),
        ("import shoal.engine.engine", {"ray", "pydantic"}),
    ],
)
def test_what_is_not_imported(tiny_folder, program, absent):
    command = [sys.executable, "-c", f"import sys; {program}; print(*sys.modules)", tiny_folder]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "shoal" in loaded and not loaded & absent


def test_the_example_runs(real_folder):
    example = Path(__file__).parents[2] / "examples/offline_batch.py"
    assert "Paris" in subprocess.check_output([sys.executable, example, real_folder], text=True)
