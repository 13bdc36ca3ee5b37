"""Decides on which nodes a weight update is staged, and which nodes then copy its files. Nodes are given by id."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from shoal.configs.layout import ParallelLayout
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec

HEAD = "head"  # stands for the id of the node on which the controller runs


@dataclass(frozen=True)
class StagingPlan:
    """Says which node stages each tensor: that of a prefix which its name has, or else the main node."""

    main_node: str = HEAD
    by_prefix: Mapping[str, str] = field(default_factory=dict)

    @property
    def nodes(self) -> list[str]:
        """The plan's nodes, with the main one first."""
        return list(dict.fromkeys([self.main_node, *self.by_prefix.values()]))


def choose_replica(replicas: Iterable[Sequence[str]], source_node: str | None = None) -> Sequence[str]:
    """Returns the replica on whose nodes to stage. A replica is given as the node of each of its ranks.

    A replica on one node needs every byte there, so nothing is sent in vain. Among those, one is preferred on the
    `source_node`, where the bytes are already, and then one on the head, where the update is durable at once.
    """

    def cost(ranks: Sequence[str]) -> tuple[int, bool, bool, Sequence[str]]:
        return len(set(ranks)), source_node not in ranks, HEAD not in ranks, ranks

    return min(replicas, key=cost, default=[HEAD])


def plan_staging(
    ranks: Sequence[str], spec: DecoderSpec, layout: ParallelLayout, source_node: str | None
) -> StagingPlan:
    """Returns a plan that stages each layer on a node of its pipeline stage. A stage's nodes take turns.

    `ranks` has the node of each of a replica's ranks. If the `source_node` is among them, it stages everything.
    """
    if source_node and source_node in ranks:
        return StagingPlan(source_node)
    if len(set(ranks)) == 1 or len(ranks) != layout.world_size:  # the latter during a change of layout
        return StagingPlan(ranks[0])
    shards = [ModelShard(spec, layout, rank) for rank in range(len(ranks))]
    by_prefix = {spec.embedding_name: next(ranks[shard.rank] for shard in shards if shard.is_first_stage)}
    for layer in range(len(spec.layers)):
        nodes = list(dict.fromkeys(ranks[shard.rank] for shard in shards if layer in shard.layers))
        by_prefix[f"{spec.layer_name(layer)}."] = nodes[layer % len(nodes)]
    last_stage = [ranks[shard.rank] for shard in shards if shard.is_last_stage]
    return StagingPlan(last_stage[-1], by_prefix)


def plan_copies(names: Collection[str], holdings: Mapping[str, Set[str]], num_copies: int) -> dict[str, list[str]]:
    """Returns the files that each node must fetch, so that `num_copies` of the nodes in `holdings` have each one.

    If there are too few nodes for that, the head takes them all.
    """
    if len(holdings) < num_copies:
        return {HEAD: list(names)} if names else {}
    plan = defaultdict[str, list[str]](list)
    num_files = Counter({node: len(files) for node, files in holdings.items()})
    for name in names:
        lacking = sorted((node for node, files in holdings.items() if name not in files), key=num_files.__getitem__)
        num_missing = num_copies - (len(holdings) - len(lacking))
        for node in lacking[: max(num_missing, 0)]:
            plan[node].append(name)
            num_files[node] += 1
    return dict(plan)
