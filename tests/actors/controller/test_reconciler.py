"""The controller's decisions over time, with the test as the cluster and the clock."""

from dataclasses import replace

import pytest

from shoal.actors.controller import reconciler as reconciler_module
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.replicas import ReplicaState
from shoal.actors.controller.serve import AppStatus, ClusterNode, ClusterSnapshot
from shoal.actors.controller.state.store import FleetState
from shoal.actors.controller.target_state import TargetState
from shoal.actors.protocol.control import GatewayHeartbeat, Heartbeat, ModelDemand, RankInfo
from shoal.configs.settings import build_model_settings
from shoal.engine.request import EngineStats, StepCounters


class Cluster:
    """A new replica is ready at the next turn, on the emptiest node that it may have."""

    def __init__(self, nodes="abc", room=99, **values):
        self.room = room
        model = build_model_settings({"model": "m"} | values)
        self.said = []
        self.now = 0.0
        self.paces = dict.fromkeys(nodes, 1)
        self.reconciler = Reconciler(
            FleetState(models={"m": planned(TargetState.from_settings(model))}),
            lambda text, info: self.said.append(text),
        )
        self.nodes = [ClusterNode(name, name, {"memory": 9}) for name in nodes]

    def turn(self, seconds=0.5):
        reconciler = self.reconciler
        self.now = self.now + seconds
        live = [replica for replica in reconciler.replicas.values() if not replica.is_stopping]
        crowded = [replica for replica in live if not replica.heartbeat][max(0, self.room - len(self.homes())) :]
        crowded += [replica for replica in live if all(node.id in replica.excluded_nodes for node in self.nodes)]
        seen = {
            m.replica_id: AppStatus("DEPLOYING", "", False) if m in crowded else AppStatus("RUNNING", "", True)
            for m in live
        }
        reconciler.on_cluster_snapshot(ClusterSnapshot("RUNNING", seen, self.nodes), self.now)
        live = [replica for replica in live if replica not in crowded]
        for replica in live:
            node = min(
                (node.id for node in self.nodes if node.id not in replica.excluded_nodes), key=self.homes().count
            )
            heartbeat = replica.heartbeat or Heartbeat(replica.replica_id.id, "m", (RankInfo(node, node, 1),), "ready")
            work = heartbeat.stats.work.plus(StepCounters(1, 1, 1, self.paces[heartbeat.ranks[0].node]))
            reconciler.on_heartbeat(replica, replace(heartbeat, stats=EngineStats(work=work)), self.now)
        reconciler.check_health(self.now)
        for replica_id in reconciler.reconcile(self.now):
            reconciler.replicas[replica_id.id] = ReplicaState(replica_id, self.now, reconciler.nodes.cordoned_ids())

    def run(self, seconds):
        for _ in range(int(seconds * 2)):
            self.turn()

    def homes(self):
        return sorted(node for replica in self.reconciler.replicas.values() for node in replica.node_ids)

    def kill_on(self, node):
        """Gives the seconds until another replica is asked for."""
        before = set(self.reconciler.replicas)
        began = self.now
        self.reconciler.on_replica_lost(
            next(m for m in self.reconciler.replicas.values() if node in m.node_ids), "died", self.now
        )
        while not set(self.reconciler.replicas) - before:
            self.turn()
        waited = self.now - began
        self.turn()
        return waited

    def lose_node(self, name):
        self.nodes = [node for node in self.nodes if node.id != name]
        for replica in [replica for replica in self.reconciler.replicas.values() if name in replica.node_ids]:
            self.reconciler.on_replica_lost(replica, "died", self.now)
        self.run(20)


def planned(target, memory=1):
    return target.with_resource_plan((target.settings, {"memory": memory}))


def test_restarts_back_off_and_the_only_node_is_never_quarantined():
    cluster = Cluster("a")
    cluster.run(2)
    assert [cluster.kill_on("a") for _ in range(5)] == [0.5, 1, 2, 4, 8]
    cluster.run(3 * reconciler_module.FAILURE_RESET_SECONDS)
    assert cluster.kill_on("a") == 0.5 and cluster.homes() == ["a"]


