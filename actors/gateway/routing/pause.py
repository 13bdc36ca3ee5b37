"""Carries out, in one gateway, what the controller decrees of a model's calls."""

from shoal.actors.gateway.routing.router import Router
from shoal.actors.protocol.weight_messages import AbortCommand, GatewayRequestCounts, GatewayTarget
from shoal.engine.request import INITIAL_WEIGHT_VERSION, TokenOutput


class PauseControl:
    def __init__(self, dispatcher: Router) -> None:
        self._dispatcher = dispatcher
        self.target: GatewayTarget | None = None

    @property
    def weight_version(self) -> str:
        return self.target.version if self.target else INITIAL_WEIGHT_VERSION

    def apply_target(self, gate: GatewayTarget) -> GatewayRequestCounts:
        dispatcher, done = self._dispatcher, set((self.target or gate).aborts)
        self.target = gate
        for order in gate.aborts:
            if order not in done:
                dispatcher.set_pause_mode("all", gate.asleep)  # so that a call that ends makes room for none
                self._abort(order)
        dispatcher.set_pause_mode(gate.hold, gate.asleep)
        streams = dispatcher.streams()
        begun = sum(len(stream.unfinished) for stream in streams if stream.num_attempts)
        return GatewayRequestCounts(begun, sum(len(stream.unfinished) for stream in streams) - begun)

    def _abort(self, order: AbortCommand) -> None:
        """Each request ends with the tokens that it has."""
        for stream in self._dispatcher.streams():
            if order.scope != "begun" or stream.num_attempts:
                ids = [
                    one
                    for one in stream.unfinished
                    if order.scope != "named" or order.rid in stream.abort_ids.get(one, ())
                ]
                self._dispatcher.abort(stream, ids)
                stream.pending_outputs += [
                    TokenOutput(one, None, finish_reason="abort", weight_version=self.weight_version) for one in ids
                ]
                stream.output_signal.set()
