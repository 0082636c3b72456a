"""The order in which the desired state delivers pods, their dependencies and the marker that ends the list."""

import pytest

from cloudcore.controllers.pods.references import SECRET
from cloudcore.desired.state import Assignment, DesiredState, NodeView
from proto.items import Key, make_item
from proto.messages import Ack, KindSummary, Summary
from proto.sync.cloud import CloudSync
from proto.sync.digests import digest
from proto.sync.status_overlay import POD, PODS_COMPLETE


def put(desired, kind, name, version="1"):
    item = make_item(kind, {"metadata": {"name": name, "uid": name, "resourceVersion": version}})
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


def connect(desired, *stored):
    kinds = [KindSummary(item.key.kind, digest([(item.key, item.object_version)]), 0) for item in stored]
    sync = CloudSync(NodeView(desired, "n"), desired.packer, Summary("store", tuple(kinds)))
    desired.keys_changed.add(lambda _, keys: [sync.touch(key) for key in keys])
    return sync


def drain(sync):
    """Acks each batch, and returns them."""
    batches = []
    while sent := sync.step():
        batches += sent
        sync.receive(Ack(sent[0].number, ()))
    return batches


def names(batches):
    return [put.name for batch in batches for put in batch.puts]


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
