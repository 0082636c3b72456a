"""Templates in the desired state, delivered to the edge's real half of sync."""

import base64
import gc
import json
import math
import random
import tracemalloc

import pytest

from cloudcore.controllers.rollouts.changes import _is_immutable
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.staged import Hold, NodeRevisions, StagedObject, Version
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.templates.values import NodeValues
from cloudcore.web.dashboard.objects import SyncRecord, object_rows
from lab.simulation.fakes import Disk
from proto.items import KindInfo
from proto.limits import KIB, MIB
from proto.messages import Batch
from proto.sync import packing
from proto.sync.cloud import CloudSync
from proto.sync.edge import EdgeSync
from proto.sync.node_packer import NodePacker
from support.templates import template_item

KEY = template_item({}).key
DELTA_BYTES = 200


def noise(size_bytes, seed=0):
    return base64.b64encode(random.Random(seed).randbytes(size_bytes * 3 // 4)).decode()


FILLER = noise(64 * KIB)


def prices(version, text="{{ node.labels.currency }}", filler=FILLER, **options):
    return template_item({"text": text, "filler": filler}, str(version), **options)


def desired_with(item, **currencies):
    desired = DesiredState()
    desired.register_kind(KindInfo(KEY.kind, "configmaps", namespaced=True))
    for node, currency in currencies.items():
        label(desired, node, currency)
    desired.put(item)
    desired.assign(Assignment("a policy"), set(currencies), {KEY})
    return desired


def label(desired, node, currency, **others):
    desired.set_values(NodeValues(node, others | ({"currency": currency} if currency else {"x": ""})))


class Shop:
    def __init__(self, desired, name="a"):
        self.name, self.disk = name, Disk()
        self.connect(desired)

    def connect(self, desired):
        self.edge = EdgeSync(self.disk, self.disk)
        view, summary = NodeView(desired, self.name), self.edge.summary("disk")
        sync = self.sync = CloudSync(view, desired.packer, summary, has_transfers=True)
        desired.keys_changed.add(lambda nodes, keys: [sync.touch(key) for key in keys if self.name in nodes])

    def receive(self, wire_bytes=math.inf, steps=10_000):
        """Returns the bytes of data that it was sent."""
        total = 0
        for _ in range(steps):
            if not (messages := self.sync.step(wire_bytes=wire_bytes)):
                break
            for message in messages:
                if isinstance(message, Batch):
                    total += sum(len(one.data) for one in (*message.puts, message.part) if one)
                    self.sync.receive(self._commit(message))
                else:
                    self.sync.receive(self.edge.inspect(message))
        return total

    def _commit(self, batch):
        commit = self.edge.prepare(batch)
        assert not commit.ack.rejected
        self.disk.discard(batch.abandoned)
        if batch.part:
            self.disk.write(batch.part)
        self.disk.apply(commit.changes)
        return commit.ack

    @property
    def text(self):
        return json.loads(body)["data"]["text"] if (body := self.disk.body(KEY)) else None


@pytest.fixture
def desired():
    return desired_with(prices(1), a="EUR", b="CHF")


@pytest.fixture
def shop(desired):
    shop = Shop(desired)
    assert shop.receive() > 40 * KIB and shop.text == "EUR"
    return shop


def test_only_a_value_in_use_notifies_and_only_its_node(desired):
    notified = []
    desired.keys_changed.add(lambda nodes, keys: notified.append((*nodes, *keys)))
    label(desired, "a", "EUR", ring="canary")
    label(desired, "unassigned", "EUR")
    assert notified == []
    label(desired, "a", "USD")
    assert notified == [("a", KEY)]


def test_an_edit_a_label_and_the_annotation_each_travel_as_a_delta(desired, shop):
    steps = [
        (lambda: desired.put(prices(2, "3 {{ node.labels.currency }}")), "3 EUR"),
        (lambda: label(desired, "a", "USD"), "3 USD"),
        (lambda: desired.put(prices(3, annotation=None)), "{{ node.labels.currency }}"),
        (lambda: desired.put(prices(4, "{{ node.name }}")), "a"),
    ]
    for step, text in steps:
        step()
        assert 0 < shop.receive() < DELTA_BYTES and shop.text == text


def test_many_changes_in_an_outage_are_one_delta(desired, shop):
    for version in range(2, 30):
        desired.put(prices(version, f"{version} {{{{ node.labels.currency }}}}"))
        label(desired, "a", ["USD", None, "GBP"][version % 3])
    shop.connect(desired)
    assert shop.receive() < DELTA_BYTES and shop.text == "29 GBP"


def test_a_restart_sends_nothing_and_then_deltas(shop):
    shop.connect(restarted := desired_with(prices(1), a="EUR"))
    assert shop.receive() == 0
    label(restarted, "a", "USD")
    assert shop.receive() < DELTA_BYTES and shop.text == "USD"


def test_a_node_that_lacks_a_label_keeps_its_version_until_it_is_unassigned(desired, shop):
    label(desired, "a", None)
    desired.put(prices(2, "new {{ node.labels.currency }}"))
    assert shop.receive() == 0 and shop.text == "EUR"
    assert desired.held_keys("a") == [KEY] and desired.held_keys("b") == []
    assert desired.held_back("a", KEY) == Hold(
        "the template needs the label currency, which the Node lacks", failed=True
    )

    shop.connect(restarted := desired_with(prices(2), a=None))
    assert shop.receive() == 0 and shop.text == "EUR"
    restarted.release(*restarted.assignments_with(KEY))
    shop.receive()
    assert shop.text is None and restarted.held_keys("a") == []


def test_a_held_node_loses_a_template_that_is_deleted(desired, shop):
    desired.put(prices(2, "{{ oops }}"))
    assert shop.receive() == 0 and shop.text == "EUR"
    desired.drop(KEY)
    shop.receive()
    assert shop.text is None and not desired.templates.by_key


def test_a_rollout_moves_a_node_between_snapshots_by_deltas(desired, shop):
    items = {
        1: prices(1),
        2: prices(2, "{{ node.labels.vat }}"),
        3: prices(3, "{{ plain }}", annotation=None),
    }
    revisions = NodeRevisions("EdgeRollout shop/tills", stable=1)
    desired.stage(KEY, StagedObject(revisions, {number: Version.of(item) for number, item in items.items()}))
    desired.put(items[3])
    label(desired, "a", "USD")
    assert shop.receive() < DELTA_BYTES and shop.text == "USD"
    for revision, text, failed in [(2, "USD", True), (3, "{{ plain }}", None), (1, "USD", False)]:
        revisions.given, revisions.moved = {"a": revision}, {"a"}
        desired.recheck(KEY)
        assert shop.receive() < DELTA_BYTES and shop.text == text
        hold = desired.held_back("a", KEY)
        assert (hold and hold.failed) is failed


def test_a_device_gets_no_delta_against_another_nodes_copy(desired):
    theirs, own = (desired.get(node, KEY).object_version for node in "ba")
    label(desired, "a", "USD")
    label(desired, "b", "USD")
    packers = {node: NodePacker(desired.packer, NodeView(desired, node)) for node in "ab"}
    assert packers["b"].pack(desired.get("b", KEY), theirs).base
    assert not packers["a"].pack(desired.get("a", KEY), theirs).base
    assert packers["a"].pack(desired.get("a", KEY), own).base


@pytest.mark.parametrize("part_bytes", [2 * KIB, 5000, 30 * KIB])
def test_a_copy_travels_in_parts_without_being_cached(monkeypatch, part_bytes):
    monkeypatch.setattr(packing, "_OWN_PUTS_BYTES", 0)
    desired = desired_with(prices(1, filler=noise(128 * KIB)), a="EUR")
    shop = Shop(desired)
    first_bytes = shop.receive(part_bytes, steps=2)
    shop.connect(desired)
    assert first_bytes + shop.receive(part_bytes) < 100 * KIB and shop.text == "EUR"

    desired.put(prices(2, filler=noise(128 * KIB) + noise(64 * KIB, 1)))
    first_bytes = shop.receive(part_bytes, steps=1)
    label(desired, "a", "USD")
    assert first_bytes + shop.receive(part_bytes) < 52 * KIB and shop.text == "USD"


def test_a_transfer_whose_base_is_forgotten_starts_again(monkeypatch):
    monkeypatch.setattr(packing, "_OWN_PUTS_BYTES", 0)
    desired = desired_with(prices(1, annotation=None), a="EUR")
    shop = Shop(desired)
    shop.receive()
    desired.put(prices(2, filler=noise(64 * KIB) + noise(64 * KIB, 1)))
    shop.receive(4 * KIB, steps=2)
    desired.packer.forget_base(KEY, shop.sync.stored[KEY])
    assert shop.receive(4 * KIB) > 90 * KIB and shop.text == "EUR"


def test_no_copy_is_kept_for_a_node_even_during_its_transfer():
    names = [f"n{number}" for number in range(200)]
    desired = desired_with(prices(1, filler=noise(256 * KIB)), **{name: name for name in names})
    summary = EdgeSync(Disk()).summary("disk")
    tracemalloc.start()
    try:
        syncs = [
            CloudSync(NodeView(desired, name), desired.packer, summary, has_transfers=True) for name in names
        ]
        assert all(sync.step(wire_bytes=4 * KIB)[0].part for sync in syncs)
        gc.collect()
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < 38 * MIB / 3  # of their compressed copies. The cache of puts takes 4 MiB


def test_the_dashboard_shows_a_new_value_as_behind_and_a_missing_one_with_its_cause(desired):
    receipt = SyncRecord("a", KEY, "u", desired.get("a", KEY).object_version.version, is_receipt=True)
    rows = []
    for currency in ("EUR", "USD", None):
        label(desired, "a", currency)
        rows += object_rows("a", [receipt], None, desired).values()
    assert [row["state"] for row in rows] == ["in-step", "behind", "held"]
    assert rows[-1]["holdFailed"] and "the label currency" in rows[-1]["hold"]


def test_a_rollout_expects_a_mounted_copy_to_change_although_its_template_is_immutable():
    assert _is_immutable(Version.of(prices(1, annotation=None, immutable=True)))
    assert not _is_immutable(Version.of(prices(1, immutable=True)))
