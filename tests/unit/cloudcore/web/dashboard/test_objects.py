import time

from cloudcore.controllers.nodes.vitals import Vitals
from cloudcore.desired.staged import NodeRevisions, StagedObject, Version
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.web.dashboard.objects import SyncRecord, object_rows
from proto.items import Key, make_item
from proto.sync.device_status import StatusOwner, with_owner

KEY = Key("v1/ConfigMap", "shop", "prices")


def desired_with(*keys):
    desired = DesiredState()
    for key in keys:
        metadata = {"namespace": key.namespace, "name": key.name, "uid": key.kind, "resourceVersion": "2"}
        desired.put(make_item(key.kind, {"metadata": metadata}))
    desired.assign(Assignment("a policy"), {"till"}, set(keys))
    return desired


def states(desired, *records):
    return [row["state"] for row in object_rows("till", records, None, desired).values()]


def test_the_receipt_of_an_earlier_object_says_nothing_of_the_present_one():
    earlier, present = (
        SyncRecord("till", KEY, "earlier", "2", True),
        SyncRecord("till", KEY, KEY.kind, "0", True),
    )
    assert states(desired_with(KEY), earlier) == ["unknown"]
    assert (
        states(desired_with(KEY), earlier, present)
        == states(desired_with(KEY), present, earlier)
        == ["missing"]
    )


def test_kinds_of_one_name_in_two_groups_have_a_row_each():
    other = KEY._replace(kind="shop.example/v1/ConfigMap")
    records = SyncRecord("till", other, other.kind, "1", True), SyncRecord("till", KEY, KEY.kind, "2", True)
    assert states(desired_with(KEY, other), *records) == ["behind", "in-step"]


def test_the_last_version_seen_of_a_frozen_kind_proves_nothing():
    desired = desired_with(KEY)
    desired.freeze({KEY.kind})
    assert states(desired, SyncRecord("till", KEY, KEY.kind, "2", True)) == ["frozen"]


def test_only_the_vitals_tell_whether_the_owner_of_a_status_is_up_to_date():
    desired, record = desired_with(KEY), SyncRecord("till", KEY, KEY.kind, "1", True)
    desired.put(with_owner(desired.items[KEY], StatusOwner("till", 30)))
    in_sync = Vitals(1, int(time.time()), connected=True, in_step=1, pending=0)
    assert states(desired, record) == ["unknown"]
    assert [row["state"] for row in object_rows("till", [record], in_sync, desired).values()] == ["in-step"]


def held_rows(version, *records, names=True):
    """The cluster has version 2, and the node's revision has the given one, or lacks the object."""
    desired = desired_with(KEY)
    metadata = {"namespace": KEY.namespace, "name": KEY.name, "uid": KEY.kind, "resourceVersion": version}
    old = version and Version.of(make_item(KEY.kind, {"metadata": metadata, "data": {"tea": "1"}}))
    desired.stage(KEY, StagedObject(NodeRevisions("EdgeRollout shop/tills", 3), {3: old}))
    return list(object_rows("till", records, None, desired, names=names).values())


def test_the_version_of_an_earlier_revision_is_held_back_and_not_in_sync():
    (row,) = held_rows("1", SyncRecord("till", KEY, KEY.kind, "1", True))
    assert (row["state"], row["hold"]) == ("held", "held at revision 3 by EdgeRollout shop/tills")


def test_an_object_that_the_nodes_revision_lacks_is_held_back_and_not_frozen():
    assert [row["state"] for row in held_rows(None, SyncRecord("till", KEY, KEY.kind, "0", False))] == [
        "held"
    ]
    assert [row["state"] for row in held_rows(None)] == ["held"]


def test_only_a_viewer_of_rollouts_learns_which_one_holds_an_object():
    (row,) = held_rows("1", names=False)
    assert row["state"] == "held" and "tills" not in str(row)
