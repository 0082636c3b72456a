"""The cloud's half of a session with the node `n`, driven by hand."""

from cloudcore.desired.node_view import NodeView
from proto.items import make_item
from proto.messages import Ack, KindSummary, Summary
from proto.sync.cloud import CloudSync
from proto.sync.digests import digest


def make(kind, name, version="1"):
    return make_item(kind, {"metadata": {"name": name, "uid": name, "resourceVersion": version}})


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