def test_steady_losses_of_replicas_that_have_served_never_hold_up_their_successors():
    cluster = Cluster("a")
    for _ in range(8):
        cluster.run(2 * reconciler_module.MIN_HEALTHY_SECONDS)
        assert cluster.kill_on("a") == 0.5


def test_each_decision_has_its_reason_and_ranks_know_their_places_on_a_node():
    cluster = Cluster("a", max_replicas=4, max_num_seqs=10, scale_down_delay=5)
    for sequences in [20] * 6 + [0] * 30:
        cluster.reconciler.gateway_load.on_heartbeat(
            GatewayHeartbeat("g", {"m": ModelDemand(sequences, sequences)}, {}, [], None), cluster.now
        )
        cluster.turn()
        replicas = cluster.reconciler.replicas
        places = [place for heartbeat in replicas.heartbeats() for place in replicas.host_positions(heartbeat)]
        assert sorted(places) == [(n, len(places)) for n in range(len(places))]
    rise, fall, stop, *_ = cluster.said
    assert rise == "m: scaling to 3, since its sequences call for 2.5 replicas"
    assert (
        "scaling to 1, since fewer would have done" in fall
        and stop == "m: stopping 2 replicas, since there are more than are wanted"
    )


def test_replicas_that_one_blow_fells_count_as_one_failure():
    cluster = Cluster("a", replicas=6)
    cluster.run(2)
    for replica in list(cluster.reconciler.replicas.values()):
        cluster.reconciler.on_replica_lost(replica, "died", cluster.now)
    cluster.run(1)
    assert len(cluster.homes()) == 6


def test_a_node_that_keeps_failing_is_quarantined_but_never_most_nodes():
    cluster = Cluster(replicas=3)
    cluster.run(2)
    for node in "aaabbb":
        cluster.kill_on(node)
    assert cluster.reconciler.nodes.cordoned_ids() == {"a"} and "a" not in cluster.homes() and len(cluster.homes()) == 3
    assert "node a (a) is quarantined: replicas keep failing there" in cluster.said


def test_a_quarantine_ends_when_the_loss_of_other_nodes_leaves_no_room():
    cluster = Cluster("abcd", replicas=2)
    cluster.run(2)
    reconciler = cluster.reconciler
    for replica in list(reconciler.replicas.values()):
        reconciler.on_nan_output(replica, cluster.now)
    cluster.run(2)
    cluster.lose_node("d")
    assert reconciler.nodes.cordoned_ids() == {"a", "b"} and cluster.homes() == ["c", "c"]

    cluster.lose_node("c")
    assert reconciler.nodes.cordoned_ids() == {"b"} and cluster.homes() == ["a", "a"]
    assert "node a (a) is open again: m has no room without it" in cluster.said


def test_a_quarantine_ends_if_the_open_nodes_are_full_but_not_while_a_replica_serves():
    cluster = Cluster(replicas=2)
    cluster.run(2)
    reconciler = cluster.reconciler
    cluster.room = 1
    reconciler.on_nan_output(next(iter(reconciler.replicas.values())), cluster.now)
    cluster.run(20)
    assert reconciler.nodes.cordoned_ids() == {"a"} and cluster.homes() == ["b"]
    cluster.room = 0  # as if another model took what is freed
    cluster.kill_on("b")
    cluster.run(10)
    assert not reconciler.nodes.cordoned_ids()


def test_a_quarantine_ends_if_replicas_keep_failing_on_the_last_open_node():
    cluster = Cluster("abcd", replicas=1)
    for _ in "ab":
        cluster.run(2)
        cluster.reconciler.on_nan_output(next(iter(cluster.reconciler.replicas.values())), cluster.now)
    cluster.lose_node("d")
    cluster.lose_node("c")
    for _ in range(2):  # after the replica that gave NaN
        assert cluster.reconciler.nodes.cordoned_ids() == {"b"}
        cluster.kill_on("a")
    assert cluster.reconciler.nodes.cordoned_ids() == {"a"} and cluster.homes() == ["b"]


