"""Files in LongBench's formats: its first, with `input` and `answers`, and its second, with four choices.

The instructions are our own, so scores compare methods with each other, not with LongBench's tables.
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
    instruction: str
    scorer: AnswerScorer
    max_tokens: int


_QUESTION = _LongBenchTask("Answer from the text above, in as few words as you can.", samples.word_f1, 64)
_CHOICE = _LongBenchTask("Reply with the letter of the right choice.", samples.choice_match, 32)
_KINDS = {  # by how the name of a data set begins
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
_PASSAGE = re.compile(r"^(?:Passage|Paragraph) \d+:", re.MULTILINE)


def read_longbench(path: Path, shorten: Callable[[str, str, int], str]) -> list[EvalSample]:
    """JSON lines, or one JSON list. `shorten` fits a context beside a question and that many tokens."""
    text = read_text_file(path)
    whole = text.lstrip().startswith("[")
    found = []
    for number, line in enumerate([text] if whole else text.split("\n"), 1):
        try:
            entries = json.loads(line) if whole else [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{path}{'' if whole else f', line {number},'} is not JSON: {error}") from None
        for nth, entry in enumerate(entries, 1):
            found.append(_sample(entry, f"{path}, entry {nth}" if whole else f"{path}, line {number}", shorten))
    if not found:
        raise StartupError(f"{path} has no entries")
    return found


def _sample(entry: Any, where: str, shorten: Callable[[str, str, int], str]) -> EvalSample:
    def field(name: str) -> str:
        if not isinstance(entry, dict) or not isinstance(value := entry.get(name), str):
            raise StartupError(f"{where}: it needs a text in {name!r}")
        return value.encode(errors="replace").decode()

    context = field("context")
    if "choice_A" in entry:
        kind, answers = _CHOICE, [field("answer")]
        question = "\n".join([field("question"), *(f"({own}) {field(f'choice_{own}')}" for own in "ABCD")])
    else:
        name, question, answers = str(entry.get("dataset")), field("input"), entry.get("answers")
        kind = next((own for names, own in _KINDS.items() if name.startswith(names)), _QUESTION)
        if not (isinstance(answers, list) and answers and all(isinstance(own, str | int) for own in answers)):
            raise StartupError(f"{where}: it needs a list of texts in 'answers'")
    asked = f"\n\n{question}\n\n{kind.instruction}" if question else f"\n\n{kind.instruction}"
    context = shorten(context, asked, kind.max_tokens)
    documents = tuple(filter(None, map(str.strip, _PASSAGE.split(context))))
    return EvalSample(context + asked, tuple(map(str, answers)), kind.scorer, kind.max_tokens, documents)
