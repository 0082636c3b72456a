"""Works out what an image would cost a node, by planning the transfer that the node would ask for.

Only the node's inventory crosses the link. The recipes stay in the cache, so the real transfer starts at once.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Generic, TypeVar

from bus.registry.documents import runnable_platforms
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.controllers.budgets import NodeBudgets
from cloudcore.controllers.images.access import Logins
from cloudcore.controllers.images.estimates import (
    direct_bytes,
    disk_use,
    link_bytes,
    whole_bytes,
)
from cloudcore.controllers.images.node_cost import CostState, NodeCost
from cloudcore.desired.nodes import Node
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.streams import NodeStreams
from cloudcore.images.descriptions import DescribedImage
from cloudcore.images.planner import ImageChanged, ImagePlanner
from cloudcore.kube.node_metadata import ARCH_LABEL
from kubetether.logs import printable
from proto.capabilities import Capability
from proto.images.exchange import (
    INVENTORY_SERVICE,
    LENGTH_BYTES,
    MAX_INVENTORY_BYTES,
    Inventory,
    LayerPlan,
    SendLayers,
    unpack_inventory,
)
from proto.images.needs import layers_request
from proto.streams.stream import ResetReason, StreamError
from proto.work.image_names import ImageReference

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_INVENTORY_SECONDS = 60
_MAX_CAUSE_CHARS = 500


class _NotPlanned(Exception):
    def __init__(self, state: CostState, cause: str) -> None:
        self.state = state
        self.cause = printable(cause, _MAX_CAUSE_CHARS)


class _Once(Generic[K, V]):
    """Nodes that ask the same share one answer, or one failure, so the registry is not asked for each."""

    def __init__(self, ask: Callable[[K], Awaitable[V]]) -> None:
        self._ask = ask
        self._locks = defaultdict[K, asyncio.Lock](asyncio.Lock)
        self._answers: dict[K, V | ImageError] = {}

    async def get(self, key: K) -> V:
        async with self._locks[key]:
            if key not in self._answers:
                try:
                    self._answers[key] = await self._ask(key)
                except ImageError as error:
                    self._answers[key] = error
        if isinstance(answer := self._answers[key], ImageError):
            raise answer
        return answer


class CostEstimator:
    """For one request: one image, and any number of nodes."""

    def __init__(
        self,
        devices: DeviceRegistry,
        streams: NodeStreams,
        planner: ImagePlanner,
        budgets: NodeBudgets,
        reference: ImageReference,
        logins: Logins,
    ) -> None:
        async def plan(request: SendLayers) -> tuple[LayerPlan, str]:
            transfer = await planner.plan(request, logins)
            return transfer.plan, transfer.why_whole

        self._devices = devices
        self._streams = streams
        self._budgets = budgets
        self._reference = reference
        self._images = _Once[Sequence[str], DescribedImage](
            lambda platforms: planner.describe(reference, platforms, logins)
        )
        self._plans = _Once(plan)

    async def of(self, node: Node) -> NodeCost:
        """This replica must serve the node."""
        try:
            return await self._planned(node.name, await self._inventory(node.name))
        except _NotPlanned as why:
            return await self.upper_bound(node, why.state, why.cause)
        except ImageError as error:
            return _of_error(node.name, error)

    async def upper_bound(self, node: Node, state: CostState, cause: str) -> NodeCost:
        """For a node whose images are not known."""
        architecture = node.labels.get(ARCH_LABEL, "unknown")
        platforms = runnable_platforms("armv7" if architecture == "arm" else architecture, 64)
        try:
            image = await self._images.get(tuple(platforms))
        except ImageError as error:
            return _of_error(node.name, error)
        return NodeCost(node.name, state, cause, image.digest, max_bytes=whole_bytes(image))

    async def _inventory(self, node: str) -> Inventory:
        if not self._devices.is_connected(node):
            raise _NotPlanned(CostState.OFFLINE, "it is offline, so what it has is not known")
        if not self._devices.has_capability(Capability.IMAGES_OVER_LINK, node):
            cause = "it pulls from the registry itself, since its edgecore runs without --images-over-link"
            raise _NotPlanned(CostState.DIRECT, cause)
        try:
            async with asyncio.timeout(_INVENTORY_SECONDS):
                return unpack_inventory(await self._read_inventory(node))
        except TimeoutError:
            raise _NotPlanned(CostState.UNKNOWN, f"it did not answer within {_INVENTORY_SECONDS} s") from None
        except StreamError as error:
            state = CostState.OFFLINE if error.reason == ResetReason.OFFLINE else CostState.UNKNOWN
            raise _NotPlanned(state, f"it did not say what it has: {error.cause}") from None
        except ValueError as error:
            raise _NotPlanned(CostState.UNKNOWN, f"its list of images cannot be read: {error}") from None

    async def _read_inventory(self, node: str) -> bytes:
        data = bytearray()
        with self._streams.open(node, INVENTORY_SERVICE) as stream:
            stream.close_write_soon()
            while more := await stream.read():
                data += more
                if len(data) > LENGTH_BYTES + MAX_INVENTORY_BYTES:
                    raise ValueError("it is too large")
        return bytes(data[LENGTH_BYTES:])

    async def _planned(self, node: str, inventory: Inventory) -> NodeCost:
        image = await self._images.get(inventory.platforms)
        request = layers_request(inventory, self._reference, image.digest, image.diff_ids)
        plan, why_whole = await self._plans.get(request) if request.layers else (LayerPlan(()), "")
        why_no_figure = self._budgets.why_left_unknown(node)
        disk = disk_use(inventory, image, plan)
        return NodeCost(
            node,
            CostState.PLANNED,
            "; ".join(filter(None, (why_whole, why_no_figure))),
            digest=image.digest,
            bytes=link_bytes(inventory, image, request, plan),
            direct_bytes=direct_bytes(image, request.layers),
            max_bytes=whole_bytes(image),
            disk_bytes=disk.needed_bytes,
            free_bytes=disk.free_bytes,
            fits_disk=disk.needed_bytes <= disk.free_bytes,
            budget_left_bytes=None if why_no_figure else self._budgets.left_bytes(node),
            fits_budget=not self._budgets.why_not(node, plan.remaining_bytes),
        )


def _of_error(node: str, error: ImageError) -> NodeCost:
    is_passing = isinstance(error, TransientImageError | ImageChanged)
    state = CostState.UNKNOWN if is_passing else CostState.FAILED
    return NodeCost(node, state, printable(str(error), _MAX_CAUSE_CHARS))
