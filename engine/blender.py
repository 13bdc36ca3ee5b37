"""Takes turns with the scheduler, for the steps that probe a prompt. See `blend.py`."""

from dataclasses import replace
from functools import partial

from shoal.engine.marks import marked
from shoal.engine.scheduler import Scheduler
from shoal.engine.step import Chunk, Probe, Step, build_step


class Blender:
    def __init__(self, scheduler: Scheduler, rows: int) -> None:
        self._scheduler, self._cache, self._rows = scheduler, scheduler.cache, rows
        self._had_turn = False

    @property
    def busy(self) -> bool:
        return any(seq.blend and seq.blend.due for seq in self._cache.blends.resident)

    @marked("schedule")
    def schedule(self) -> Step | None:
        if self._had_turn:
            step = self._scheduler.schedule() or self._probe()
        else:
            step = self._probe() or self._scheduler.schedule()
        self._had_turn = bool(step and step.probe)
        return step

    def _probe(self) -> Step | None:
        due = (seq for seq in self._cache.blends.resident if seq.blend and seq.blend.due)
        if not (seq := min(due, key=lambda seq: seq.rank, default=None)):
            return None
        blend, size = seq.blend, self._cache.page_size
        assert blend and blend.probed is not None
        positions = range(blend.probed, min(blend.stop, blend.probed + self._rows))
        blend.probed, sources = positions.stop, blend.sources(positions)
        step = build_step([Chunk(seq, positions, seq.shared * size, range(0), samples=False)], size)
        self._cache.mark_foreign(seq.pages[max(seq.shared, positions.start // size) : positions[-1] // size + 1])
        return replace(step, probe=Probe(sources, partial(blend.note, positions, sources)))
