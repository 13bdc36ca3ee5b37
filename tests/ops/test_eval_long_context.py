"""`shoal eval long-context` and the calibration for `double`."""

import json

import pytest
import torch

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import read_model_config
from shoal.models.long_context.channels import read_top_channels
from shoal.ops.cli.main import main
from shoal.ops.eval import samples
from shoal.ops.eval.longbench import read_longbench
from shoal.ops.eval.tasks import TASKS, FillerText, make_samples
from tests.support.models.checkpoints import PROSE, oracle_logprobs, tiny_checkpoint

FIRST = {
    "input": "Who?",
    "context": "Passage 1:\nAnn sang.\nPassage 2:\nBo left.",
    "answers": ["Ann"],
    "dataset": "hotpotqa",
}
SECOND = {"question": "Who?", "context": PROSE, "answer": "B"} | {f"choice_{letter}": letter * 2 for letter in "ABCD"}


def evaluated(folder, output, *flags):
    assert main(["eval", "long-context", str(folder), "--output", str(output), *map(str, flags)]) == 0
    assert (output / "quality-and-speed.png").read_bytes().startswith(b"\x89PNG")
    return {(row["task"], row["method"]): row for row in json.loads((output / "results.json").read_text())["rows"]}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("text", [None, PROSE, "no stop " * 3000])
def test_a_task_is_seeded_and_fills_its_length_with_its_needles_away_from_the_ends(task, text):
    filler = FillerText(lambda sentence: len(sentence.split()), text)
    made = make_samples(task, filler, 2000, 6, seed=1)
    assert made == make_samples(task, filler, 2000, 6, seed=1) != make_samples(task, filler, 2000, 6, seed=2)
    for sample in made:
        words = sample.prompt.split()
        (code,) = sample.answers
        assert 1500 < len(words) < 1950 and sample.prompt.count(code) == 1
        assert 16 < words.index(f"{code}.") < len(words) - 40
        assert (sample.score(f"It is {code}!"), sample.score(f"It is {code}7")) == (1, 0)


def test_the_scores():
    assert samples.word_f1("The red fox, red.", "a RED hen") == pytest.approx(2 / 5)
    assert samples.word_f1("北京市", "北京") == pytest.approx(4 / 5)
    assert samples.rouge_l("a b c d", "b x d c") == pytest.approx(2 / 4)
    assert samples.number_match("Paragraph 12 or 3", "Paragraph 12") == 0.5
    assert samples.code_similarity("```py\n# next\n  x = 1\ny", "x = 1") == 1
    assert (samples.choice_match("Answer: (B), not C", "B"), samples.choice_match("", "B")) == (1, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_longbench_files_as_people_save_them(tmp_path, encoding):
    (lines := tmp_path / "a.jsonl").write_bytes(f"{json.dumps(FIRST)}\r\n\r\n{json.dumps(SECOND)}\r\n".encode(encoding))
    (whole := tmp_path / "a.json").write_bytes(json.dumps([FIRST, SECOND], indent=2).encode(encoding))
    first, second = read_longbench(lines, lambda context, *_: context)
    assert [first, second] == read_longbench(whole, lambda context, *_: context)
    assert (first.documents, first.score("Ann did"), second.score("B")) == (("Ann sang.", "Bo left."), 2 / 3, 1)
    assert "(D) DD" in second.prompt


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no entries"),
        (f"{json.dumps(FIRST)}\n{{", "line 2, is not JSON"),
        ("[3]", "entry 1: it needs a text in 'context'"),
        (json.dumps(FIRST | {"answers": []}), "line 1: it needs a list"),
    ],
)
def test_a_bad_longbench_file_is_refused_with_its_place(tmp_path, content, cause):
    (path := tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(StartupError, match=cause):
        read_longbench(path, lambda context, *_: context)


@pytest.mark.long
@pytest.mark.exhaustive
def test_every_method_is_measured_and_a_long_entry_is_cut_to_fit(tiny_folder, tmp_path):
    (text := tmp_path / "text").write_text(PROSE)
    (entries := tmp_path / "own.jsonl").write_text(f"{json.dumps(SECOND)}\n{json.dumps(FIRST)}")
    calibrating = ["--sparse-attention", "double", "--text", str(text), "--output", str(tmp_path / "sway")]
    assert main(["calibrate", str(tiny_folder), *calibrating]) == 0
    flags = ["--sparse-min-tokens", 256, "--sparse-calibration", tmp_path / "sway", "--rerope-window", 300]
    flags += ["--tasks", "needle,multi-document", "--lengths", 900, "--samples", 2, "--longbench", entries]
    rows = evaluated(tiny_folder, tmp_path / "out", *flags)
    methods = ["dense", "esa", "gsa", "hash", "kvstar", "double", "blend", "reuse", "rerope"]
    assert [method for task, method in rows if task == "own"] == methods
    assert ("needle", "blend") not in rows and rows["multi-document", "blend"]["first_seconds"] > 0
    assert 0.2 < rows["needle", "kvstar"]["keys"] < rows["needle", "esa"]["keys"] <= 0.3


def test_perplexity_is_transformers_own_also_past_the_trained_length(seeded, tmp_path):
    folder, model = seeded("llama", max_position_embeddings=400)
    (text := tmp_path / "text").write_text(PROSE)
    flags = ["--tasks", "perplexity", "--text", text, "--lengths", 600, "--samples", 1, "--rerope-window", 100]
    rows = evaluated(folder, tmp_path, *flags)
    logprobs = oracle_logprobs(model, [256, *PROSE.encode()[:599]], 258)
    for task, part_logprobs in (("perplexity", logprobs), ("perplexity, beyond", logprobs[399:])):
        assert rows[task, "dense"]["score"] == pytest.approx(float((-part_logprobs.mean()).exp()), rel=1e-4)
        assert rows[task, "rerope"]["score"] != pytest.approx(rows[task, "dense"]["score"], rel=1e-4)


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_real_model_finds_needles_with_most_keys_left_out(real_folder, tmp_path):
    flags = ["--tasks", "needle", "--lengths", 1000, "--samples", 3, "--methods", "kvstar", "--sparse-min-tokens", 256]
    rows = evaluated(real_folder, tmp_path, *flags)
    assert rows["needle", "kvstar"]["keys"] <= 0.25
    assert rows["needle", "kvstar"]["score"] >= rows["needle", "dense"]["score"] - 0.34 > 0


def test_calibration_finds_the_channels_that_sway_the_scores(tmp_path):
    model = tiny_checkpoint(tmp_path)  # RoPE pairs each with the channel 16 further on
    loud = [3, 9, 19, 25]
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.weight[[32 + channel for channel in loud]] *= 30
    model.save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text(PROSE)
    flags = ["--sparse-attention", "double", "--text", str(text), "--output", str(tmp_path / "sway")]
    assert main(["calibrate", str(tmp_path), *flags]) == 0
    channels = read_top_channels(tmp_path / "sway", read_model_config(EngineConfig(model=str(tmp_path))).spec, 4)
    assert channels[1, 1].tolist() == loud != channels[1, 0].tolist()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--methods", "esa,best"], "there is no method 'best'"),
        (["--methods", "double"], "--sparse-calibration"),
        (["--methods", "rerope"], "needs --rerope-window"),
        (["--tasks", "perplexity"], "needs --text"),
        (["--lengths", "9"], "--lengths at least 512"),
        (["--text", "/none"], "cannot read /none"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(tiny_folder, capsys, flags, cause):
    assert main(["eval", "long-context", str(tiny_folder), *flags]) == 1
    assert cause in capsys.readouterr().err
