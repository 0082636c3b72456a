"""The sender of statuses on a link that takes nothing until the test pulls."""

import asyncio
from types import SimpleNamespace

import msgspec

from edgecore.kubelet.status_sender import StatusSender
from edgecore.store import open_store
from lab.waiting import eventually
from proto.compression import decompress
from proto.items import make_item
from proto.messages import KubeletHealth
from proto.sync.changes import Changes, StatusOverlay
from proto.sync.status_overlay import POD, KubeletStatus


def pod(name):
    metadata = {"name": name, "namespace": "shop", "uid": name, "resourceVersion": "1"}
    return make_item(
        POD, {"metadata": metadata, "spec": {"nodeName": "till"}, "status": {"phase": "Pending"}}
    )


async def test_each_object_waits_once_keeps_its_turn_and_is_sent_as_it_is_by_then(tmp_path):
    pulls, pods = [], [pod("first"), pod("second")]
    uplink = SimpleNamespace(session=True, add_source=lambda _, pull: pulls.append(pull) or (lambda: None))
    with open_store(tmp_path) as store:
        await store.commit(Changes(puts=tuple(pods)))
        sender = StatusSender(uplink, store, SimpleNamespace(state=KubeletHealth.ALIVE))
        running = asyncio.create_task(sender.run())
        for number, item in enumerate([pods[0], pods[1], *[pods[0]] * 20]):
            status = msgspec.json.encode(KubeletStatus({"phase": "Running", "message": str(number)}))
            await store.commit(Changes(overlays=(StatusOverlay(item.key, item.key.name, status),)))
            sender.enqueue(item.key)
        await eventually(lambda: sender.waiting() == 2)
        sent = list(iter(pulls[0], None))
        running.cancel()
        await asyncio.wait([running])
    messages = [(one.name, msgspec.json.decode(decompress(one.data))["status"]["message"]) for one in sent]
    assert messages == [("first", "21"), ("second", "1")]
