"""cloudcore's end of the stream service `images`: who may have what, when it fits the budget, and in which turn.

A pause of delivery stops no transfer, because a device finishes the work that it already has.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Counter

from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from bus.streams import AsyncStream
from cloudcore.controllers.budgets import NodeBudgets
from cloudcore.controllers.images.access import ImageAccess, ImageDenied, Logins
from cloudcore.hub.pause import PauseState
from cloudcore.hub.streams import NodeService
from cloudcore.images.cache import CacheBusy
from cloudcore.images.planner import ImageChanged, ImagePlanner, Transfer
from kubetether.logs import printable
from kubetether.rates import TokenBucket
from proto.images.exchange import (
    BudgetWait,
    DescribeImage,
    ImageDocuments,
    Refusal,
    RefusalReason,
    SendLayers,
    pack_with_length,
    unpack_request,
)
from proto.limits import MAX_STREAM_CAUSE_CHARS
from proto.streams.stream import ResetReason, StreamError
from proto.work.image_names import parse_reference

log = logging.getLogger(__name__)

REQUESTS = Counter("kubetether_image_requests_total", "Nodes' requests for images, by answer.", ["answer"])
SENT_BYTES = Counter("kubetether_image_sent_bytes_total", "Layers that were sent to nodes.", ["payload"])
for _answer in ("documents", "layers", "budget", "busy", *RefusalReason):
    REQUESTS.labels(_answer)
for _payload in ("recipe", "blob"):
    SENT_BYTES.labels(_payload)

PER_SECOND = 2
BURST = 200
MAX_NODE_REQUESTS = 16  # that are open, also those that wait for the budget
MAX_NODE_PLANS = 2  # over this and the next two, a request waits for its turn
MAX_NODE_TRANSFERS = 4
MAX_TRANSFERS = 256

_IDLE_SECONDS = 32 * 24 * 3600.0  # a budget's period is at most a month
_STALL_SECONDS = 3600.0  # in which a node must take one chunk, or lose its turn


class _Wait(NamedTuple):
    cause: str
    size_bytes: int


@dataclass(slots=True)
class _NodeLimits:
    open_requests: int = 0
    rate: TokenBucket = field(default_factory=lambda: TokenBucket(PER_SECOND, BURST))
    plans: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_NODE_PLANS))
    transfers: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_NODE_TRANSFERS))


class ImageService:
    def __init__(
        self, planner: ImagePlanner, access: ImageAccess, budgets: NodeBudgets, pause: PauseState
    ) -> None:
        self.service = NodeService(self._serve, _IDLE_SECONDS)
        self._planner = planner
        self._access = access
        self._budgets = budgets
        self._pause = pause
        self._limits = defaultdict[str, _NodeLimits](_NodeLimits)
        self._transfers = asyncio.Semaphore(MAX_TRANSFERS)
        self._plans: set[asyncio.Task[Transfer]] = set()

    def forget(self, node: str) -> None:
        self._limits.pop(node, None)

    async def _serve(self, node: str, stream: AsyncStream) -> None:
        limits = self._limits[node]
        if limits.open_requests >= MAX_NODE_REQUESTS:
            raise _busy(f"a node may have {MAX_NODE_REQUESTS} requests for images open")
        if not limits.rate.take(time.monotonic()):
            raise _busy(f"a node may make {PER_SECOND} requests for images a second")
        stream.accept()
        limits.open_requests += 1
        try:
            if wait := await self._answer(node, stream, limits):
                REQUESTS.labels("budget").inc()
                await stream.write(pack_with_length(BudgetWait(_bounded(wait.cause))))
                await self._budgets.wait_for_room(node, wait.size_bytes)
        except CacheBusy as error:
            raise _busy(str(error)) from None
        except (ImageError, ImageDenied) as error:
            reason, cause = self._refusal(error)
            REQUESTS.labels(reason).inc()
            log.debug("refused an image to %s: %s", node, cause)
            await stream.write(pack_with_length(Refusal(reason, _bounded(cause))))
        finally:
            limits.open_requests -= 1

    def _refusal(self, error: Exception) -> tuple[RefusalReason, str]:
        if isinstance(error, ImageDenied):
            if self._pause.active:  # a restored cluster may lack a job that the node rightly has
                return RefusalReason.TRANSIENT, f"delivery is paused, and {error}"
            return RefusalReason.DENIED, str(error)
        if isinstance(error, ImageChanged):
            return RefusalReason.CHANGED, str(error)
        is_transient = isinstance(error, TransientImageError)
        return RefusalReason.TRANSIENT if is_transient else RefusalReason.FAILED, str(error)

    async def _answer(self, node: str, stream: AsyncStream, limits: _NodeLimits) -> _Wait | None:
        try:
            request = unpack_request(stream.request)
            reference = parse_reference(request.image)
        except ValueError as error:
            raise ImageError(f"the request is not valid: {error}") from None
        logins = await self._access.logins_for(node, reference, request.platforms)
        if isinstance(request, DescribeImage):
            image = await self._planner.describe(reference, request.platforms, logins)
            head = pack_with_length(ImageDocuments(() if image.digest == request.known else image.documents))
            return await self._send(node, stream, head)
        transfer = await self._plan(request, logins, limits)
        async with limits.transfers, self._transfers:
            return await self._send(node, stream, pack_with_length(transfer.plan), transfer)

    async def _plan(self, request: SendLayers, logins: Logins, limits: _NodeLimits) -> Transfer:
        """A plan outlives its stream, so a node whose link is often cut finds it in the cache.

        It keeps the node's turn meanwhile, so leaving and asking again cannot pile up work.
        """

        def end(task: asyncio.Task[Transfer]) -> None:
            self._plans.discard(task)
            limits.plans.release()
            if not task.cancelled():
                task.exception()  # or asyncio would log an error that nobody waits for any more

        await limits.plans.acquire()
        task = asyncio.create_task(self._planner.plan(request, logins), name="image plan")
        self._plans.add(task)
        task.add_done_callback(end)
        await asyncio.wait([task])
        return task.result()

    async def _send(
        self, node: str, stream: AsyncStream, head: bytes, transfer: Transfer | None = None
    ) -> _Wait | None:
        """Sends nothing unless all of it fits. After a reset the node asks again, and is told the cause."""
        size_bytes = len(head) + (transfer.plan.remaining_bytes if transfer else 0)
        if cause := self._budgets.why_not(node, size_bytes):
            return _Wait(cause, size_bytes)
        REQUESTS.labels("layers" if transfer else "documents").inc()
        with self._budgets.reserve(node, size_bytes) as reservation:
            try:
                async with aclosing(_chunks(head, transfer)) as chunks:
                    async for chunk in chunks:
                        if cause := reservation.why_stop():
                            raise StreamError(ResetReason.FAILED, cause)
                        reservation.sent(len(chunk))
                        async with asyncio.timeout(_STALL_SECONDS):
                            await stream.write(chunk)
                async with asyncio.timeout(_STALL_SECONDS):
                    await stream.close_write()
            except ImageError as error:
                raise StreamError(ResetReason.FAILED, _bounded(str(error))) from None
            except TimeoutError:
                raise StreamError(
                    ResetReason.IDLE, f"the node read too little in {_STALL_SECONDS:g} s"
                ) from None
        return None


async def _chunks(head: bytes, transfer: Transfer | None) -> AsyncGenerator[bytes, None]:
    yield head
    if transfer is None:
        return
    for planned in transfer.plan.layers:
        sent_bytes = SENT_BYTES.labels("recipe" if planned.bases else "blob")
        async with aclosing(transfer.payload(planned)) as chunks:
            async for chunk in chunks:
                yield chunk
                sent_bytes.inc(len(chunk))


def _busy(cause: str) -> StreamError:
    REQUESTS.labels("busy").inc()
    return StreamError(ResetReason.BUSY, cause)


def _bounded(cause: str) -> str:
    return printable(cause, MAX_STREAM_CAUSE_CHARS)[:MAX_STREAM_CAUSE_CHARS]
