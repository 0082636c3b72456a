"""The order in which the hub answers its peers and delivers to them."""

import asyncio
from types import SimpleNamespace

import pytest

from cloudcore.hub.peer_queue import PeerQueue


class FakeHub:
    """Every peer has a batch waiting."""

    def __init__(self):
        self.link = SimpleNamespace(has_unread=False, drain=self.drain)
        self.renewals_are_late = False
        transport = SimpleNamespace(link=self.link, limiter=None)
        self.queue = PeerQueue(transport, self.serve, lambda: self.renewals_are_late)
        self.turns = [[]]

    def serve(self, peer):
        self.turns[-1].append((peer, "batch" if self.queue.may_deliver(peer) else "answer"))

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


@pytest.mark.parametrize("late", [False, True])
async def test_deliveries_leave_the_loop_to_renewals_that_are_late(hub, monkeypatch, late):
    waits, sleep = [], asyncio.sleep

    async def recorded(seconds):
        waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", recorded)
    hub.renewals_are_late = late
    for peer in range(500):
        hub.queue.add_delivery(peer)
    assert await hub.served(500) == [(peer, "batch") for peer in range(500)]
    assert (max(waits) > 0) == late
    assert max(waits) <= 0.05
