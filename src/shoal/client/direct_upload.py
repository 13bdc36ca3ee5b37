"""Sends an update's buckets straight to the nodes that stage them, so that they pass through no gateway."""

from dataclasses import replace
from typing import Any

from shoal.client.bucket_packing import PackedBucket
from shoal.client.http_client import ClientError, FleetHttpClient

_PROBE_SECONDS = 2  # how long a node may take to answer before the update goes through the gateway instead


class DirectUpload:
    """The nodes that the fleet has named for one update."""

    def __init__(self, gateway: FleetHttpClient, transaction: str, plan: Any) -> None:
        """`plan` is the field `direct` of the reply to /begin_weight_update."""
        self._gateway = gateway
        self._transaction = transaction
        self._nodes = [FleetHttpClient(node["url"], None, node["key"], gateway.timeout) for node in plan["nodes"]]
        self._nonces = [node["nonce"] for node in plan["nodes"]]
        self._prefixes: dict[str, int] = plan["prefixes"]

    def is_reachable(self) -> bool:
        """Returns whether every node answers. Outside the cluster, a node's address may be some other machine's."""
        try:
            replies = [replace(node, timeout=_PROBE_SECONDS).get("/") for node in self._nodes]
        except ClientError:
            return False
        return replies == [{"nonce": nonce} for nonce in self._nonces]

    def node_for(self, tensor_name: str) -> int:
        """Returns the number of the node that stages a tensor."""
        return next((node for prefix, node in self._prefixes.items() if tensor_name.startswith(prefix)), 0)

    def send(self, packed: PackedBucket) -> None:
        """Sends a bucket to its tensors' node, and returns when the fleet has staged it."""
        node = self.node_for(next(iter(packed.entries)))
        name = self._nodes[node].upload("/", packed.file.data)["name"]
        self._gateway.post("/update_weights_from_node", transaction=self._transaction, node=node, name=name)
