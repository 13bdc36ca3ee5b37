"""Holds a call's logprobs to the limits that follow from `--max-logprobs`."""

import math
from dataclasses import dataclass, replace

from shoal.api.errors import ApiError
from shoal.api.protocol.openai import MAX_LOGPROB_TOKEN_IDS
from shoal.configs.settings import DEFAULT_MAX_LOGPROBS
from shoal.engine.request import SamplingParams

# Of one prompt, alternatives included, since an engine sends them all at once. By default it also limits a whole reply.
MAX_PROMPT_LOGPROBS = 2**22


@dataclass(frozen=True)
class LogprobLimits:
    """The limits of one model. A method raises ApiError for a call that exceeds them."""

    max_logprobs: int  # the setting, in which -1 is the whole vocabulary
    vocab_size: int

    def resolve(self, sampling: SamplingParams) -> SamplingParams:
        """Checks what is asked for at each position, and returns `sampling` with the vocabulary's size for each -1."""
        num_ids = max(map(len, (sampling.logprob_token_ids, *sampling.prompt_logprob_token_ids)))
        max_ids = max(MAX_LOGPROB_TOKEN_IDS, self._max_count)
        if num_ids > max_ids:
            raise ApiError(f"{num_ids} token ids are to be scored, and the limit is {max_ids}; raise --max-logprobs")
        return replace(
            sampling,
            logprobs=self._resolve_count(sampling.logprobs),
            prompt_logprobs=self._resolve_count(sampling.prompt_logprobs),
        )

    def check_prompt_logprobs(self, num_in_prompt: int, num_in_reply: int) -> None:
        """Checks the number of prompt logprobs, alternatives included, of one prompt and of the reply so far."""
        max_in_reply = MAX_PROMPT_LOGPROBS * max(1, math.ceil(self._max_count / DEFAULT_MAX_LOGPROBS))
        if num_in_reply > max_in_reply:
            raise ApiError(f"the reply would hold more than {max_in_reply} prompt logprobs; ask for fewer")
        if num_in_prompt > MAX_PROMPT_LOGPROBS:
            raise ApiError(f"one prompt would have more than {MAX_PROMPT_LOGPROBS} prompt logprobs; ask for fewer")

    @property
    def _max_count(self) -> int:
        return self.vocab_size if self.max_logprobs == -1 else self.max_logprobs

    def _resolve_count(self, count: int | None) -> int | None:
        if count is None:
            return None
        count = self.vocab_size if count == -1 else count
        if count > self._max_count:
            raise ApiError(
                f"{count} top logprobs are asked for, and the limit is {self._max_count}; raise --max-logprobs"
            )
        return min(count, self.vocab_size)


def count_prompt_entries(sampling: SamplingParams, prompt_length: int) -> tuple[int, int]:
    """Returns how many of a prompt's tokens get a `Logprob`, and how many alternatives those hold in all."""
    start = sampling.prompt_entries_start
    if start is None:
        return 0, 0
    num_scored = 0 if sampling.prompt_logprobs is None else max(0, prompt_length - sampling.prompt_logprobs_start)
    num_ids = max(map(len, sampling.prompt_logprob_token_ids), default=0)
    return max(0, prompt_length - start), num_scored * ((sampling.prompt_logprobs or 0) + num_ids)
