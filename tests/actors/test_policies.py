from shoal.actors.policies.routing import Candidate, choose_replica

FLEET = [Candidate("c", 9, "avx2"), Candidate("b", 1, "avx512"), Candidate("a", 1, "avx512"), Candidate("d", 5, "avx2")]


def test_a_new_call_goes_to_the_least_loaded():
    assert choose_replica(FLEET, None) == "a"


def test_a_resumed_call_keeps_its_numerics_while_any_replica_has_them():
    assert [choose_replica(FLEET, numerics) for numerics in ("avx2", "portable")] == ["d", "a"]
