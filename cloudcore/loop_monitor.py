"""Measures how long the event loop goes without running its timers. Lease renewals and sessions depend on them."""

import asyncio
import time

from prometheus_client import Histogram

_TICK_SECONDS = 0.025

_TICKS = Histogram(
    "kubetether_event_loop_tick_seconds",
    "Between two runs of a timer that is due every 25 ms. No turn of the event loop takes longer.",
    ["clock"],
    buckets=(0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 15, 30, 60),
)


async def monitor_loop() -> None:
    """A tick that is long on the wall clock and short in CPU time means that the process is starved of CPU."""
    wall, cpu = _TICKS.labels("wall"), _TICKS.labels("cpu")
    while True:
        wall_start, cpu_start = time.monotonic(), time.thread_time()
        await asyncio.sleep(_TICK_SECONDS)
        wall.observe(time.monotonic() - wall_start)
        cpu.observe(time.thread_time() - cpu_start)
