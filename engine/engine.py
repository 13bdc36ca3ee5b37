"""One model on one device: schedule, run, accept."""

from shoal.configs.engine import EngineConfig
from shoal.engine.cache import PageCache
from shoal.engine.request import Output, Request, Stats, check_request
from shoal.engine.runner import Runner
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence
from shoal.kernels.backend import Backend
from shoal.kernels.devices import open_device
from shoal.models.card import read_card


class Engine:
    """For one thread at a time."""

    def __init__(self, config: EngineConfig, ops: Backend | None = None, place: tuple[int, int] = (0, 1)) -> None:
        """`place` is as for `Backend.share_host`. It comes first, so that the weights land near their threads."""
        self._config, self.card = config, read_card(config)
        self.ops = ops or open_device(config, self.card.spec.dtype)
        self.ops.share_host(*place)
        self._runner = Runner(config, self.card, self.ops)
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached page. It is the only safe call after a step has raised."""
        cache = PageCache(self._runner.pages, self.ops.page_size, self._runner.model_hash)
        self._scheduler = Scheduler(cache, self._config.max_num_seqs, self._config.max_num_batched_tokens)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.sequences)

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
        step = self._scheduler.schedule()
        if step is None:
            return []
        outputs = []
        for seq, (token, score) in zip(step.sampling, self._runner.run(step), strict=True):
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
