"""Both ends of the route by which the leader plans image transfers, and makes payloads, for the other replicas.

The answer is any number of empty frames, which show that the leader still works, and then one frame with the result.
A payload follows that. Whatever goes wrong, the follower does the work itself.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web

from bus.registry.errors import ImageError
from bus.tls import client_context
from cloudcore.ha.election import LeaderElector
from cloudcore.images.cache_folder import Facts
from cloudcore.images.descriptions import Logins
from cloudcore.images.layer_store import PAYLOAD, LeaderFailed, Payload
from cloudcore.images.planner import ImagePlanner
from cloudcore.images.shared_work import SharedWork
from cloudcore.trust.delegated_auth import DelegatedAuth
from cloudcore.trust.https_client import call_cloud, read_error_reply
from cloudcore.trust.keyring import Keyring
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.dashboard.replies import error_response
from kubetether import __version__
from kubetether.errors import UserError
from kubetether.logs import WarnOnce, printable
from kubetether.threads import on_thread
from proto.images.exchange import LENGTH_BYTES, SendLayers
from proto.limits import KIB

log = logging.getLogger(__name__)

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 3.0
SILENCE_SECONDS = 15.0

_PATH = "/v1/leader-images"
_MAX_PLANS = 128  # that one follower asks for at once
_CHUNK_BYTES = 256 * KIB


class _Plan(msgspec.Struct, frozen=True, tag=True):
    """The result is each position's `Payload`."""

    request: SendLayers
    logins: Logins


class _Copy(msgspec.Struct, frozen=True, tag=True):
    """The result is the `Facts` of the payload's entry."""

    payload: Payload


class LeaderImagesRoute:
    def __init__(self, planner: ImagePlanner, auth: DelegatedAuth, election: LeaderElector) -> None:
        self._planner = planner
        self._auth = auth
        self._election = election
        self._requests: set[asyncio.Task[None]] = set()

    def add_to(self, app: web.Application) -> None:
        app.router.add_post(_PATH, self._answer)
        app.on_shutdown.append(self._cancel_requests)

    async def _cancel_requests(self, app: web.Application) -> None:
        for request in self._requests:
            request.cancel()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        try:
            question = await self._read_question(request)
        except RequestRefused as refused:
            return error_response(refused)
        response = web.StreamResponse()
        self._requests.add(task := request.task)
        try:
            with suppress(ImageError, OSError):  # the follower meets that error itself, or has left
                await response.prepare(request)
                async with AsyncExitStack() as stack:
                    await self._write_answer(question, response, stack)
        finally:
            self._requests.discard(task)
        return response

    async def _read_question(self, request: web.Request) -> _Plan | _Copy:
        if not self._auth.is_replica(request):
            raise RequestRefused(
                403, "Forbidden", "only a replica may ask this", "use `cloudcore image cost`"
            )
        if request.query.get("version") != __version__:  # its recipes may differ
            raise RequestRefused(409, "Conflict", f"it runs release {__version__}", "finish the upgrade")
        if not self._election.is_leader():
            raise RequestRefused(503, "Unavailable", "it no longer leads", "wait for the next leader")
        try:
            question: _Plan | _Copy = msgspec.msgpack.decode(await request.read(), type=_Plan | _Copy)
        except (ValueError, OSError):
            raise RequestRefused(400, "BadRequest", "it cannot read the request", "run one build") from None
        return question

    async def _write_answer(
        self, question: _Plan | _Copy, response: web.StreamResponse, stack: AsyncExitStack
    ) -> None:
        if isinstance(question, _Plan):
            await _write_result(response, self._planner.choose_payloads(question.request, question.logins))
            return
        files = []

        async def hold() -> Facts:
            entry = await stack.enter_async_context(self._planner.hold_payload(question.payload))
            files.append(stack.enter_context((entry.path / PAYLOAD).open("rb")))
            return entry.record.facts

        await _write_result(response, hold())
        while chunk := await on_thread(files[0].read, _CHUNK_BYTES):
            async with asyncio.timeout(SILENCE_SECONDS):
                await response.write(chunk)


async def _write_result(response: web.StreamResponse, result: Awaitable[object]) -> None:
    task = asyncio.ensure_future(result)
    try:
        while (await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS))[1]:
            await response.write(bytes(LENGTH_BYTES))
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    frame = msgspec.msgpack.encode(task.result())
    await response.write(len(frame).to_bytes(LENGTH_BYTES) + frame)


class LeaderImages:
    """A follower's end. It is the `Leader` of its `ImagePlanner`."""

    def __init__(self, election: LeaderElector, keyring: Keyring) -> None:
        self._election = election
        self._keyring = keyring
        self._plans = SharedWork[dict[int, Payload]]()
        self._turns = asyncio.Semaphore(_MAX_PLANS)
        self._warnings = WarnOnce(log)

    @property
    def is_another_replica(self) -> bool:
        return self._election.is_follower

    async def close(self) -> None:
        await self._plans.close()

    async def choose_payloads(self, request: SendLayers, logins: Logins) -> dict[int, Payload]:
        question = _Plan(request, tuple(logins))
        return await self._plans.result(question, partial(self._plan, question))

    async def _plan(self, question: _Plan) -> dict[int, Payload]:
        async with self._turns, self._ask(question) as body:
            return await _read_result(body, dict[int, Payload])

    async def copy_payload(self, payload: Payload, folder: Path) -> Facts:
        async with self._ask(_Copy(payload)) as body:
            facts = await _read_result(body, Facts)
            with (folder / PAYLOAD).open("wb") as file:
                for at in range(0, payload.size_bytes, _CHUNK_BYTES):
                    await on_thread(file.write, await _read(body, min(_CHUNK_BYTES, payload.size_bytes - at)))
        return facts

    @asynccontextmanager
    async def _ask(self, question: _Plan | _Copy) -> AsyncIterator[aiohttp.StreamReader]:
        if not (url := self._election.leader_url):
            raise LeaderFailed
        credentials, target = self._keyring.credentials, f"{_PATH}?version={__version__}"
        tls, body = client_context(credentials.bundle, credentials), msgspec.msgpack.encode(question)
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    answer = await stack.enter_async_context(call_cloud([url], target, tls, body=body))
                    cause = "" if answer.status == 200 else (await read_error_reply(answer)).cause
            except UserError as error:
                cause = error.cause
            except TimeoutError:
                cause = "it does not answer"
            if cause:
                self._warnings.report(f"reading images without the leader's help: {printable(cause)}")
                raise LeaderFailed
            self._warnings.clear("the leader reads images for this replica again")
            yield answer.content


async def _read_result(body: aiohttp.StreamReader, result_type: type[T]) -> T:
    while not (size_bytes := int.from_bytes(await _read(body, LENGTH_BYTES))):
        pass
    try:
        return msgspec.msgpack.decode(await _read(body, size_bytes), type=result_type)
    except ValueError:
        raise LeaderFailed from None


async def _read(body: aiohttp.StreamReader, size_bytes: int) -> bytes:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await body.readexactly(size_bytes)
    except (aiohttp.ClientError, OSError, EOFError):
        raise LeaderFailed from None
