"""Tells a slow broker connection from a dead one, by whether any byte moves.

On a slow link, one TLS record or MQTT packet can take a minute, and every reply waits behind it.
"""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Collection
from typing import Any

MAX_REPLY_SECONDS = 120.0
_SILENT_SECONDS = 10.0  # two full TCP segments at 2,400 bit/s
_CHECK_SECONDS = 1.0
_BYTE_COUNTERS = slice(120, 136)  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info


async def wait_while_bytes_move(sock: socket.socket, tasks: Collection[asyncio.Task[Any]]) -> None:
    """Waits until one of the tasks is done, the connection is silent, or MAX_REPLY_SECONDS have passed."""
    started_at = moved_at = time.monotonic()
    counters = _byte_counters(sock)
    while not (await asyncio.wait(tasks, timeout=_CHECK_SECONDS, return_when="FIRST_COMPLETED"))[0]:
        now = time.monotonic()
        if (latest := _byte_counters(sock)) != counters:
            counters, moved_at = latest, now
        if now - moved_at >= _SILENT_SECONDS or now - started_at >= MAX_REPLY_SECONDS:
            return


async def keep_alive(
    period_seconds: float,
    sent_at: Callable[[], float],
    read_at: Callable[[], float],
    ping: Callable[[], object],
) -> None:
    """Pings whenever either direction has been idle for a period. Returns if nothing is read in the next one.

    The times are those of `time.monotonic`. paho's own keep-alive does not count publishes as traffic, so it pings
    in every period. It also insists on the PINGRESP itself, so it drops a connection that is busy receiving.
    """
    pinged_at = -math.inf
    while True:
        now, due_at = time.monotonic(), max(min(sent_at(), read_at()), pinged_at) + period_seconds
        if now < due_at:
            await asyncio.sleep(due_at - now)
        elif read_at() < pinged_at:
            return
        else:
            pinged_at = now
            ping()


def _byte_counters(sock: socket.socket) -> bytes:
    """Asks the kernel, since a TLS handshake reads on another thread. Empty if the kernel does not say."""
    try:
        return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTERS.stop)[_BYTE_COUNTERS]
    except (AttributeError, OSError):
        return b""