def test_new_settings_are_tried_on_a_node_that_is_open_again():
    cluster = Cluster("ab", replicas=1)
    cluster.run(2)
    reconciler = cluster.reconciler
    reconciler.on_nan_output(next(iter(reconciler.replicas.values())), cluster.now)
    cluster.run(2)
    reconciler.set_targets({"m": planned(reconciler.state.models["m"].with_admin_changes({"dtype": "float32"}))})
    cluster.lose_node("b")
    assert cluster.homes() == ["a"] and reconciler.state.models["m"].settings.dtype == "float32"


def test_a_node_that_lags_for_long_is_quarantined_and_emptied():
    cluster = Cluster(replicas=3)
    cluster.paces["b"] = 4
    cluster.run(reconciler_module.STRAGGLER_SECONDS)
    assert cluster.homes() == ["a", "b", "c"]
    cluster.run(10)
    assert cluster.homes() == ["a", "a", "c"]


def test_a_replica_that_gave_nan_is_killed_and_its_node_quarantined():
    cluster = Cluster(replicas=2)
    cluster.run(2)
    cluster.reconciler.on_nan_output(next(iter(cluster.reconciler.replicas.values())), cluster.now)
    assert cluster.homes() == ["b"]
    cluster.run(2)
    assert cluster.homes() == ["b", "c"]


@pytest.mark.parametrize(("crashes", "dtype"), [(2, "float32"), (3, "auto")])
def test_new_settings_are_rolled_back_if_their_replicas_keep_crashing(crashes, dtype):
    cluster = Cluster(replicas=3)
    cluster.run(2)
    reconciler = cluster.reconciler
    reconciler.set_targets(
        {"m": (new := planned(reconciler.state.models["m"].with_admin_changes({"dtype": "float32"})))}
    )
    while crashes:
        cluster.turn()
        for replica in [
            m for m in reconciler.replicas.values() if m.heartbeat and m.replica_id.revision == new.revision
        ]:
            reconciler.on_replica_lost(replica, "died", cluster.now)
            crashes -= 1
    cluster.run(20)
    target = reconciler.state.models["m"]
    assert (target.settings.dtype, target.fallback, reconciler.nodes.cordoned_ids()) == (dtype, None, set())
    assert [replica.replica_id.revision for replica in reconciler.replicas.values()] == [target.revision] * 3


def test_new_settings_are_rolled_back_if_each_replica_crashes_after_it_has_served_a_while():
    cluster = Cluster("a")
    cluster.run(2)
    cluster.reconciler.set_targets(
        {"m": planned(cluster.reconciler.state.models["m"].with_admin_changes({"dtype": "float32"}))}
    )
    for _ in range(reconciler_module.CRASHES_TO_ROLL_BACK):
        cluster.run(2 * reconciler_module.MIN_HEALTHY_SECONDS)
        cluster.kill_on("a")
    assert cluster.reconciler.state.models["m"].settings.dtype == "auto"


def test_new_settings_stay_on_trial_for_a_while_after_the_last_old_replica_has_gone():
    cluster = Cluster("a")
    cluster.run(2)
    models = cluster.reconciler.state.models
    for wait, dtype in ((5, "auto"), (2 * reconciler_module.FAILURE_RESET_SECONDS, "float32")):
        cluster.reconciler.set_targets(models := {"m": planned(models["m"].with_admin_changes({"dtype": "float32"}))})
        cluster.run(wait)
        assert models["m"].fallback is None
        for _ in range(reconciler_module.CRASHES_TO_ROLL_BACK):
            cluster.kill_on("a")
        assert models["m"].settings.dtype == dtype


