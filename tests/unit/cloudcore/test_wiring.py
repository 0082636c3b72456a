"""The rules of cloudcore/wiring.py, and the places where the order of two steps matters."""

import ast
import json
from pathlib import Path

import pytest

import cloudcore
from cloudcore.controllers.jobs.engine import JobEngine
from cloudcore.desired.kinds import KindRef
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.nodes import parse_node
from cloudcore.desired.state import Assignment
from cloudcore.ha.messages import WORK_KINDS
from cloudcore.hub.devices import Device
from cloudcore.kube.discovery import ServedKind
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.resources import CONFIG_MAPS
from cloudcore.summaries.job_status import JOB_READERS
from kubetether.handlers import Handlers
from proto.items import KindInfo, make_item
from proto.messages import Ack, Report, Summary
from proto.names import SHARDS
from proto.sync.cloud import CloudSync
from support.protocol_table import messages_sent
from support.replica import make_replica

SOURCE = Path(cloudcore.__file__).parent
MENU = make_item("v1/ConfigMap", {"metadata": {"namespace": "shop", "name": "menu", "uid": "2"}})


def till(version="1", **labels):
    metadata = {"name": "till", "uid": "1", "resourceVersion": version, "labels": labels}
    return parse_node({"metadata": metadata | {"annotations": {KEY_ANNOTATION: "0" * 64}}})


def all_handlers(replica):
    parts = (part for part in vars(replica).values() if hasattr(part, "__dict__"))
    return [
        (name, value) for part in parts for name, value in vars(part).items() if isinstance(value, Handlers)
    ]


@pytest.fixture(params=["declared order", "reverse order"])
async def replica(request, offline_api):
    """It serves the node `till`, whose store is known to be empty."""
    replica = make_replica(offline_api)
    if request.param == "reverse order":
        for _, handlers in all_handlers(replica):
            handlers._handlers.reverse()
    replica.served.update(frozenset(range(SHARDS)))
    replica.nodes._apply(None, till())
    replica.desired.register_kind(KindInfo("v1/ConfigMap", "configmaps", True))
    sync = CloudSync(NodeView(replica.desired, "till"), replica.desired.packer, Summary("store", ()))
    replica.devices.by_name["till"] = Device(sync, connected=True)
    replica.devices.changed.notify("till")
    return replica


async def test_every_change_has_a_handler_and_only_the_wiring_adds_one(offline_api):
    found = all_handlers(make_replica(offline_api))
    # The leader's planned work has no templates, drops no bodies, brings no Services along, and retains nothing.
    unhandled = [name for name, handlers in found if not handlers._handlers]
    assert unhandled == ["values_changed", "assignment_changed", "coverage_changed", "retention_changed"]
    names = {name for name, _ in found}
    subscribers = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "add" and getattr(node.value, "attr", "") in names
    }
    assert subscribers == {"wiring.py"}


async def test_every_message_type_that_a_node_sends_has_a_handler(offline_api):
    routed = {message_type.__name__ for message_type in make_replica(offline_api).router._handlers}
    assert routed == messages_sent("up")


async def test_every_kind_of_work_is_sent_over_the_replica_link(offline_api):
    controllers = make_replica(offline_api).work_controllers
    assert {kind for controller in controllers for kind in controller.work_kinds} == WORK_KINDS


async def test_the_commands_and_the_dashboard_can_read_every_kind_of_job(offline_api):
    engines = [one for one in make_replica(offline_api).work_controllers if isinstance(one, JobEngine)]
    assert {engine._resource for engine in engines} == JOB_READERS.keys()


async def test_a_change_to_an_object_in_flight_keeps_its_time_through_the_ack_of_another_batch(
    replica, monkeypatch
):
    sync = replica.devices.sync_of("till")
    replica.desired.put(MENU)
    replica.desired.assign(Assignment("a test"), {"till"}, {MENU.key})
    replica.changes.catch_up("till")
    (batch,) = sync.step()
    monkeypatch.setattr("time.time", lambda: 2_000_000_000.0)
    replica.desired.put(make_item(MENU.key.kind, json.loads(MENU.body) | {"data": {"tea": "1"}}))
    replica.changes.catch_up("till")
    replica.devices.acked.notify("till", ())
    replica.devices.acked.notify("till", sync.receive(Ack(batch.number)))
    pending = {one.name: one.since for one in replica.vitals.measure("till").oldest_pending}
    assert pending == {"menu": 2_000_000_000}


async def test_the_vitals_see_a_change_after_the_hub_has_queued_it(replica, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2_000_000_000.0)
    replica.devices.sync_of("till").step()
    replica.desired.put(MENU)
    replica.desired.assign(Assignment("a test"), {"till"}, {MENU.key})
    pending = {one.name: one.since for one in replica.vitals.measure("till").oldest_pending}
    # A change that the tracker missed is dated to the start of the session.
    assert pending["menu"] == 2_000_000_000


async def test_a_node_that_changes_is_reported_with_its_labels_first(replica):
    steps = []
    replica.sources.item_changed.add(lambda key: steps.append("item"))
    replica.sources.labels_changed.add(lambda key, labels: steps.append("labels"))
    replica.nodes._apply(till(), till("2", shop="north"))
    assert steps == ["labels", "item"]


@pytest.mark.parametrize("cause", ["its Node is deleted", "its shard moves"])
async def test_nothing_is_kept_of_a_device_that_is_no_longer_served(replica, cause):
    replica.traffic.account("till").on_frame(5, b"frame", down=False)
    replica.follower.take()
    if cause == "its shard moves":
        replica.served.update(frozenset())
        await replica.node_leases.save_released()
    else:
        replica.nodes._apply(till(), None)
    assert replica.devices.by_name == replica.vitals._tracked == {}
    assert replica.traffic._accounts == replica.traffic_totals.nodes == {}
    assert replica.follower.take().nodes == {"till": None}


@pytest.mark.parametrize("fails", [False, True])
async def test_a_kind_stays_frozen_if_a_handler_fails_to_assign_its_objects(
    replica, monkeypatch, caplog, fails
):
    """The nodes would be told to delete every object that the handler had not reached."""
    config_maps = ServedKind(CONFIG_MAPS, "configmap", (), watchable=True)
    monkeypatch.setattr(replica.sources.kinds, "resolve", lambda _: config_maps)
    kind_ref = KindRef("v1", "ConfigMap")
    replica.sources.use(kind_ref)
    assert "v1/ConfigMap" in replica.desired.frozen
    replica.sources.lookup_changed.add(lambda _: 1 / (not fails))
    replica.sources.lookup(kind_ref).source.informer._stores[0].replace({}, {}, 0, can_watch=True)
    assert ("v1/ConfigMap" in replica.desired.frozen) == fails
    caplog.clear()


async def test_a_shard_is_given_up_even_if_ending_its_sessions_fails(replica, monkeypatch, caplog):
    """Otherwise two replicas would send to the same nodes."""
    monkeypatch.setattr(replica.devices, "removed", None)
    replica.served.update(frozenset())
    assert "internal error in Hub.on_shards" in caplog.text
    assert replica.transport.shards == frozenset()
    caplog.clear()


async def test_an_early_report_that_fails_does_not_stop_a_work_controller(replica, monkeypatch, caplog):
    controller = replica.work_controllers[0]
    monkeypatch.setattr(controller, "_apply_report", lambda node, report: 1 / 0)
    controller.on_report("till", Report(min(controller.work_kinds), "job.1", b""))
    controller._unfreeze()
    assert controller.loaded.is_set() and "ZeroDivisionError" in caplog.text
    caplog.clear()
