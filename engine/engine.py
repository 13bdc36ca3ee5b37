"""One model on one device: schedule, run, accept."""

from collections import deque
from collections.abc import Callable

from shoal.configs.engine import EngineConfig
from shoal.engine.cache import PageCache
from shoal.engine.request import Output, Request, Stats, check_request
from shoal.engine.runner import Runner
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence
from shoal.engine.step import Result, Step
from shoal.kernels.backend import Backend
from shoal.kernels.devices import open_device
from shoal.models.card import read_card


class Engine:
    """For one thread at a time."""

    def __init__(self, config: EngineConfig, ops: Backend | None = None, place: tuple[int, int] = (0, 1)) -> None:
        """`place` is as for `Backend.share_host`. It comes first, so that the weights land near their threads."""
        self.card = read_card(config)
        self.ops = ops or open_device(config, self.card.spec.dtype, self.card.spec.head_size)
        self.ops.share_host(*place)
        self._runner = Runner(config, self.card, self.ops)
        overlap = self.ops.asynchronous if config.async_scheduling is None else config.async_scheduling
        self._depth = 2 if overlap else 1  # no more: a step can name only the tokens of the one before
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached page. It is the only safe call after a step has raised."""
        cache = PageCache(self._runner.pages, self.ops.page_size, self._runner.model_hash)
        self._scheduler = Scheduler(cache, self._runner.capacity.sequences, self._runner.capacity.rows)
        self._launched: deque[tuple[Step, Callable[[], Result]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.sequences or self._launched)

    def add(self, request: Request) -> None:
        """Raises ValueError for a request that cannot run."""
        check_request(request, self.card.vocab_size, self.card.context)
        if request.id in self._scheduler.sequences:
            raise ValueError(f"request {request.id!r} is already running")
        self._scheduler.add(Sequence(request, self.card.context))

    def abort(self, request_id: str) -> None:
        if seq := self._scheduler.sequences.get(request_id):
            self._scheduler.remove(seq)

    def step(self) -> list[Output]:
        """Launches a step, and gives the outputs of the oldest once the queue is full or nothing is left to launch."""
        if step := self._scheduler.schedule():
            self._launched.append((step, self._runner.launch(step)))
            for row, seq in enumerate(step.sampling):
                seq.expect(row)
        if not self._launched or (step and len(self._launched) < self._depth):
            return []
        step, wait = self._launched.popleft()
        return self._accept(step, wait())

    def _accept(self, step: Step, result: Result) -> list[Output]:
        for chunk, scores in zip(step.scoring, result.prompt_scores, strict=True):
            chunk.seq.prompt_scores += scores
        outputs = []
        for seq, (token, score) in zip(step.sampling, result.sampled, strict=True):
            # It may have stopped or been aborted since. Its row did no harm: the device runs steps
            # in order, so the next owner of its pages writes after it.
            if self._scheduler.sequences.get(seq.request.id) is seq:
                outputs.append(seq.accept(token, score))
                if outputs[-1].finish:
                    self._scheduler.remove(seq)
        return outputs

    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        return Stats(
            running=len(scheduler.resident),
            waiting=len(scheduler.sequences) - len(scheduler.resident),
            kv_usage=1 - cache.available / cache.size,
            kv_pages=cache.size,
            page_size=cache.page_size,
            preemptions=scheduler.preemptions,
        )
