import asyncio
import time

from prometheus_client import REGISTRY

from cloudcore.loop_monitor import monitor_loop
from lab.waiting import eventually


def long_ticks():
    name, labels = "kubetether_event_loop_tick_seconds", {"clock": "wall"}
    short = REGISTRY.get_sample_value(f"{name}_bucket", labels | {"le": "0.1"})
    return REGISTRY.get_sample_value(f"{name}_count", labels) - short


async def test_a_blocked_loop_shows_as_a_long_tick():
    monitor = asyncio.create_task(monitor_loop())
    await asyncio.sleep(0)
    before = long_ticks()
    time.sleep(0.11)
    await eventually(lambda: long_ticks() > before, "the long tick")
    monitor.cancel()
