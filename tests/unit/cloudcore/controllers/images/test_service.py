"""The service's answers, turns and limits, on real streams. The planner, the access and the budgets are scripted."""

import asyncio
import functools
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from bus.streams import Service
from cloudcore.controllers.images import service as module
from cloudcore.controllers.images.access import ImageDenied
from cloudcore.controllers.images.service import ImageService
from cloudcore.hub.pause import PauseState
from cloudcore.images.cache import CacheBusy
from cloudcore.images.planner import ImageChanged
from lab.waiting import eventually
from proto.images.exchange import (
    IMAGES_SERVICE,
    LENGTH_BYTES,
    BudgetWait,
    DescribeImage,
    ImageDocuments,
    LayerPlan,
    PlannedLayer,
    Refusal,
    SendLayers,
    pack_request,
    pack_with_length,
    unpack_answer,
)
from proto.limits import MIB
from proto.streams.stream import StreamError
from support.stream_pair import End

DIGEST = "sha256:" + "1" * 64
DESCRIBE = DescribeImage("shop/app:1", ("linux/amd64",))
SEND = SendLayers("shop/app:1", ("linux/amd64",), DIGEST, (0,))
PAYLOAD_BYTES = 6 * MIB  # more than a stream's window
PLAN = LayerPlan((PlannedLayer(0, DIGEST, PAYLOAD_BYTES + 10, 1, offset=10),))


class Cloud:
    def __init__(self, stack):
        self.denial = self.error = None
        self.no_room = self.stop = ""
        self.plans, self.reading, self.reserved, self.waits = 0, 0, [], []
        self.may_plan, self.room = asyncio.Event(), asyncio.Event()
        self.may_plan.set()
        self.pause, self.stack = PauseState(), stack
        self.service = ImageService(self, self, self, self.pause).service

    def ask(self, request, node="till"):
        """On a session of its own."""
        serve = Service(functools.partial(self.service.serve, node))
        cloud, edge = End({IMAGES_SERVICE: serve}, cloud=True), End({}, cloud=False)
        cloud.other, edge.other = edge, cloud
        self.stack.callback(cloud.streams.end)
        packed = request if isinstance(request, bytes) else pack_request(request)
        stream = self.stack.enter_context(edge.streams.open(IMAGES_SERVICE, packed))
        stream.close_write_soon()
        return stream

    async def logins_for(self, *_):
        if self.denial:
            raise ImageDenied(self.denial)
        return [None]

    async def describe(self, *_):
        return SimpleNamespace(digest=DIGEST, documents=(b"manifest", b"config"))

    async def plan(self, *_):
        self.plans += 1
        await self.may_plan.wait()
        if self.error:
            raise self.error
        return SimpleNamespace(plan=PLAN, payload=self.payload)

    async def payload(self, _):
        self.reading += 1
        try:
            for _ in range(PAYLOAD_BYTES // MIB):
                yield bytes(MIB)
        finally:
            self.reading -= 1

    def why_not(self, *_):
        return self.no_room

    async def wait_for_room(self, _, size_bytes):
        self.waits.append(size_bytes)
        await self.room.wait()

    @contextmanager
    def reserve(self, _, size_bytes):
        self.reserved.append((size_bytes, sent := []))
        yield SimpleNamespace(sent=sent.append, why_stop=lambda: self.stop)


@pytest.fixture
async def cloud():
    with ExitStack() as stack:
        yield Cloud(stack)


async def answer_of(stream):
    """The answer, and how many bytes follow it."""
    data = bytearray()
    while more := await stream.read():
        data += more
    end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES])
    return unpack_answer(bytes(data[LENGTH_BYTES:end])), len(data) - end


async def test_documents_are_left_out_if_the_node_has_them(cloud):
    assert await answer_of(cloud.ask(DESCRIBE)) == (ImageDocuments((b"manifest", b"config")), 0)
    known = DescribeImage(DESCRIBE.image, DESCRIBE.platforms, DIGEST)
    assert await answer_of(cloud.ask(known)) == (ImageDocuments(()), 0)


async def test_a_transfer_reserves_and_counts_all_that_it_sends(cloud):
    assert await answer_of(cloud.ask(SEND)) == (PLAN, PAYLOAD_BYTES)
    ((reserved_bytes, sent),) = cloud.reserved
    assert reserved_bytes == sum(sent) == len(pack_with_length(PLAN)) + PAYLOAD_BYTES


@pytest.mark.parametrize(
    ("error", "reason"),
    [(ImageError, "failed"), (TransientImageError, "transient"), (ImageChanged, "changed")],
)
async def test_a_refusal_has_its_reason_and_a_bounded_cause(cloud, error, reason):
    cloud.error = error("the \x1b[2J cause" + "!" * 5000)
    refusal, _ = await answer_of(cloud.ask(SEND))
    assert refusal.reason == reason
    assert "cause" in refusal.cause
    assert refusal.cause.isprintable()


