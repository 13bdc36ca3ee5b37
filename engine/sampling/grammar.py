"""Compiles grammars for one tokenizer. A grammar is llguidance's JSON list, whose entries may also be {"gbnf": TEXT}.

Run as a program, this module tries out the grammars on its input. One that never finishes, or takes all the memory,
then ends only that process.
"""

import json
import os
import resource
import signal
import sys
from collections.abc import Collection

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

MAX_COMPILE_BYTES = 1 << 30  # the memory that compiling one grammar may take


class GrammarCompiler:
    """Turns grammars into llguidance matchers for one tokenizer."""

    def __init__(self, tokenizer: str, vocab_size: int, eos_ids: Collection[int]) -> None:
        """`tokenizer` is the text of a tokenizer.json. Raises ValueError."""
        if not eos_ids:
            raise ValueError("the model has no end token, so its output cannot be constrained")
        try:
            self._tokenizer = _build_tokenizer(tokenizer, vocab_size, sorted(eos_ids))
        except ValueError as error:
            raise ValueError(f"this model's tokenizer does not work with grammars: {error}") from None

    def compile(self, grammar: str, precompute: bool = True) -> llguidance.LLMatcher:
        """Returns a matcher at the grammar's start, or raises ValueError. Most of the work is done without the GIL."""
        limits = llguidance.LLParserLimits(
            step_lexer_fuel=400_000, precompute_large_lexemes=precompute, verbose_errors=False
        )
        matcher = llguidance.LLMatcher(self._tokenizer, convert_gbnf_to_lark(grammar), log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar with no sentence shows only here
        if matcher.is_error():
            raise ValueError(matcher_error_message(matcher))
        return matcher


def _build_tokenizer(tokenizer: str, vocab_size: int, eos_ids: list[int]) -> llguidance.LLTokenizer:
    try:
        return llguidance.LLTokenizer(tokenizer, vocab_size, eos_ids)
    except ValueError:  # it may be longer than the model's table; trimming holds the GIL, so it is not done first
        return llguidance.LLTokenizer(_trim_tokenizer(tokenizer, vocab_size), vocab_size, eos_ids)


def _trim_tokenizer(tokenizer: str, vocab_size: int) -> str:
    """Returns a tokenizer.json without the ids from `vocab_size` up, which were added with no row in the model."""
    pipeline = json.loads(tokenizer)
    model = pipeline["model"]
    pipeline["added_tokens"] = [token for token in pipeline["added_tokens"] if token["id"] < vocab_size]
    if isinstance(model["vocab"], list):  # a Unigram model's, in the order of its ids
        model["vocab"] = model["vocab"][:vocab_size]
    elif dropped := {token for token, token_id in model["vocab"].items() if token_id >= vocab_size}:
        model["vocab"] = {token: token_id for token, token_id in model["vocab"].items() if token not in dropped}
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if dropped.isdisjoint([*pair, "".join(pair)])]
    return json.dumps(pipeline)


def matcher_error_message(matcher: llguidance.LLMatcher) -> str:
    """Returns a matcher's error on one line, without its dump of the parser's state."""
    reason = " ".join(matcher.get_error().partition("<state>")[0].split())
    return reason if len(reason) <= 400 else f"{reason[:400]}…"


def convert_gbnf_to_lark(grammar: str) -> str:
    """Returns the grammar with its GBNF entries converted to Lark. Raises ValueError."""
    if '"gbnf"' not in grammar:
        return grammar
    document = json.loads(grammar)
    for part in document["grammars"]:
        if "gbnf" in part:
            try:
                part["lark_grammar"] = any_to_lark(part.pop("gbnf"))
            except Exception as error:  # the converter raises the bare class
                raise ValueError(f"it is not valid GBNF or Lark: {str(error)[:400]}") from None
    return json.dumps(document)


def main() -> None:
    """Reads lines of JSON, first the compiler's arguments and then grammars, and answers each with [grammar, error].

    The program's argument is the seconds of processor time for one grammar, after which SIGPROF ends it.
    """
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compiler = None
    tokenizer_error = None
    try:
        compiler = GrammarCompiler(*json.loads(sys.stdin.buffer.readline()))
    except ValueError as error:
        tokenizer_error = str(error)
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            max_bytes = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_COMPILE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    print("[null, null]", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
        try:
            if not compiler:
                raise ValueError(tokenizer_error)
            grammar = convert_gbnf_to_lark(json.loads(line))
            compiler.compile(grammar)
            for part in json.loads(grammar)["grammars"][1:]:  # one that has no sentence would fail only when reached
                compiler.compile(json.dumps({"grammars": [part]}), precompute=False)
            answer: list[str | None] = [grammar, None]
        except ValueError as error:
            answer = [None, str(error)]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
