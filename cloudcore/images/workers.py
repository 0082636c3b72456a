"""The processes that hash, decompress and compare layers, so that the replica's own loop and memory stay free."""

import asyncio
import contextlib
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from typing import Any

from kubetether.logs import printable

MAX_WORKERS = 2

_MODULE = "cloudcore.images.worker_steps"
_IDLE_SECONDS = 30.0
_STEP_SECONDS = 3600.0


class WorkerFailed(Exception):
    """The worker crashed, or ran out of memory or time."""


class WorkerPool:
    """A worker starts when it is needed. It ends when it is idle, and when its input closes with our exit."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(MAX_WORKERS)
        self._idle: dict[Process, asyncio.TimerHandle] = {}

    async def call(self, step: str, *arguments: object) -> Any:
        """`step` is a function of `worker_steps`. Its OSError or ValueError is raised here."""
        async with self._turns:
            worker = await self._take()
            try:
                answer = await _exchange(worker, json.dumps([step, *arguments], default=os.fspath))
            except BaseException:
                await _kill(worker)
                raise
            self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, worker)
        if "errno" in answer:
            raise OSError(answer["errno"], os.strerror(answer["errno"]))
        if "invalid" in answer:
            raise ValueError(printable(answer["invalid"]))
        return answer["result"]

    async def close(self) -> None:
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            await _kill(worker)

    async def _take(self) -> Process:
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.returncode is None:
                return worker
        try:
            # In a session of its own, so that Ctrl-C reaches only us.
            return await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", _MODULE, stdin=PIPE, stdout=PIPE, start_new_session=True
            )
        except OSError as error:
            raise WorkerFailed(f"a worker cannot be started: {error.strerror}") from None

    def _retire(self, worker: Process) -> None:
        del self._idle[worker]
        assert worker.stdin
        worker.stdin.close()


async def _exchange(worker: Process, request: str) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    with contextlib.suppress(RuntimeError):  # uvloop's error for a pipe that has just closed
        worker.stdin.write(request.encode() + b"\n")
    try:
        async with asyncio.timeout(_STEP_SECONDS):
            line = await worker.stdout.readline()
    except TimeoutError:
        raise WorkerFailed(f"the worker took over {_STEP_SECONDS:g} s") from None
    if not line.endswith(b"\n"):
        raise WorkerFailed(f"the worker ended with the code {await worker.wait()}")
    answer: dict[str, Any] = json.loads(line)
    if "failed" in answer:
        raise WorkerFailed(printable(answer["failed"]))
    return answer


async def _kill(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.wait()