async def test_a_cache_that_others_fill_is_no_failure_of_the_image(cloud):
    cloud.error = CacheBusy("the cache is full")
    with pytest.raises(StreamError, match="the cache is full") as raised:
        await answer_of(cloud.ask(SEND))
    assert raised.value.reason == "busy"


async def test_nothing_is_planned_for_a_denied_node_and_a_pause_makes_no_denial_final(cloud):
    cloud.denial = "no job names it"
    assert await answer_of(cloud.ask(SEND)) == (Refusal("denied", "no job names it"), 0)
    cloud.pause.uid = "pause"
    assert (await answer_of(cloud.ask(SEND)))[0].reason == "transient"
    assert cloud.plans == 0
    cloud.denial = None
    assert await answer_of(cloud.ask(SEND)) == (PLAN, PAYLOAD_BYTES)


@pytest.mark.parametrize("request_", [b"junk", DescribeImage("Not A Name", ("linux/amd64",))])
async def test_a_malformed_request_is_refused(cloud, request_):
    refusal, _ = await answer_of(cloud.ask(request_))
    assert (refusal.reason, refusal.cause[:24]) == ("failed", "the request is not valid")


async def test_a_transfer_that_does_not_fit_waits_and_then_sends_nothing(cloud):
    cloud.no_room = "it does not fit"
    answering = asyncio.create_task(answer_of(cloud.ask(SEND)))
    assert await eventually(lambda: cloud.waits) == [len(pack_with_length(PLAN)) + PAYLOAD_BYTES]
    assert not answering.done()
    cloud.no_room = ""
    cloud.room.set()
    assert await answering == (BudgetWait("it does not fit"), 0)
    assert cloud.reserved == []


async def test_a_transfer_stops_when_the_budget_says_so(cloud):
    stream = cloud.ask(SEND)
    await eventually(lambda: cloud.reading)
    cloud.stop = "past the budget"
    with pytest.raises(StreamError, match="past the budget"):
        await answer_of(stream)
    assert cloud.reading == 0


async def test_transfers_take_turns_for_each_node_and_for_the_replica(monkeypatch):
    monkeypatch.setattr(module, "MAX_NODE_TRANSFERS", 1)
    monkeypatch.setattr(module, "MAX_TRANSFERS", 2)
    with ExitStack() as stack:
        cloud = Cloud(stack)
        streams = [cloud.ask(SEND, node) for node in "aabc"]
        await eventually(lambda: cloud.plans == 4 and cloud.reading)
        assert await answer_of(cloud.ask(DESCRIBE, "a"))
        assert cloud.reading == 2
        assert await answer_of(streams[2]) == await answer_of(streams[3]) == (PLAN, PAYLOAD_BYTES)
        assert await answer_of(streams[0]) == await answer_of(streams[1]) == (PLAN, PAYLOAD_BYTES)


async def test_a_node_that_reads_nothing_loses_its_turn(cloud, monkeypatch):
    monkeypatch.setattr(module, "_STALL_SECONDS", 0)
    stream = cloud.ask(SEND)
    await eventually(lambda: cloud.reserved and not cloud.reading)
    with pytest.raises(StreamError, match="read too little"):
        await answer_of(stream)


async def test_leaving_and_asking_again_does_not_pile_up_plans(cloud):
    cloud.may_plan.clear()
    for _ in range(5):
        stream = cloud.ask(SEND)
        await stream.accepted()
        stream.reset("the node left")
    assert await answer_of(cloud.ask(DESCRIBE))
    assert cloud.plans == module.MAX_NODE_PLANS
    cloud.may_plan.set()
    assert await answer_of(cloud.ask(SEND)) == (PLAN, PAYLOAD_BYTES)


async def test_a_nodes_requests_are_bounded_in_number_and_rate(cloud, monkeypatch):
    cloud.no_room = "it does not fit"
    for _ in range(module.MAX_NODE_REQUESTS):
        await cloud.ask(DESCRIBE).accepted()
    with pytest.raises(StreamError, match="16 requests for images open"):
        await cloud.ask(DESCRIBE).accepted()

    monkeypatch.setattr(module, "BURST", 1)
    monkeypatch.setattr(module, "PER_SECOND", 0.001)
    await cloud.ask(DESCRIBE, "other").accepted()
    with pytest.raises(StreamError, match="a second") as raised:
        await cloud.ask(DESCRIBE, "other").accepted()
    assert raised.value.reason == "busy"
