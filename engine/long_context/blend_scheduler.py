"""The scheduler under `--blend`, which adds the steps that probe a prompt. `blend.py` describes the method."""

from dataclasses import replace
from functools import partial

from shoal.engine.long_context.blend import BlendCacheManager
from shoal.engine.scheduler import Scheduler
from shoal.engine.step import BlendProbe, Chunk, Step, build_step


class BlendScheduler(Scheduler):
    """Alternates probe steps with ordinary steps, for as long as there are both."""

    cache: BlendCacheManager
    _last_step_was_probe = False

    @property
    def has_work(self) -> bool:
        return super().has_work or self.has_tokens_to_probe

    @property
    def has_tokens_to_probe(self) -> bool:
        return any(blend.has_tokens_to_probe for blend in self.cache.active_blends.values())

    def schedule(self) -> Step | None:
        if self._last_step_was_probe:
            step = super().schedule() or self._schedule_probe()
        else:
            step = self._schedule_probe() or super().schedule()
        self._last_step_was_probe = bool(step and step.blend_probe)
        return step

    def _schedule_probe(self) -> Step | None:
        """Returns a step that probes the next tokens of the most urgent blend, or None if no blend has any left."""
        candidates = [seq for seq, blend in self.cache.active_blends.items() if blend.has_tokens_to_probe]
        if not candidates:
            return None
        seq = min(candidates, key=lambda seq: seq.priority_key)
        blend = self.cache.active_blends[seq]
        start = blend.num_probed_tokens
        assert start is not None
        positions = range(start, min(blend.stop, start + self._max_num_batched_tokens))
        blend.num_probed_tokens = positions.stop
        sources = blend.kv_sources(positions)

        page_size = self.cache.page_size
        chunk = Chunk(seq, positions, seq.kv.num_shared_pages * page_size, range(0), samples_token=False)
        step = build_step([chunk], page_size)
        first_page = max(seq.kv.num_shared_pages, positions.start // page_size)
        self.cache.mark_externally_written(seq.kv.pages[first_page : positions[-1] // page_size + 1])
        return replace(step, blend_probe=BlendProbe(sources, partial(blend.record_deviations, positions, sources)))
