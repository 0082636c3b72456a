"""The order in which the hub answers its peers and delivers to them."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cloudcore.hub import peer_queue
from cloudcore.hub.peer_queue import PeerQueue


class FakeHub:
    """Every peer has a batch waiting."""

    def __init__(self):
        self.link = SimpleNamespace(has_unread=False, drain=self.drain)
        self.renewals_are_late = False
        self.clock_seconds = self.batch_seconds = 0
        self.transport = SimpleNamespace(link=self.link, limiter=None)
        self.queue = PeerQueue(self.transport, self.serve, lambda: self.renewals_are_late)
        self.turns = [[]]

    def serve(self, peer):
        delivers = self.queue.may_deliver(peer)
        self.turns[-1].append((peer, "batch" if delivers else "answer"))
        self.clock_seconds += self.batch_seconds * delivers

    async def drain(self):
        self.turns.append([])

    async def served(self, batches):
        async with asyncio.timeout(30):
            while sum(what == "batch" for turn in self.turns for _, what in turn) < batches:
                await asyncio.sleep(0)
        return [one for turn in self.turns for one in turn]


@pytest.fixture
async def hub():
    hub = FakeHub()
    running = asyncio.create_task(hub.queue.run())
    yield hub
    running.cancel()


async def test_with_no_backlog_a_batch_goes_with_the_answer(hub):
    hub.queue.add_answer("till")
    hub.queue.add_answer("till")
    assert await hub.served(1) == [("till", "batch")]


async def test_an_answer_passes_the_waiting_deliveries_and_its_batch_does_not(hub):
    for peer in range(500):
        hub.queue.add_delivery(peer)
    hub.queue.add_answer("till")
    served = await hub.served(501)
    assert served == [("till", "answer"), *((peer, "batch") for peer in range(500)), ("till", "batch")]


@pytest.mark.parametrize("backlog", ["unread frames", "answers"])
async def test_a_replica_that_is_behind_delivers_one_batch_in_a_turn(hub, backlog):
    hub.link.has_unread = backlog == "unread frames"
    for peer in range(5 if hub.link.has_unread else 1000):
        hub.queue.add_answer(peer)
    await hub.served(5)
    assert [sum(what == "batch" for _, what in turn) for turn in hub.turns[:5]] == [1] * 5


@pytest.fixture
def waits(hub, monkeypatch):
    """The queue's sleeps, on a clock that only batches advance."""
    waits = []

    async def sleep(seconds):
        if seconds:
            waits.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(peer_queue, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(peer_queue, "time", SimpleNamespace(monotonic=lambda: hub.clock_seconds))
    return waits


@pytest.mark.parametrize(
    ("late", "batch_seconds", "expected"),
    [(False, 0.001, []), (True, 0.001, [0.027]), (True, 0.1, [0.05] * 3)],
)
async def test_deliveries_leave_the_loop_to_late_renewals(hub, waits, late, batch_seconds, expected):
    hub.renewals_are_late, hub.batch_seconds = late, batch_seconds
    for peer in range(3):
        hub.queue.add_delivery(peer)
    assert await hub.served(3) == [(peer, "batch") for peer in range(3)]
    assert waits == pytest.approx(expected)


async def test_the_batch_after_an_ack_leaves_the_loop_to_late_renewals_too(hub, waits):
    hub.renewals_are_late, hub.batch_seconds = True, 0.001
    hub.queue.add_answer("till")
    assert await hub.served(1) == [("till", "answer"), ("till", "batch")]
    assert waits == pytest.approx([0.009])


async def test_with_a_capped_rate_each_peer_gets_one_turn_with_its_batch(hub, waits):
    hub.transport.limiter = SimpleNamespace(session_turn=AsyncMock())
    hub.renewals_are_late, hub.batch_seconds = True, 0.001
    hub.queue.add_delivery("scale")
    hub.queue.add_answer("till")
    hub.queue.add_delivery("till")
    hub.queue.add_delivery("door")
    assert await hub.served(3) == [("scale", "batch"), ("till", "batch"), ("door", "batch")]
    assert hub.transport.limiter.session_turn.await_count == 3
    assert waits == []
