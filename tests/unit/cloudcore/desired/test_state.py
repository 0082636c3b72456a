"""The order in which the desired state delivers pods, their dependencies and the marker that ends the list."""

import pytest

from cloudcore.controllers.pods.references import SECRET
from cloudcore.desired.state import Assignment, DesiredState
from proto.items import Key
from proto.sync.status_overlay import POD, PODS_COMPLETE
from support.sessions import connect, drain, make, names


def put(desired, kind, name, version="1"):
    item = make(kind, name, version)
    desired.put(item)
    return item


def add_pod(desired, name, *needs):
    key = put(desired, POD, name).key
    desired.assign(Assignment(name, last=key), {"n"}, {key, *needs})


def with_kubelet():
    desired = DesiredState()
    desired.assign(Assignment("kubelet"), {"n"}, {put(desired, PODS_COMPLETE.kind, PODS_COMPLETE.name).key})
    desired.referrers["n"] = {SECRET: (POD,)}
    return desired


def test_dependencies_go_first_and_the_marker_last_across_batches():
    desired = with_kubelet()
    add_pod(desired, "plain", Key(SECRET, "", "missing"))
    sync = connect(desired)
    for pod in range(3):
        add_pod(desired, f"pod-{pod}", *(put(desired, SECRET, f"{pod}-{n}").key for n in range(400)))
    batches = drain(sync)
    order = names(batches)
    assert len(order) == len(set(order)) == 1205
    for pod in range(3):
        assert order.index(f"pod-{pod}") > max(order.index(f"{pod}-{n}") for n in range(400))
    assert len(batches) == 4
    assert names(batches[-1:]) == [PODS_COMPLETE.name]


@pytest.mark.parametrize("exists", [True, False])
def test_a_new_pod_waits_until_it_is_known_whether_its_dependency_exists(exists):
    desired, key = with_kubelet(), Key(SECRET, "", "tls")
    sync = connect(desired)
    drain(sync)
    desired.unconfirmed.add(key)
    add_pod(desired, "till", key)
    assert names(drain(sync)) == []
    put(desired, SECRET, "tls") if exists else desired.mark_absent(key)
    assert names(drain(sync)) == (["tls", "till"] if exists else ["till"])


def test_a_frozen_dependency_holds_up_a_new_pod_and_the_marker_and_nothing_else():
    desired = with_kubelet()
    desired.freeze({SECRET})
    add_pod(desired, "plain")
    add_pod(desired, "till", Key(SECRET, "", "tls"))
    sync = connect(desired)
    batches = drain(sync)
    assert names(batches) == ["plain"]
    assert batches[-1].unloaded == {SECRET}  # the other kinds are served meanwhile

    put(desired, SECRET, "tls")
    desired.freeze(set())
    assert names(drain(sync)) == ["tls", "till", PODS_COMPLETE.name]

    desired.freeze({SECRET})
    put(desired, POD, "till", "2")
    assert names(drain(sync)) == ["till"]


def test_while_pods_are_not_loaded_no_marker_is_sent_and_no_dependency_deleted():
    desired = with_kubelet()
    desired.freeze({POD})
    tls, pod = put(desired, SECRET, "tls"), put(DesiredState(), POD, "till")
    policy = Assignment("policy")
    desired.assign(policy, {"n"}, {tls.key})
    sync = connect(desired, tls, pod)
    assert names(drain(sync)) == []
    desired.release(policy)
    assert drain(sync) == []

    add_pod(desired, "till")
    desired.freeze(set())
    batches = drain(sync)
    assert names(batches) == [PODS_COMPLETE.name]
    assert [delete.name for batch in batches for delete in batch.deletes] == ["tls"]
