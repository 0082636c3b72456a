"""Streams container logs to the cloud, no faster than the cloud grants credit."""

import asyncio
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from bus.uplink import Uplink
from edgecore.kubelet.log_files import LogFile, runs_in
from edgecore.store import Store, StoreError
from proto.items import Key
from proto.limits import MAX_LOGS
from proto.messages import OpenLog, StreamCredit, StreamData, StreamEnd
from proto.transport.dialer import SessionEnded, SessionOpened
from proto.transport.session import Session

_POLL_SECONDS = 0.25
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*")
# A static pod's folder is named after this, and not after its mirror's UID.
_MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


class _LogUnavailable(Exception):
    """Its message is shown to the user who asked for the log."""


class _LogStream:
    def __init__(self, uplink: Uplink, session: Session, request: OpenLog) -> None:
        self.request = request
        self.error = ""
        self._uplink = uplink
        self._session = session
        self._credit_bytes = request.credit_bytes
        self._credited = asyncio.Event()

    def credit(self, more_bytes: int) -> None:
        self._credit_bytes += more_bytes
        self._credited.set()

    def begin(self) -> None:
        self._uplink.send(self._session, StreamData(self.request.stream, b""))

    async def write(self, data: bytes) -> None:
        while data:
            while self._credit_bytes <= 0:
                self._credited.clear()
                await self._credited.wait()
            piece, data = data[: self._credit_bytes], data[self._credit_bytes :]
            self._credit_bytes -= len(piece)
            self._uplink.send(self._session, StreamData(self.request.stream, piece))

    def end(self) -> None:
        self._uplink.send(self._session, StreamEnd(self.request.stream, self.error))


class PodLogServer:
    def __init__(self, uplink: Uplink, store: Store, node: str, folder: Path) -> None:
        self._uplink = uplink
        self._store = store
        self._node = node
        self._folder = folder
        self._tasks: asyncio.TaskGroup | None = None
        self._open: dict[int, tuple[_LogStream, asyncio.Task[None]]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            try:
                await asyncio.Event().wait()
            finally:
                self._tasks = None

    def on_session_changed(self, _: SessionOpened | SessionEnded) -> None:
        for _stream, task in self._open.values():
            task.cancel()
        self._open = {}

    def on_credit(self, credit: StreamCredit) -> None:
        if credit.stream in self._open:
            self._open[credit.stream][0].credit(credit.credit_bytes)

    def on_end(self, end: StreamEnd) -> None:
        if end.stream in self._open:
            self._open[end.stream][1].cancel()

    def on_open_log(self, request: OpenLog) -> None:
        session, session_streams = self._uplink.session, self._open
        if session is None or self._tasks is None or request.stream in session_streams:
            return
        if len(session_streams) >= MAX_LOGS:
            self._uplink.send(session, StreamEnd(request.stream, f"{MAX_LOGS} logs are being read already"))
            return
        stream = _LogStream(self._uplink, session, request)

        def finish(task: asyncio.Task[None]) -> None:
            del session_streams[request.stream]
            if task.cancelled():  # as when edgecore stops, which must not look like the log's end
                stream.error = "the stream was cut short"
            stream.end()

        task = self._tasks.create_task(self._serve(stream), name=f"log {request.stream}")
        task.add_done_callback(finish)
        session_streams[request.stream] = stream, task

    async def _serve(self, stream: _LogStream) -> None:
        try:
            await self._send(stream)
        except (_LogUnavailable, StoreError) as error:
            stream.error = str(error)
        except OSError as error:
            stream.error = f"cannot read the log under {self._folder}: {error.strerror}"

    async def _send(self, stream: _LogStream) -> None:
        request = stream.request
        if (pod := self._pod(request)) is None:
            raise _LogUnavailable("the pod has not reached the node")
        folder = self._folder_of(pod, request)
        runs = await asyncio.to_thread(runs_in, folder)
        # While a container waits to restart, its latest run is also its previous one.
        if request.previous and not _awaits_restart(_status_of(pod, request.container)):
            runs = runs[:-1]
        if not runs and request.previous:
            raise _LogUnavailable(f"container {request.container} has no previous run")
        if not runs:
            raise _LogUnavailable(f"container {request.container} has no log under {self._folder}")
        tail = None if request.tail is None else max(request.tail, 0)
        follow = request.follow and not request.previous
        with closing(await asyncio.to_thread(LogFile, folder / f"{runs[-1]}.log", tail)) as file:
            stream.begin()
            while True:
                # Checked before reading, so that the container's last lines are not missed.
                ended = not follow or await self._has_ended(request, folder, runs[-1])
                while (text := await asyncio.to_thread(file.read, follow=follow)) is not None:
                    await stream.write(text)
                if ended:
                    return
                await asyncio.sleep(_POLL_SECONDS)

    def _pod(self, request: OpenLog) -> dict[str, Any] | None:
        row = self._store.row(Key("v1/Pod", request.namespace, request.pod))
        if row is None:
            return None
        pod: dict[str, Any] = msgspec.json.decode(row.body)
        is_ours = pod["metadata"]["uid"] == request.uid and pod["spec"].get("nodeName") == self._node
        return pod if is_ours else None

    def _folder_of(self, pod: dict[str, Any], request: OpenLog) -> Path:
        uid = (pod["metadata"].get("annotations") or {}).get(_MIRROR_ANNOTATION) or request.uid
        if not all(map(_NAME.fullmatch, (request.namespace, request.pod, uid, request.container))):
            raise _LogUnavailable("the pod's names do not name a log folder")
        return self._folder / f"{request.namespace}_{request.pod}_{uid}" / request.container

    async def _has_ended(self, request: OpenLog, folder: Path, run: int) -> bool:
        if (pod := self._pod(request)) is None or (await asyncio.to_thread(runs_in, folder))[-1:] != [run]:
            return True
        status = _status_of(pod, request.container)
        stopped = "terminated" in (status.get("state") or {}) or _awaits_restart(status)
        return stopped and status.get("restartCount", 0) >= run  # otherwise the status is of an earlier run


def _status_of(pod: dict[str, Any], container: str) -> dict[str, Any]:
    lists = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")
    statuses = (status for name in lists for status in (pod.get("status") or {}).get(name) or ())
    return next((status for status in statuses if status.get("name") == container), {})


def _awaits_restart(status: dict[str, Any]) -> bool:
    return "waiting" in (status.get("state") or {}) and "terminated" in (status.get("lastState") or {})
