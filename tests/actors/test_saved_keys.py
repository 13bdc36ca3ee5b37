"""The keys of each JSON file in a state folder are a stored format, so renaming a field must not change them."""

import msgspec
import pytest

from shoal.actors.adapters.library import Index
from shoal.actors.controller.fingerprints import _Digests
from shoal.actors.controller.identities import _Listing
from shoal.actors.controller.store import State
from shoal.actors.weights.stored import Saved

VERSION_1 = {
    State: [
        "version owner config wait_for_nodes models barred keys",
        "given wanted size settled needs fallback prefill_size",
        "reason until",
    ],
    Saved: ["version current previous owner paused asleep staging", "label manifest"],
    Index: ["version entries configured bound", "id source pinned created configured tenants"],
    _Listing: ["version models", "name model revision content retired"],
    _Digests: ["version files", "stamp sha256"],
}


@pytest.mark.parametrize("kind", VERSION_1)
def test_a_file_has_the_keys_of_its_version(kind):
    records = msgspec.json.schema(kind)["$defs"].values()
    assert kind().version == 1
    assert {" ".join(record["properties"]) for record in records} == set(VERSION_1[kind])
