"""Chooses how to run an operation, among variants that should all give the same bits.

A variant is a tile shape or a library. No vendor promises that two of them agree, so each is compared with the
operation's reference variant before it is used. Timing and its cache therefore decide speed alone.
"""

import functools
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from shoal.configs.errors import first_line

V = TypeVar("V")

Timer = Callable[[Callable[[], object]], float]
VariantTrial = Callable[[V], Tensor]  # runs a variant, on the same inputs each time

_CACHE_FILE = "shoal-variant.txt"


@dataclass(frozen=True)
class KernelVariants(Generic[V]):
    reference: V  # defines the right bits, and fits every chip
    known_fastest: V | None = None  # known to be the fastest on this chip
    candidates: Sequence[V] = ()  # worth timing, the likeliest first


class RejectedVariant(NamedTuple):
    """A variant that fits the chip, but that its trial did not admit."""

    problem: Hashable
    variant: object
    cause: str


class KernelTuner(ABC):
    @abstractmethod
    def choose(self, problem: Hashable, variants: KernelVariants[V], new_trial: Callable[[], VariantTrial[V]]) -> V:
        """`problem` names the operation and its shapes, and has the same `repr` in every process."""

    def end_trials(self) -> None:  # noqa: B027
        """Marks the end of start-up. A trial waits for the device and takes memory, so serving must run none."""


class FirstChoiceTuner(KernelTuner):
    """Takes the likeliest variant with no trial. It is for tensors that have no values."""

    def choose(self, problem: Hashable, variants: KernelVariants[V], new_trial: Callable[[], VariantTrial[V]]) -> V:
        return variants.known_fastest or next(iter(variants.candidates), variants.reference)


class CheckingTuner(KernelTuner):
    """Takes the fastest variant that has the reference's bits. With no timer, it takes the first that has them."""

    def __init__(self, device_name: str = "", timer: Timer | None = None) -> None:
        self._device_name = device_name
        self._timer = timer
        self._chosen: dict[Hashable, Any] = {}
        self._trials_ended = False
        self.rejected: list[RejectedVariant] = []

    def choose(self, problem: Hashable, variants: KernelVariants[V], new_trial: Callable[[], VariantTrial[V]]) -> V:
        if problem not in self._chosen:
            if self._trials_ended or not (variants.known_fastest or variants.candidates):
                return variants.reference
            self._chosen[problem] = self._try_out(problem, variants, new_trial())
        chosen: V = self._chosen[problem]
        return chosen

    def end_trials(self) -> None:
        self._trials_ended = True
        if self.rejected:
            message = "%d kernel choices failed their check, so slower ones serve; the first was for %s, %s: %s"
            logging.getLogger("shoal").warning(message, len(self.rejected), *self.rejected[0])

    def _try_out(self, problem: Hashable, variants: KernelVariants[V], run: VariantTrial[V]) -> V:
        expected = run(variants.reference)
        if not (expected.any() and expected.isfinite().all()):  # any variant might match such a result
            self.rejected.append(RejectedVariant(problem, variants, "the reference's result was zero or not finite"))
            return variants.reference

        @functools.cache
        def agrees(variant: V) -> bool:
            try:
                if torch.equal(run(variant), expected):
                    return True
                self.rejected.append(RejectedVariant(problem, variant, "its bits differ"))
            except OutOfResources:
                pass  # it is too large for this chip
            except RuntimeError as error:  # as when a library refuses the shape
                self.rejected.append(RejectedVariant(problem, variant, first_line(error)))
            return False

        if variants.known_fastest and agrees(variants.known_fastest):
            return variants.known_fastest
        timer = self._timer
        if not (timer and variants.candidates):
            return next(filter(agrees, variants.candidates), variants.reference)

        every = [*variants.candidates, variants.reference]
        identity = repr((self._device_name, triton.__version__, torch.__version__, problem, every))
        cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
        if path := cache.get_file(_CACHE_FILE):
            with open(path, "rb") as file:
                remembered = file.read()
            for variant in every:
                if repr(variant).encode() == remembered and agrees(variant):
                    return variant
        fastest = min(filter(agrees, every), key=lambda variant: timer(lambda: run(variant)))
        cache.put(repr(fastest).encode(), _CACHE_FILE)
        return fastest


def seeded_normal(device: torch.device) -> Callable[..., Tensor]:
    """Returns a source of a trial's random tensors, which leaves torch's global generator alone."""
    return functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
