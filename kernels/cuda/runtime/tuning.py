"""Chooses how to run an operation, among variants that should all give the same bits.

A variant is a tile shape or a library. No vendor promises that two of them agree, so each is compared with the
operation's reference variant before it is used. Timing and its cache therefore decide speed alone.

The comparison runs at every start: for each shape of product and token count, for the experts, and for attention.
Trials of attention and of unquantized products use terms that cancel, so that another order of addition shows even in a
16-bit result. The others use random inputs. On an H200, 28 tilings of a product gave the same bits, and so did cuBLASLt
without split-K, except with an odd number of outputs.

On an H100 or H200, attention, the experts and Llama 8B's matrices use the tiles that were measured on the H200. Other
shapes and GPUs are timed at the first start, which compiles a few dozen more kernels.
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
    """The variants of one operation that a tuner may choose among."""

    reference: V  # defines the right bits, and fits every chip
    known_fastest: V | None = None  # known to be the fastest on this chip
    candidates: Sequence[V] = ()  # worth timing, the likeliest first


class RejectedVariant(NamedTuple):
    """A variant that fits the chip, but that its trial did not admit."""

    problem: Hashable
    variant: object
    cause: str


class KernelTuner(ABC):
    """Chooses which variant of an operation to run."""

    @abstractmethod
    def choose(self, problem: Hashable, variants: KernelVariants[V], new_trial: Callable[[], VariantTrial[V]]) -> V:
        """Returns the variant to use.

        `problem` names the operation and its shapes, and has the same `repr` in every process.
        """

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
            self._chosen[problem] = self._run_trials(problem, variants, new_trial())
        chosen: V = self._chosen[problem]
        return chosen

    def end_trials(self) -> None:
        self._trials_ended = True
        if self.rejected:
            message = "%d kernel choices failed their check, so slower ones serve; the first was for %s, %s: %s"
            logging.getLogger("shoal").warning(message, len(self.rejected), *self.rejected[0])

    def _run_trials(self, problem: Hashable, variants: KernelVariants[V], run: VariantTrial[V]) -> V:
        """Returns the fastest variant that gives the reference's bits. A choice made by timing is cached on disk."""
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

        all_variants = [*variants.candidates, variants.reference]
        identity = repr((self._device_name, triton.__version__, torch.__version__, problem, all_variants))
        cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
        if path := cache.get_file(_CACHE_FILE):
            with open(path, "rb") as file:
                cached_choice = file.read()
            for variant in all_variants:
                if repr(variant).encode() == cached_choice and agrees(variant):
                    return variant
        fastest = min(filter(agrees, all_variants), key=lambda variant: timer(lambda: run(variant)))
        cache.put(repr(fastest).encode(), _CACHE_FILE)
        return fastest


def seeded_normal(device: torch.device) -> Callable[..., Tensor]:
    """Returns a source of a trial's random tensors, which leaves torch's global generator alone."""
    return functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
