"""The one definition of what is known, which the commands and the page share."""

import pytest

from cloudcore.controllers.nodes.vitals import PendingObject, Vitals
from cloudcore.summaries import node_text
from cloudcore.summaries.delivery import KnownState, LastCounts, ObjectState, delivery_of, known_state
from cloudcore.summaries.node_row import node_row
from proto.items import Key

NOW = 1_800_000_000
NODE = {"metadata": {"name": "till"}}
KEY = Key("v1/ConfigMap", "shop", "prices")


def test_counts_from_before_a_restart_do_not_put_a_node_in_sync():
    row = node_row(NODE, Vitals(1, NOW, connected=True, in_step=3, pending=0, counted_at=NOW - 9), NOW)
    assert (row.state, row.known.pending, row.known.last_counts) == (
        "pending",
        None,
        LastCounts(3, 0, NOW - 9),
    )


def test_nothing_that_a_dead_replica_wrote_counts_as_current():
    vitals = Vitals(1, NOW - 600, connected=True, in_step=3, pending=0, outbox=0, work=("Pipeline tidy",))
    assert known_state(vitals, NOW) == KnownState(
        last_counts=LastCounts(3, 0, NOW - 600), last_outbox=0, clock_skew_seconds=0
    )


def test_a_cut_list_of_work_says_so():
    row = node_row(NODE, Vitals(1, NOW, work=("Pipeline a",), unnamed_work=2), NOW)
    assert node_text.description(row, NOW)[-1].endswith("Pipeline a, and 2 more")


@pytest.mark.parametrize(
    ("stored", "desired", "named", "state"),
    [
        ("2", "2", None, ObjectState.IN_SYNC),
        ("2", "2", {}, ObjectState.IN_SYNC),
        ("1", "2", None, ObjectState.BEHIND),
        ("0", "2", None, ObjectState.MISSING),
        ("", "2", None, ObjectState.UNKNOWN),
        ("2", "", None, ObjectState.UNKNOWN),
        ("", "", None, ObjectState.UNKNOWN),
        ("1", "2", {}, ObjectState.PENDING),
        ("1", "2", {"refusal": "too large"}, ObjectState.REFUSED),
        ("2", "", {"removal": True}, ObjectState.REMOVING),
        ("1", "2", {"removal": True}, ObjectState.BEHIND),
    ],
)
def test_only_equal_versions_put_an_object_in_sync(stored, desired, named, state):
    oldest = () if named is None else (PendingObject(*KEY, NOW, **named),)
    assert delivery_of(KEY, Vitals(1, NOW, pending=0, oldest_pending=oldest), stored, desired).state is state


@pytest.mark.parametrize("stored", ["2", "1", "0", ""])
def test_an_object_that_a_rollout_holds_is_neither_in_sync_nor_behind(stored):
    assert delivery_of(KEY, None, stored, "2", held=True)[:2] == (ObjectState.HELD, False)


def test_a_held_object_is_pending_until_the_node_has_its_own_revision():
    vitals = Vitals(1, NOW, pending=1, oldest_pending=(PendingObject(*KEY, NOW),))
    assert delivery_of(KEY, vitals, "1", "2", held=True).state is ObjectState.PENDING
