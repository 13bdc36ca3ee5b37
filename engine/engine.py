"""The leader of a lane: schedule, run, accept."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from shoal.configs.engine import EngineConfig
from shoal.engine.annex import Annex, States, Windows
from shoal.engine.blender import Blender
from shoal.engine.cache import Estate, PageCache
from shoal.engine.channel import wait_for_any
from shoal.engine.custom import CustomProcessors
from shoal.engine.gallery import Gallery, Sight
from shoal.engine.group import Meeting
from shoal.engine.guide import Guides
from shoal.engine.index import Journal
from shoal.engine.lodging import Lodging
from shoal.engine.marks import marked
from shoal.engine.notes import Notes
from shoal.engine.request import FIRST_VERSION, Output, Request, Stats, Work, check_request
from shoal.engine.runner import Runner
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Claim, Sequence
from shoal.engine.speculation.speculator import new_speculator
from shoal.engine.step import Result, Step
from shoal.engine.supply import Supply
from shoal.kernels.backend import Backend

_NAP_SECONDS = 0.002


class Engine:
    """For one thread at a time."""

    def __init__(
        self,
        config: EngineConfig,
        ops: Backend | None = None,
        place: tuple[int, int] = (0, 1),
        meeting: Meeting | None = None,
        journal: Journal | None = None,
        lodging: Lodging | None = None,
        wake: Callable[[], object] | None = None,
    ) -> None:
        """`wake` is as for `Guides` and `Gallery`."""
        self._processors = CustomProcessors(config)
        self.runner = runner = Runner(config, ops, place, meeting)
        self.card, self.ops = runner.card, runner.ops
        self._lockstep, self._stages = runner.group.lockstep, runner.group.layout.stages
        self.callers = self._lockstep.links  # word from one of these is work
        # Overlap goes no deeper than two: a step can name only the tokens of the one before.
        self._depth = 2 if runner.overlaps else self._stages
        self._commits, self._journal, self._work = 0, journal, Work()
        self._began = 0.0  # when the device turned to the oldest step that is launched
        self.held = False  # it schedules nothing
        self.version = FIRST_VERSION
        self.lodging = lodging or Lodging()
        self._guides, self._wake = Guides(self.card, wake), wake
        self.speculator = new_speculator(config, runner)
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached page. It is the only safe call after a step has raised."""
        runner, size, journal = self.runner, self.ops.page_size, self._journal
        annex: Annex | None = None
        if runner.kv.appetite.recurrent:
            annex = States(runner.kv.annex_pages, size, journal)
        elif runner.kv.appetite.window:
            annex = Windows(runner.kv.annex_pages, size, runner.kv.appetite.reach, journal)
        capacity, sparsity = runner.capacity, self.card.methods.sparsity
        notes = Notes(capacity.notes, size, sparsity.sieve.remembers) if sparsity else None
        self.cache = cache = PageCache(runner.kv.pages, size, runner.model_hash, journal, annex, notes, self.card.lead)
        self.supply = Supply(cache, self.after_launched)
        self._scheduler = Scheduler(
            cache,
            capacity.sequences,
            capacity.rows,
            self._stages,
            self.supply,
            partial(self.speculator.lengthen, cache),
            runner.horizon,
        )
        self._blender = Blender(self._scheduler, capacity.rows)
        runner.passenger.forget()
        self.brought: dict[str, Estate] = {}  # from `pin_inexact` elsewhere, in borrowed pages
        self._launched: deque[tuple[Step, Callable[[], Result], list[Callable[[], None]]]] = deque()
        self.lodging.clear()
        self._gallery = Gallery(tower.encode, self._wake) if (tower := runner.model.tower) else None

    @property
    def busy(self) -> bool:
        waiting = all(seq.blocked or seq.filling for seq in self._scheduler.sequences.values())
        runnable = not self.held and (not waiting or self._blender.busy)
        own = runnable or self._launched or self._commits > self._lockstep.commits
        return bool(own or (self.callers and wait_for_any(self.callers, 0)))

    @property
    def encoding(self) -> bool:
        """Whether the vision tower is at work. Any thread may ask."""
        return bool(self._gallery and self._gallery.encoding)

    def add(self, request: Request, claim: Claim | None = None) -> None:
        """Raises ValueError for a request that cannot run."""
        check_request(request, self.card.vocab_size, self.card.context)
        if request.id in self._scheduler.sequences:
            raise ValueError(f"request {request.id!r} is already running")
        if request.documents and not self.card.methods.blend:
            raise ValueError("blended documents need --blend")
        seq = Sequence(request, self.card.context, self.card.spec.whole)
        if request.sparse_from and (sparsity := self.card.methods.sparsity):
            seq.listed_from = sparsity.listed_from(len(request.prompt), request.sparse_from)
        seq.processors, seq.claim = self._processors.for_request(request), claim
        seq.guide = self._guides.open(request) if request.grammar else None
        if request.images:
            if not self._gallery:
                raise ValueError("this model takes no images")
            seq.sight = Sight(self._gallery, request)
        self.lodging.enter(seq)
        self._scheduler.add(seq, self.brought.pop(request.heir_of, None))

    def pin_inexact(self, request_id: str) -> Estate | None:
        seq = self._scheduler.sequences.get(request_id)
        return self.cache.pin_estate(seq) if seq and not seq.exact else None

    def abort(self, request_id: str) -> None:
        if seq := self._scheduler.sequences.get(request_id):
            self._remove(seq)

    def commit(self, count: int) -> None:
        """Has the next step make the changes that are staged, up to the `count`-th. Every rank must have them."""
        self._commits = count

    def renew(self, keep: bool) -> None:
        """For when the runner has other weights, or has lost its KV. No sequence may have a step under way."""
        self._scheduler.renew(self.runner.model_hash, keep)
        if self._gallery:
            self._gallery.flush()

    def after_launched(self, call: Callable[[], None]) -> None:
        """Calls once the steps that are under way have been accepted. They may still use pages that look idle or
        finished now."""
        self._launched[-1][2].append(call) if self._launched else call()

    @marked("step")
    def step(self) -> list[Output]:
        """Launches a step, and gives the outputs of the oldest once the queue is full or nothing is left to launch."""
        began = time.perf_counter()
        outputs: list[Output] = []
        step = self._launch(outputs)
        while self._gallery and self._gallery.failures:
            request_id, error = self._gallery.failures.pop()
            self.abort(request_id)
            outputs.append(Output(request_id, None, finish="error", error=error))
        if self._launched and not (step and len(self._launched) < self._depth):
            outputs += self._accept()
        while step and self._launched and self.runner.overlaps and any(seq.drafting for seq in step.sampling):
            outputs += self._accept()  # or those would sit out every other step
        self._work = self._work.plus(_work_of(step, time.perf_counter() - began))
        idle = not (step or outputs or self._launched)
        if idle and (self.supply.under_way or any(seq.filling for seq in self._scheduler.resident)):
            time.sleep(_NAP_SECONDS)  # some wait for room that another holds, whose load or image needs the GIL
        return outputs

    def _launch(self, outputs: list[Output]) -> Step | None:
        def catch_up() -> None:
            """While the device runs this step's forward pass."""
            if step and any(map(attrgetter("needs_last_token"), step.sampling)):
                outputs.extend(self._accept())

        step = None if self.held else self._blender.schedule()
        if order := self._lockstep.agree(step.batch if step else None, self._commits):
            step = step or Step(order.batch, [], [])
            self._began = self._began if self._launched else time.perf_counter()
            self._launched.append((step, self.runner.launch(step, order.carrying(step), catch_up), []))
            for row, seq in enumerate(step.sampling):
                seq.expect(row if self.runner.overlaps else None)
        return step

    @marked("accept")
    def _accept(self) -> list[Output]:
        step, wait, afterwards = self._launched.popleft()
        result = wait()
        began, self._began = self._began, time.perf_counter()
        if step.probe:
            step.probe.note(result.probed)
        else:
            self.supply.note_step(len(step.batch.tokens), self._began - began)
            self.speculator.note_step(step, self._began - began)
        for call in afterwards:
            call()
        for chunk, scores in zip(step.scoring, result.prompt_scores, strict=True):
            chunk.seq.prompt_scores += scores
        outputs = []
        vectors = result.vectors or [b""] * len(step.sampling)
        for row, (token, score), vector in zip(step.sampling, result.sampled, vectors, strict=True):
            seq = row.origin or row
            # It may have stopped or been aborted since. Its row did no harm: the device runs steps
            # in order, so the next owner of its pages writes after it.
            if seq.void:
                self.cache.rewind(seq)
            elif self._scheduler.sequences.get(seq.request.id) is seq and (row is seq or seq.has_become(row)):
                self.speculator.accepted += row is not seq
                output = seq.accept(token, score)
                output.version = self.version
                output.vector = vector
                outputs.append(output)
                if output.finish:
                    self.cache.settle(seq)
                    self._remove(seq)
        for seq in [row.origin for row in step.sampling if row.origin]:
            self.cache.settle(seq)
        return outputs

    def _remove(self, seq: Sequence) -> None:
        self._scheduler.remove(seq)
        if seq.guide:
            seq.guide.closed = True
        if seq.adapter_slot is None:
            self.lodging.leave(seq)
        elif seq.request.adapter:
            self.after_launched(lambda: self.lodging.leave(seq))

    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        return Stats(
            running=len(scheduler.resident),
            waiting=len(scheduler.sequences) - len(scheduler.resident),
            kv_usage=max(1 - pool.available / pool.size for pool in cache.pools),
            kv_pages=cache.size,
            page_size=cache.page_size,
            preemptions=scheduler.preemptions,
            work=self._work,
            drafts=self.speculator.drafts,
        )


def _work_of(step: Step | None, seconds: float) -> Work:
    if not (step and (batch := step.batch).tokens):
        return Work(seconds=seconds)
    return Work(1, len(batch.tokens), batch.page_starts[-1], seconds, len(batch.outputs), sum(batch.positions))
