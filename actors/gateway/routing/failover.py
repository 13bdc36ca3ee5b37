"""Decides whether a stream is retried after its replica fails, and whether the stream or the replica is at fault.

Crash isolation: a stream is normally retried when its replica crashes. But the stream may be the cause, and could then
crash the whole fleet in turn. So after two crashes with no output in between, it becomes a suspect. A suspect is tried
once more, as the only stream on its replica that has had no output there. If that replica crashes too, the stream
fails.

NaN retry: a stream that gets non-finite logits is retried once on another replica. If that one succeeds under the same
weights and numerics, the first is reported to the controller as faulty. Otherwise the client gets the error.
"""

from collections.abc import Callable, Mapping

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.engine_pool import EnginePool
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.api.errors import ApiError
from shoal.engine.request import NON_FINITE_LOGITS_ERROR, TokenOutput

CRASHES_BEFORE_ISOLATION = 2


class FailoverPolicy:
    """Makes these decisions for one model's streams. The `Router` carries them out."""

    def __init__(
        self,
        engines: EnginePool,
        engine_of: Mapping[RequestStream, EngineClient],
        report_faulty_replica: Callable[[str], None],
    ) -> None:
        self._engines = engines
        self._engine_of = engine_of  # the router's live map of where each stream runs
        self._report_faulty_replica = report_faulty_replica
        self._suspects: set[RequestStream] = set()

    def on_engine_lost(self, stream: RequestStream, engine: EngineClient) -> ApiError | None:
        """Counts the loss of a stream's engine. Returns the error to fail the stream with, or None to retry it."""
        if engine.has_acknowledged(stream) and not engine.is_draining:
            stream.record_crash()
        if stream.num_crashes > CRASHES_BEFORE_ISOLATION:
            return ApiError("this request crashes replicas: three in a row crashed, with no token in between", 500)
        if stream.num_crashes == CRASHES_BEFORE_ISOLATION:
            self._suspects.add(stream)
        return None

    def clear_suspicion(self, stream: RequestStream) -> None:
        """Ends the isolation of a stream that has produced an output or has finished."""
        self._suspects.discard(stream)

    def excluded_replicas(self, stream: RequestStream) -> set[str]:
        """Returns the replicas to avoid, so that no other stream awaits its first output where a suspect does."""
        # A stream is in an engine's `prefill_tokens_by_stream` until its first output there.
        if stream in self._suspects:
            return {engine.replica_id for engine in self._engines if engine.prefill_tokens_by_stream}
        excluded = set()
        for suspect in self._suspects:
            engine = self._engine_of.get(suspect)
            if engine and suspect in engine.prefill_tokens_by_stream:
                excluded.add(engine.replica_id)
        return excluded

    def handle_nan(self, stream: RequestStream, engine: EngineClient, output: TokenOutput) -> bool:
        """Starts or concludes a NaN retry. Returns True if the output must be dropped and the stream requeued."""
        retry = stream.nan_retry
        if output.error == NON_FINITE_LOGITS_ERROR:
            # If this was the retry already, or there is no other replica to try, the client gets the error.
            if retry or all(other.replica_id == engine.replica_id for other in self._engines.available):
                return False
            stream.start_nan_retry(engine.replica_id, output.id)
            return True
        if retry and retry.request_id == output.id:
            is_same_model_elsewhere = (
                engine.info.model_hash == stream.model_hash and engine.replica_id != retry.replica_id
            )
            # A request that was aborted for its weight version has not run, and so proves nothing.
            if is_same_model_elsewhere and output.finish_reason not in ("error", "abort"):
                self._report_faulty_replica(retry.replica_id)
            stream.end_nan_retry()
        return False
