"""Matches regular expressions from an untrusted file.

Python's `re` would block every thread for as long as they took.
"""

import math
import time

import regex

MATCH_TIMEOUT_SECONDS = 10  # for all the matches of one file
MAX_REPEATS = 10_000  # limits the product of a pattern's {n} counts, since compiling unrolls them


class BoundedRegexMatcher:
    """Matches the patterns of one file, within one time limit for all of them."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._seconds_left: float = MATCH_TIMEOUT_SECONDS

    def fullmatch(self, pattern: str, text: str) -> bool:
        """Returns whether the whole text matches. Raises ValueError for a pattern that is broken or takes too long."""
        began = time.monotonic()
        try:
            if pattern not in self._compiled:
                if math.prod(int(count) or 1 for count in regex.findall(r"\{\s*(\d+)", pattern)) > MAX_REPEATS:
                    raise ValueError("a pattern has too many repeats")
                self._compiled[pattern] = regex.compile(pattern)
            return bool(self._compiled[pattern].fullmatch(text, concurrent=True, timeout=max(self._seconds_left, 1e-6)))
        except TimeoutError:
            raise ValueError(f"its patterns take over {MATCH_TIMEOUT_SECONDS} seconds to match") from None
        except (regex.error, RecursionError, OverflowError) as error:
            raise ValueError(f"a pattern is broken: {error}") from None
        finally:
            self._seconds_left -= time.monotonic() - began
