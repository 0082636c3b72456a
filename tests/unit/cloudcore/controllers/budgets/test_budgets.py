import asyncio
from types import SimpleNamespace

import pytest

from cloudcore.controllers.budgets import NodeBudgets, budgets
from cloudcore.controllers.nodes import traffic_totals
from cloudcore.controllers.nodes.vitals import Vitals
from cloudcore.hub.devices import Device, DeviceRegistry
from cloudcore.kube.node_budget import parse_budget
from proto.traffic import Cause, Reading, stream_ip_bytes

MB = 1_000_000
NOON = 1_800_000_000 // 86400 * 86400 + 43200


class Till:
    def __init__(self, monkeypatch):
        self.now, self.is_loaded, self._moved = NOON, True, {}
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        for module in (budgets, traffic_totals):
            monkeypatch.setattr(module, "time", clock)
        self._devices, self._nodes = DeviceRegistry(), SimpleNamespace(edges={})
        totals = traffic_totals.TrafficTotals(self, self._devices)
        self.budgets = NodeBudgets(self._nodes, self._devices, totals, lambda _: self.is_loaded)
        self.connect()
        self.set_budget("10MB/day")

    def take(self, _node, final):
        moved, self._moved = self._moved, {}
        return Reading(0, moved)

    def move(self, size_bytes, cause=Cause.IMAGES):
        self._moved[cause] = self._moved.get(cause, 0) + int(size_bytes)

    def connect(self, connected=True):
        self._devices.by_name["till"] = Device(connected=connected, send=lambda _: None)

    def set_budget(self, text):
        old = self._nodes.edges.get("till")
        new = self._nodes.edges["till"] = SimpleNamespace(name="till", budget=text and parse_budget(text))
        self.budgets.on_node(old, new)

    def reason(self):
        return (obstacle := self.budgets.obstacle("till")) and obstacle.reason

    async def wait(self, payload_bytes):
        task = asyncio.create_task(self.budgets.wait_for_room("till", payload_bytes))
        await asyncio.sleep(0)
        assert not task.done()
        return task

    async def wait_and_leave(self, payload_bytes):
        (task := await self.wait(payload_bytes)).cancel()
        await asyncio.wait([task])


@pytest.fixture
def till(monkeypatch):
    return Till(monkeypatch)


async def test_nothing_is_admitted_before_the_stored_count_is_read(till):
    till.is_loaded = False
    assert till.budgets.why_not("till") and till.budgets.left_bytes("till") == 0
    waiting = await till.wait(MB)
    till.is_loaded = True
    till.budgets.on_restored("till", None)
    await asyncio.wait_for(waiting, 10)


def test_a_node_without_a_budget_never_waits(till):
    till.is_loaded = False
    till.set_budget(None)
    with till.budgets.reserve("till", 10**12) as reservation:
        assert till.budgets.why_not("till", 10**12) == reservation.why_stop() == ""
    assert till.budgets.left_bytes("till") is None


async def test_bytes_stay_reserved_until_they_are_counted_or_their_transfer_ends(till):
    left_bytes = 10 * MB - stream_ip_bytes(6 * MB)
    with till.budgets.reserve("till", 6 * MB) as reservation:
        reservation.sent(2 * MB)
        assert till.budgets.left_bytes("till") == left_bytes
        till.move(MB)
        assert till.budgets.left_bytes("till") == left_bytes
        till.move(MB, Cause.STATUS)
        assert till.budgets.left_bytes("till") == left_bytes - MB
        assert not till.budgets.why_not("till") and not till.budgets.why_not("till", 2 * MB)
        waiting = await till.wait(5 * MB)
        assert till.reason() == "TransferWaiting"
    await asyncio.wait_for(waiting, 10)
    assert till.reason() is None and till.budgets.left_bytes("till") == 8 * MB


def test_a_transfer_is_stopped_by_other_traffic_and_not_by_its_own_estimates_error(till):
    till.set_budget(f"{stream_ip_bytes(9 * MB)}B/day")
    assert not till.budgets.why_not("till", 9 * MB) and till.budgets.why_not("till", 9 * MB + 10)
    with till.budgets.reserve("till", 9 * MB) as reservation:
        reservation.sent(9 * MB - 1)
        till.move(1.06 * stream_ip_bytes(9 * MB))
        assert till.budgets.why_not("till") and not reservation.why_stop()
        till.move(100, Cause.STREAMS)
        assert " is used" in reservation.why_stop()


async def test_the_cause_of_a_wait_does_not_change_with_the_bytes(till):
    till.move(6 * MB)
    await till.wait_and_leave(5 * MB)
    before = till.budgets.obstacle("till")
    till.move(MB)
    after = till.budgets.obstacle("till")
    assert before.cause == after.cause and "until 2027-01-16T00:00:00Z" in after.cause
    assert "6.7 MiB of 9.5 MiB used" in after.message


async def test_a_wait_outlasts_an_outage_until_the_node_could_have_asked_again(till):
    await till.wait_and_leave(20 * MB)
    till.connect(False)
    till.now += 3600
    assert till.reason() == "TransferTooLarge"
    till.connect()
    assert till.reason() == "TransferTooLarge"
    till.now += 119
    assert till.reason() == "TransferTooLarge"
    till.now += 2
    assert till.reason() is None


@pytest.mark.parametrize(("age_seconds", "reason"), [(60, "TransferTooLarge"), (86400, None)])
def test_the_next_replica_continues_a_wait_of_the_same_period(till, age_seconds, reason):
    till.connect(False)
    till.budgets.on_restored("till", Vitals(1, NOON - age_seconds, waiting_transfer_bytes=20 * MB))
    assert till.reason() == reason


async def test_a_new_period_wakes_a_waiting_transfer(till):
    till.now = NOON + 43200 - 0.02
    till.move(10 * MB)
    waiting = await till.wait(MB)
    assert till.reason() == "BudgetUsed"
    till.now += 1
    await asyncio.wait_for(waiting, 10)
    assert till.reason() is None
