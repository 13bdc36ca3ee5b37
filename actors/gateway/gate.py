"""Carries out, in one gateway, what the controller decrees of a model's calls."""

from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.weights.decrees import Abort, Gate, Loads
from shoal.engine.request import FIRST_VERSION, Output


class Gatekeeper:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.gate: Gate | None = None

    @property
    def version(self) -> str:
        return self.gate.version if self.gate else FIRST_VERSION

    def carry_out(self, gate: Gate) -> Loads:
        dispatcher, done = self._dispatcher, set((self.gate or gate).aborts)
        self.gate = gate
        for order in gate.aborts:
            if order not in done:
                dispatcher.set_hold("all", gate.asleep)  # so that a call that ends makes room for none
                self._abort(order)
        dispatcher.set_hold(gate.hold, gate.asleep)
        streams = dispatcher.streams()
        begun = sum(len(stream.unfinished) for stream in streams if stream.placements)
        return Loads(begun, sum(len(stream.unfinished) for stream in streams) - begun)

    def _abort(self, order: Abort) -> None:
        """Each request ends with the tokens that it has."""
        for stream in self._dispatcher.streams():
            if order.which != "begun" or stream.placements:
                ids = [
                    one for one in stream.unfinished if order.which != "named" or order.rid in stream.rids.get(one, ())
                ]
                self._dispatcher.abort(stream, ids)
                stream.inbox += [Output(one, None, finish="abort", version=self.version) for one in ids]
                stream.news.set()