@pytest.mark.parametrize(("memory", "dtype", "fewest"), [(9, "float32", 2), (10, "auto", 3)], ids=["fits", "cannot"])
def test_on_a_full_cluster_an_old_replica_makes_room_only_for_one_that_will_fit(memory, dtype, fewest):
    cluster = Cluster(room=3, replicas=3)
    cluster.run(2)
    reconciler = cluster.reconciler
    counts = []
    reconciler.set_targets(
        {"m": planned(reconciler.state.models["m"].with_admin_changes({"dtype": "float32"}), memory)}
    )
    for _ in range(100):
        cluster.turn()
        counts.append(sum(replica.is_ready and not replica.is_stopping for replica in reconciler.replicas.values()))
    target = reconciler.state.models["m"]
    assert (target.settings.dtype, target.fallback, min(counts), counts[-1]) == (dtype, None, fewest, 3)


def test_a_model_that_is_taken_out_serves_until_its_gateways_have_gone():
    cluster = Cluster()
    cluster.run(2)
    cluster.reconciler.gateway_load.on_heartbeat(
        GatewayHeartbeat("old", {"m": ModelDemand()}, {}, [], None), cluster.now
    )
    cluster.reconciler.set_targets({})
    cluster.run(3)
    assert cluster.homes() == ["a"]
    cluster.run(4)
    assert cluster.homes() == []


def test_gateways_demands_add_up_and_each_hears_of_the_others():
    cluster = Cluster(min_replicas=0, max_replicas=5, scale_down_delay=10)
    cluster.run(15)
    assert cluster.homes() == []
    heartbeat = GatewayHeartbeat(
        "one",
        {"m": ModelDemand(num_calls=9, num_sequences=9, num_queued_sequences=9, num_queued_tokens=3000)},
        {"t": 7},
        [],
        None,
    )
    on_heartbeat = cluster.reconciler.gateway_load.on_heartbeat
    on_heartbeat(heartbeat, cluster.now)
    on_heartbeat(replace(heartbeat, id="two"), cluster.now)
    elsewhere = on_heartbeat(heartbeat, cluster.now)
    assert (elsewhere.num_gateways, elsewhere.num_sequences, elsewhere.tenant_tokens) == (1, {"m": 9}, {"t": 7})
    cluster.run(1)
    assert len(cluster.homes()) == 3
    cluster.run(20)  # the gateways have fallen silent
    assert cluster.homes() == []


@pytest.mark.parametrize(("long", "sizes"), [(False, (3, 0)), (True, (1, 3))])
def test_each_pool_scales_by_its_own_demand(long, sizes):
    def pools():
        posts = [replica.replica_id.is_prefill for replica in cluster.reconciler.replicas.values()]
        return posts.count(False), posts.count(True)

    cluster = Cluster(max_replicas=5, min_prefill_replicas=0, max_prefill_replicas=5, scale_down_delay=10)
    cluster.run(2)
    own = ModelDemand(num_calls=9, num_sequences=9, num_queued_tokens=6000)
    demand = ModelDemand(num_calls=9, num_sequences=9, prefill=own) if long else replace(own, prefill=ModelDemand())
    cluster.reconciler.gateway_load.on_heartbeat(GatewayHeartbeat("one", {"m": demand}, {}, [], None), cluster.now)
    cluster.run(3)
    assert pools() == sizes
    cluster.run(25)
    assert pools() == (1, 0)


def test_a_rolling_change_and_a_loss_leave_both_pools_at_their_sizes():
    cluster = Cluster(replicas=2, prefill_replicas=1)
    cluster.run(2)
    reconciler = cluster.reconciler
    reconciler.set_targets(
        {"m": (new := planned(reconciler.state.models["m"].with_admin_changes({"prefill_tensor_parallel_size": 2})))}
    )
    for _ in range(20):
        cluster.turn()
        assert {m.replica_id.is_prefill for m in reconciler.replicas.values() if m.is_ready and not m.is_stopping} == {
            False,
            True,
        }
    reconciler.on_replica_lost(
        next(m for m in reconciler.replicas.values() if m.replica_id.is_prefill), "died", cluster.now
    )
    cluster.run(3)
    posts = sorted(
        (replica.replica_id.is_prefill, replica.replica_id.revision) for replica in reconciler.replicas.values()
    )
    assert posts == [(False, new.revision), (False, new.revision), (True, new.revision)]
