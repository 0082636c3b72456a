import asyncio
import threading

import pytest

from edgecore.store.thread import WriterThread


async def test_work_runs_in_order_and_on_done_precedes_the_caller():
    thread, seen = WriterThread(), []
    futures = [thread.run(lambda number=number: number, seen.append) for number in range(50)]
    for number, future in enumerate(futures):
        assert await future == number
        assert seen[: number + 1] == list(range(number + 1))
    thread.close()


async def test_an_error_reaches_on_done_and_the_caller_and_later_work_still_runs():
    thread, seen = WriterThread(), []
    with pytest.raises(ValueError, match="invalid literal") as raised:
        await thread.run(lambda: int("x"), seen.append)
    assert seen == [raised.value]
    assert await thread.run(lambda: 1) == 1
    thread.close()


async def test_close_waits_for_work_whose_caller_was_cancelled():
    thread, release, done = WriterThread(), threading.Event(), asyncio.Event()
    thread.run(lambda: release.wait(30))
    ran = []
    thread.run(lambda: ran.append(True), lambda _: done.set()).cancel()
    release.set()
    thread.close()
    assert ran
    await done.wait()
    with pytest.raises(RuntimeError, match="closed"):
        thread.run(print)
