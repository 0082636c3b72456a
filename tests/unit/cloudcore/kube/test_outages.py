import asyncio

import pytest

from cloudcore.kube import outages
from cloudcore.kube.errors import ApiError
from cloudcore.kube.outages import Outages, RetryDelay
from lab.waiting import eventually


class Server:
    def __init__(self, ready):
        self.ready = ready
        self.probes = 0
        self.outages = Outages(self.is_ready)

    async def is_ready(self):
        self.probes += 1
        return self.ready


@pytest.fixture
def delays(monkeypatch):
    """The seconds of each wait, which then takes no time."""
    delays = []

    async def note(_, seconds):
        delays.append(seconds)

    monkeypatch.setattr(outages, "wait_at_most", note)
    return delays


@pytest.mark.parametrize(
    ("error", "cap_seconds"), [(None, 30), (ApiError(429, "", ""), 30), (ApiError(403, "", ""), 5)]
)
async def test_the_delay_grows_to_its_cap_with_jitter(delays, error, cap_seconds):
    delay = RetryDelay(Server(ready=True).outages)
    for _ in range(20):
        await delay.wait(asyncio.Event(), error)
    assert delays[0] <= 0.2
    assert all(cap_seconds / 2 <= seconds <= cap_seconds for seconds in delays[10:])
    assert len(set(delays[10:])) == 10


async def test_the_delay_starts_again_after_an_outage(delays):
    server = Server(ready=True)
    delay = RetryDelay(server.outages)
    for _ in range(10):
        await delay.wait(asyncio.Event(), None)
    server.outages.ended += 1
    await delay.wait(asyncio.Event(), None)
    assert delays[-1] <= 0.2


async def test_one_probe_ends_every_wait_after_an_outage(monkeypatch):
    monkeypatch.setattr(outages, "_PROBE_SECONDS", 0.01)
    server = Server(ready=False)
    waits = asyncio.gather(*(server.outages.wait(asyncio.Event(), 3600) for _ in range(50)))
    await eventually(lambda: server.probes >= 2)
    server.ready, probes = True, server.probes
    await eventually(waits.done)
    assert (server.probes, server.outages.ended) == (probes + 1, 1)


async def test_a_server_that_was_ready_all_along_ends_no_wait(monkeypatch):
    monkeypatch.setattr(outages, "_PROBE_SECONDS", 0.001)
    server, wake = Server(ready=True), asyncio.Event()
    await server.outages.wait(wake, 0.05)
    assert (wake.is_set(), server.probes) == (False, 1)
