"""The cost of an image for nodes whose answers are slow, wrong or all the same."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.controllers.images import cost as cost_module
from cloudcore.controllers.images.cost import CostEstimator
from cloudcore.controllers.images.estimates import disk_use
from cloudcore.controllers.images.node_cost import CostState
from cloudcore.images.descriptions import DescribedImage
from cloudcore.images.registries import ImageSource
from proto.images.exchange import MAX_INVENTORY_BYTES, Inventory, LayerPlan, PlannedLayer, pack_with_length
from proto.streams.stream import ResetReason, StreamError
from proto.work.image_names import parse_reference

REFERENCE = parse_reference("ghcr.io/shop/till:2")
TOP, BLOB, TAR = (f"sha256:{digit * 64}" for digit in "123")
IMAGE = DescribedImage(
    TOP, (b"{}", b"{}"), (TAR,), (Descriptor(BLOB, 100_000),), ImageSource(REFERENCE, None)
)
PLAN = LayerPlan((PlannedLayer(0, BLOB, 100_000, 300_000),))
EMPTY = pack_with_length(Inventory(("linux/amd64",), free_bytes=1 << 30))


class Cloud:
    """Every node answers with `answer`: bytes, an error, or None for silence."""

    def __init__(self, answer=EMPTY, error=None):
        self.calls, self._answer, self._error = [], answer, error
        devices = SimpleNamespace(is_connected=lambda _: True, has_capability=lambda *_: True)
        budgets = SimpleNamespace(
            left_bytes=lambda _: None, why_not=lambda *_: "", why_left_unknown=lambda _: ""
        )
        self._estimator = CostEstimator(devices, self, self, budgets, REFERENCE, [None])

    async def cost(self, name="till", architecture="amd64"):
        return await self._estimator.of(
            SimpleNamespace(name=name, labels={"kubernetes.io/arch": architecture})
        )

    @contextmanager
    def open(self, node, service):
        parts = iter([self._answer, b""])

        async def read():
            if isinstance(part := next(parts), Exception):
                raise part
            return await asyncio.Future() if part is None else part

        yield SimpleNamespace(read=read, close_write_soon=lambda: None)

    async def describe(self, reference, platforms, logins):
        self.calls.append(platforms[0])
        await asyncio.sleep(0)
        if self._error:
            raise self._error
        return IMAGE

    async def plan(self, request, logins):
        self.calls.append("plan")
        await asyncio.sleep(0)
        return SimpleNamespace(plan=PLAN, why_whole="")


async def test_nodes_that_have_the_same_share_one_description_and_one_plan():
    cloud = Cloud()
    costs = await asyncio.gather(*(cloud.cost(f"till-{number}") for number in range(300)))
    assert cloud.calls == ["linux/amd64", "plan"]
    assert all(100_000 < cost.bytes < 115_000 for cost in costs)


@pytest.mark.parametrize(
    ("answer", "state", "cause"),
    [
        (None, CostState.UNKNOWN, "did not answer"),
        (b"", CostState.UNKNOWN, "cannot be read"),
        (EMPTY[:-3], CostState.UNKNOWN, "cannot be read"),
        (bytes(2 * MAX_INVENTORY_BYTES), CostState.UNKNOWN, "too large"),
        (
            StreamError(ResetReason.FAILED, "containerd is down\x1b[2J"),
            CostState.UNKNOWN,
            "containerd is down",
        ),
        (StreamError(ResetReason.OFFLINE, "the session has ended"), CostState.OFFLINE, "has ended"),
    ],
    ids=["silent", "empty", "cut short", "endless", "failing", "gone"],
)
async def test_a_node_without_a_usable_answer_has_only_an_upper_bound(monkeypatch, answer, state, cause):
    if answer is None:
        monkeypatch.setattr(cost_module, "_INVENTORY_SECONDS", 0)
    cloud = Cloud(answer)
    cost = await cloud.cost(architecture="arm")
    assert (cost.state, cost.bytes, cost.fits_disk, cost.fits_budget) == (state, None, None, None)
    assert cause in cost.cause and cost.cause.isprintable()
    assert cost.max_bytes > 100_000 and cloud.calls == ["linux/arm/v7"]


@pytest.mark.parametrize(
    ("error", "state"),
    [(ImageError("HTTP 404"), CostState.FAILED), (TransientImageError("502"), CostState.UNKNOWN)],
)
async def test_a_registrys_failure_is_asked_for_once(error, state):
    cloud = Cloud(error=error)
    assert [(await cloud.cost(name)).state for name in "ab"] == [state, state]
    assert len(cloud.calls) == 1


@pytest.mark.parametrize(
    ("disks", "use"),
    [
        ({}, (200_000, 500_000)),
        ({"has_runtime": True}, (600_000, 500_000)),
        ({"has_runtime": True, "runtime_free_bytes": 10**9}, (200_000, 500_000)),
        ({"has_runtime": True, "runtime_free_bytes": 1000}, (400_000, 1000)),
    ],
)
def test_the_disk_that_would_have_the_least_left_is_shown(disks, use):
    assert disk_use(Inventory(("linux/amd64",), free_bytes=500_000, **disks), IMAGE, PLAN) == use
