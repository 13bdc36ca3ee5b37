"""The keys of each JSON file in a state folder are a stored format, so renaming a field must not change them."""

import msgspec
import pytest

from shoal.actors.controller.state.fingerprints import _FileDigestCache
from shoal.actors.controller.state.identities import _IdentityListing
from shoal.actors.controller.state.store import FleetState
from shoal.actors.lora.store import LoraIndex
from shoal.actors.weights.saved_state import WeightStoreState

VERSION_1 = {
    FleetState: [
        "version owner config wait_for_nodes models barred keys",
        "given wanted size settled needs fallback prefill_size",
        "reason until",
    ],
    WeightStoreState: ["version current previous owner paused asleep staging node_ids last_durable", "label manifest"],
    LoraIndex: ["version entries configured bound", "id source pinned created configured tenants"],
    _IdentityListing: ["version models", "name model revision content retired"],
    _FileDigestCache: ["version files", "stamp sha256"],
}


@pytest.mark.parametrize("kind", VERSION_1)
def test_a_file_has_the_keys_of_its_version(kind):
    records = msgspec.json.schema(kind)["$defs"].values()
    assert kind().version == 1
    assert {" ".join(record["properties"]) for record in records} == set(VERSION_1[kind])
