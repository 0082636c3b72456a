import asyncio
import gc
import weakref

import pytest

from cloudcore import garbage
from lab.waiting import eventually


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
async def managed(monkeypatch):
    monkeypatch.setattr(garbage, "_CHECK_SECONDS", 0.01)
    task = asyncio.create_task(garbage.manage_garbage())
    await asyncio.sleep(0)
    yield
    task.cancel()
    await asyncio.wait([task])
    gc.unfreeze()


async def test_lasting_state_is_spared_later_collections(managed):
    state = [[number] for number in range(20 * gc.get_threshold()[0])]
    assert len(gc.get_objects()) < len(state) / 2


async def test_a_frozen_cycle_is_freed_once_memory_has_grown(managed, monkeypatch):
    cycle = Cycle()
    gc.collect(1)
    cycle = weakref.ref(cycle)
    gc.collect()
    assert cycle() is not None
    monkeypatch.setattr("sys.getallocatedblocks", lambda: 10**12)
    await eventually(lambda: cycle() is None, "the full collection")
