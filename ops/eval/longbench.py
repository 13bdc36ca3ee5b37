"""Reads files in LongBench's formats: version 1, with `input` and `answers`, and version 2, with four choices.

Each task is scored by its data set's kind of metric. The instructions are Shoal's, so the scores compare methods with
each other, and not with LongBench's published tables.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from shoal.configs.errors import StartupError
from shoal.ops.eval import samples
from shoal.ops.eval.samples import AnswerScorer, EvalSample
from shoal.ops.text_files import read_text_file


class _LongBenchTask(NamedTuple):
    """How one kind of data set is prompted and scored."""

    instruction: str
    scorer: AnswerScorer
    max_tokens: int


_QUESTION_TASK = _LongBenchTask("Answer from the text above, in as few words as you can.", samples.word_f1, 64)
_CHOICE_TASK = _LongBenchTask("Reply with the letter of the right choice.", samples.choice_match, 32)
_TASKS_BY_DATASET = {  # keyed by the prefixes of data set names
    ("gov_report", "multi_news", "qmsum", "vcsum", "samsum"): _LongBenchTask(
        "Write the summary.", samples.rouge_l, 512
    ),
    ("dureader",): _LongBenchTask("Answer from the text above.", samples.rouge_l, 128),
    ("trec", "lsht"): _LongBenchTask(
        "Give just the class of the last item, as in the examples.", samples.contains_answer, 32
    ),
    ("passage_count",): _LongBenchTask(
        "How many different paragraphs are there? Give a number.", samples.number_match, 32
    ),
    ("passage_retrieval",): _LongBenchTask(
        "Which paragraph does this describe? Give its number.", samples.number_match, 32
    ),
    ("lcc", "repobench"): _LongBenchTask("Write the next line of the code.", samples.code_similarity, 64),
}
_PASSAGE_HEADING = re.compile(r"^(?:Passage|Paragraph) \d+:", re.MULTILINE)


def read_longbench(path: Path, shorten: Callable[[str, str, int], str]) -> list[EvalSample]:
    """Returns the samples in a file of JSON lines, or of one JSON list.

    `shorten(context, question, answer_tokens)` must return a context that fits the model beside the other two.
    """
    text = read_text_file(path)
    found = []
    if text.lstrip().startswith("["):
        for number, entry in enumerate(_parse_json(text, str(path)), 1):
            found.append(_parse_entry(entry, f"{path}, entry {number}", shorten))
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                place = f"{path}, line {number}"
                found.append(_parse_entry(_parse_json(line, f"{place},"), place, shorten))
    if not found:
        raise StartupError(f"{path} has no entries")
    return found


def _parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{place} is not JSON: {error}") from None


def _parse_entry(entry: Any, place: str, shorten: Callable[[str, str, int], str]) -> EvalSample:
    def field(name: str) -> str:
        value = entry.get(name) if isinstance(entry, dict) else None
        if not isinstance(value, str):
            raise StartupError(f"{place}: it needs a text in {name!r}")
        return value.encode(errors="replace").decode()

    context = field("context")
    if "choice_A" in entry:
        task = _CHOICE_TASK
        answers = [field("answer")]
        question = field("question")
        for letter in "ABCD":
            question += f"\n({letter}) {field(f'choice_{letter}')}"
    else:
        name = str(entry.get("dataset"))
        question = field("input")
        answers = entry.get("answers")
        task = next((task for prefixes, task in _TASKS_BY_DATASET.items() if name.startswith(prefixes)), _QUESTION_TASK)
        if not (isinstance(answers, list) and answers and all(isinstance(answer, str | int) for answer in answers)):
            raise StartupError(f"{place}: it needs a list of texts in 'answers'")
    suffix = f"\n\n{question}\n\n{task.instruction}" if question else f"\n\n{task.instruction}"
    context = shorten(context, suffix, task.max_tokens)
    documents = tuple(filter(None, map(str.strip, _PASSAGE_HEADING.split(context))))
    return EvalSample(context + suffix, tuple(map(str, answers)), task.scorer, task.max_tokens, documents)
