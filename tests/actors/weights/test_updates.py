"""Which buckets commit together, when calls name no update. A letter is a bucket, and may have a label after it."""

import pytest

from shoal.actors.weights.updates import WeightUpdateTracker
from shoal.api.protocol.training import UpdateOptions


def commits(calls):
    """Each commit's buckets, or "!" for a committing call that is refused."""
    updates = WeightUpdateTracker(False, None, lambda update: None)
    staged = {}
    made = []

    def close(update):
        if update:
            updates.finish(update)
            made.append("!" if update.drop_reason else staged.get(update, ""))
            if not update.drop_reason:
                updates.on_committed()

    for call in calls.split():
        if call in ("begin", "other"):
            updates.begin(UpdateOptions(), exclusive=call == "other")
        elif call in ("end", "continue"):
            close(updates.end(UpdateOptions()) if call == "end" else updates.resume())
        elif call == "restart":
            updates = WeightUpdateTracker(updates.is_pause_requested, updates.unfinished_label, lambda update: None)
        elif call.islower():
            {
                "pause": updates.pause,
                "disk": updates.on_committed,
                "silence": lambda u=updates: u.expire("it was silent"),
            }[call]()
        else:
            update = updates.assign_bucket(UpdateOptions(weight_version=call[1:].rstrip("?") or None), None)
            staged[update] = staged.get(update, "") + call[0]
            if call.endswith("?"):
                updates.drop(update, "it holds NaN")
            elif update is not updates.current and not update.drop_reason:
                close(update)
    return " ".join(made)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("A B", "A B"),
        ("pause pause A B continue", "AB"),
        ("begin A B5 end", "AB"),
        ("pause begin A5 B5 end continue", "AB"),
        ("begin A5 pause B5 end continue", "AB"),
        # The rest of an update that was dropped never commits.
        ("pause A5 other B5 continue", "!"),
        ("pause A5 disk B5 continue", "!"),
        ("pause A5 restart B5 continue", "!"),
        ("pause A? B continue", "!"),
        ("begin A? B5 end", "!"),
        ("begin A? pause B continue end", "!"),
        ("begin A pause B5 end continue", "!"),
        ("begin A silence B end", "!"),
        ("pause silence A5 B5 continue", "!"),
        # The next update works, and has nothing of the last.
        ("pause A? pause B continue", "B"),
        ("pause A5 silence B6", "B"),
        ("pause A5 pause B6 continue", "B"),
        ("pause silence continue A", "A"),
        ("pause A disk continue B", "B"),
        ("begin A begin B end", "B"),
        ("begin A5 B6", "B"),
        ("begin A pause B5 C5 continue", "BC"),
        ("begin A? end B", "! B"),
        ("A? B", "B"),
    ],
)
def test_buckets_commit_whole_or_not_at_all(calls, expected):
    assert commits(calls) == expected
