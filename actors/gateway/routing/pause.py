"""Applies the controller's pauses, aborts and weight version to one model's streams at a gateway."""

from shoal.actors.gateway.routing.router import Router
from shoal.actors.protocol.weight_messages import AbortCommand, GatewayRequestCounts, GatewayTarget
from shoal.engine.request import INITIAL_WEIGHT_VERSION


class PauseControl:
    """Keeps a router in line with the latest `GatewayTarget`, which the controller publishes for a trainer."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.target: GatewayTarget | None = None

    @property
    def weight_version(self) -> str:
        """The version of the weights that the model serves."""
        return self.target.version if self.target else INITIAL_WEIGHT_VERSION

    def apply_target(self, target: GatewayTarget) -> GatewayRequestCounts:
        """Applies a target, and returns how many unfinished requests have started and how many have not.

        Each abort command runs once. Those in the first target predate this gateway, and are skipped.
        """
        router = self._router
        applied_aborts = set((self.target or target).aborts)
        self.target = target
        for command in target.aborts:
            if command not in applied_aborts:
                router.set_hold_mode("all", target.asleep)  # so that no queued stream takes an aborted one's room
                self._abort(command)
        router.set_hold_mode(target.hold, target.asleep)
        streams = router.streams()
        num_unfinished = sum(len(stream.unfinished) for stream in streams)
        num_started = sum(len(stream.unfinished) for stream in streams if stream.num_attempts)
        return GatewayRequestCounts(num_started, num_unfinished - num_started)

    def _abort(self, command: AbortCommand) -> None:
        """Ends the requests that a command covers. Each returns to its client with the tokens that it has."""
        for stream in self._router.streams():
            # The scope "begun" covers only the streams that have been sent to an engine at least once.
            if command.scope == "begun" and not stream.num_attempts:
                continue
            request_ids = [
                request_id
                for request_id in stream.unfinished
                if command.scope != "named" or command.rid in stream.abort_ids.get(request_id, ())
            ]
            self._router.abort(stream, request_ids)
            stream.deliver_aborts(request_ids, self.weight_version)
