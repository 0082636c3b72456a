"""Which of a node's held objects a policy's status names."""

from cloudcore.controllers.syncpolicy.status import gravest_hold
from cloudcore.desired.staged import Hold, NodeRevisions, StagedObject, Version
from cloudcore.desired.state import Assignment, DesiredState
from lab.manifests import config_map, template
from proto.items import make_item

FAILURE = "revision 3 was rolled back"


def item_of(manifest, version):
    metadata = {"namespace": "shop", "uid": manifest["metadata"]["name"], "resourceVersion": version}
    return make_item("v1/ConfigMap", manifest | {"metadata": manifest["metadata"] | metadata})


def assign(desired, manifest):
    desired.put(item := item_of(manifest, "2"))
    desired.assign(Assignment("a policy"), {"till"}, {item.key})
    return item.key


def stage(desired, name, **revisions):
    """The cluster has the object as revision 2 has it."""
    manifests = {number: config_map(name, {"tea": str(number)}) for number in (1, 2)}
    versions = {number: Version.of(item_of(one, str(number))) for number, one in manifests.items()}
    key = assign(desired, manifests[2])
    desired.stage(key, StagedObject(NodeRevisions(f"EdgeRollout shop/{name}", **revisions), versions))
    return key


def test_a_hold_that_needs_a_person_is_named_whatever_its_name():
    desired = DesiredState()
    keys = [
        stage(desired, "a", stable=1),
        stage(desired, "b", stable=1),
        stage(desired, "c", stable=1, failure=FAILURE),
        assign(desired, template("d", {"tea": "{{ node.labels.currency }}"})),
    ]
    none, first, waiting, stalled, failed = (
        gravest_hold(desired, "till", set(keys[:count]), set()) for count in range(5)
    )
    assert none is None
    assert first == waiting == Hold(f"{keys[0]} on till: held at revision 1 by EdgeRollout shop/a")
    assert stalled.stalled and stalled.message.endswith(f"shop/c, whose {FAILURE}")
    assert failed.failed and failed.message.startswith(f"{keys[3]} on till: the template needs")


def test_a_failure_does_not_stall_an_object_that_the_stable_revision_brings():
    desired = DesiredState()
    key = stage(desired, "a", stable=2, given={"till": 1}, failure=FAILURE)
    assert gravest_hold(desired, "till", set(), {key}).stalled is False
