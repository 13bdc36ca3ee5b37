"""Takes turns with the scheduler, for the steps that probe a prompt. See `blend.py`."""

from dataclasses import replace
from functools import partial

from shoal.engine.profiling import profile_range
from shoal.engine.scheduler import Scheduler
from shoal.engine.step import BlendProbe, Chunk, Step, build_step


class BlendScheduler:
    def __init__(self, scheduler: Scheduler, rows: int) -> None:
        self._scheduler, self._cache, self._rows = scheduler, scheduler.cache, rows
        self._had_turn = False

    @property
    def has_work(self) -> bool:
        return any(seq.blend and seq.blend.has_tokens_to_probe for seq in self._cache.blend_manager.resident)

    @profile_range("schedule")
    def schedule(self) -> Step | None:
        if self._had_turn:
            step = self._scheduler.schedule() or self._probe()
        else:
            step = self._probe() or self._scheduler.schedule()
        self._had_turn = bool(step and step.blend_probe)
        return step

    def _probe(self) -> Step | None:
        due = (seq for seq in self._cache.blend_manager.resident if seq.blend and seq.blend.has_tokens_to_probe)
        if not (seq := min(due, key=lambda seq: seq.priority_key, default=None)):
            return None
        blend, size = seq.blend, self._cache.page_size
        assert blend and blend.num_probed_tokens is not None
        positions = range(blend.num_probed_tokens, min(blend.stop, blend.num_probed_tokens + self._rows))
        blend.num_probed_tokens, sources = positions.stop, blend.kv_sources(positions)
        step = build_step([Chunk(seq, positions, seq.num_shared_pages * size, range(0), samples_token=False)], size)
        self._cache.mark_externally_written(
            seq.pages[max(seq.num_shared_pages, positions.start // size) : positions[-1] // size + 1]
        )
        return replace(step, blend_probe=BlendProbe(sources, partial(blend.record_deviations, positions, sources)))
