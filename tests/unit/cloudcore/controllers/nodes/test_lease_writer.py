import asyncio
import json
import time
from types import SimpleNamespace

from cloudcore.controllers.nodes import lease_writer
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.controllers.nodes.vitals import VITALS_ANNOTATION, Vitals, utc_day
from cloudcore.hub.traffic import TrafficMeter
from lab.waiting import eventually
from proto.names import SHARDS
from proto.transport.frames import Frame, FrameType


async def test_the_bytes_of_a_node_without_a_session_are_written_once(monkeypatch):
    monkeypatch.setattr(lease_writer, "_OFFLINE_SAVE_SECONDS", 0.001)
    written, sweeps = [], []

    async def patch(_path, changes):
        written.append(json.loads(changes["metadata"]["annotations"][VITALS_ANNOTATION]))

    meter, stored = TrafficMeter({}), Vitals(1, 1, day=utc_day(time.time()))
    devices = SimpleNamespace(by_name={}, is_connected=lambda name: sweeps.append(name))
    totals = TrafficTotals(meter, devices)
    writer = lease_writer.NodeLeaseWriter(
        SimpleNamespace(patch=patch),
        SimpleNamespace(edges={"till": SimpleNamespace(name="till", uid="uid")}),
        devices,
        SimpleNamespace(served_seconds=lambda _: 99),
        SimpleNamespace(measure=lambda name: totals.fill_in(name, stored), written=lambda *_: None),
        totals,
    )
    writer._restored_shards, writer._stored["till"] = frozenset(range(SHARDS)), stored
    meter.account("till").on_frame(20, Frame(FrameType.HELLO, bytes(8), bytes(1000)).encode(), down=False)
    running = asyncio.create_task(writer.run())
    await eventually(lambda: written and len(sweeps) > 300)
    running.cancel()
    await asyncio.wait([running])
    assert len(written) == 1 and written[0]["ipBytesToday"]["sessions"] > 1000
