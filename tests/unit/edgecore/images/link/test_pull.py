"""A pull against a cloud that refuses, waits, is cut off, or sends what it should not."""

import asyncio
import errno
import threading

import pytest

from bus.registry.errors import ImageError
from edgecore.images.link import builder, images, inventory, records
from edgecore.images.link.payloads import PayloadFiles
from edgecore.images.link.retries import Interrupted
from lab.waiting import eventually
from proto.capabilities import ALL_CAPABILITIES, Capability, Terms
from proto.images import exchange
from proto.images.exchange import BudgetWait, LayerPlan, PlannedLayer, Refusal, RefusalReason, SendLayers
from proto.streams.budget import SMALL_WINDOW_BYTES
from proto.streams.stream import ResetReason, Stream, StreamError
from support.image_cloud import ImageCloud, answer, documents_of
from support.recipes import checked_recipe, noise, tar_of

OLD = {"app": noise(200_000)}
NEW = {"app": OLD["app"] + b"more"}


async def cut_midway(cloud, reference, job=""):
    """Returns the running pull, once half of a 200 KB payload is on disk."""
    cloud.cut_after_bytes = 100_000
    pulling = asyncio.create_task(cloud.link.pull(reference, job))
    await eventually(lambda: cloud.store.usage().partial_bytes == 100_000, "half of the payload")
    return pulling


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


async def test_an_older_cloudcore_is_refused_without_a_request(cloud):
    cloud.restart(Terms(ALL_CAPABILITIES & ~Capability.IMAGES_OVER_LINK))
    with pytest.raises(ImageError, match="cloudcore is too old for images over the link"):
        await cloud.link.pull(cloud.push("app:1", OLD))
    assert not cloud.requests


async def test_offline_a_pull_waits_and_describe_fails(cloud):
    reference = cloud.push("app:1", OLD)
    cloud.disconnect()
    with pytest.raises(Interrupted, match="no link"):
        await cloud.link.describe(reference)
    pulling = asyncio.create_task(cloud.link.pull(reference))
    await eventually(lambda: "no link" in cloud.link.why_waiting(reference), "the pull to wait")
    cloud.connect()
    assert (await pulling).moved_bytes > 200_000 and cloud.embedded.has(str(reference))


@pytest.mark.parametrize(
    ("reason", "tries"), [("failed", 1), ("later-reason", 1), ("denied", 6), ("transient", 8)]
)
async def test_a_refusal_is_tried_again_a_few_times_if_it_may_pass(cloud, reason, tries):
    cloud.before = lambda _, stream: answer(stream, Refusal(reason, "not\nnow"))
    with pytest.raises(ImageError, match=r"not.{1,2}now") as caught:
        await cloud.link.pull(cloud.push("app:1", OLD))
    assert len(cloud.requests) == tries and "\n" not in str(caught.value)


async def test_a_busy_replica_is_never_a_failure(cloud):
    async def busy(request, stream):
        if len(cloud.requests) < 20:
            raise StreamError(ResetReason.BUSY, "busy")

    cloud.before = busy
    assert (await cloud.link.pull(cloud.push("app:1", OLD))).moved_bytes > 200_000


async def test_a_tag_that_moves_during_a_pull_is_described_again(cloud):
    reference = cloud.push("app:1", OLD)

    async def move(request, stream):
        if isinstance(request, SendLayers) and len(cloud.layer_requests) == 1:
            cloud.push("app:1", NEW)
            return await answer(stream, Refusal(RefusalReason.CHANGED, "moved"))
        return False

    cloud.before = move
    await cloud.link.pull(reference)
    assert await cloud.link.stored_documents(reference) == documents_of(cloud.images[str(reference)])


async def test_a_layer_that_two_pulls_need_crosses_once(cloud):
    one, other = cloud.push("a:1", OLD, b"one"), cloud.push("b:1", OLD, b"other")
    results = await asyncio.gather(*map(cloud.link.pull, (one, other, one)))
    assert results[0] == results[2] and 200_000 < cloud.sent_bytes < 250_000
    assert cloud.embedded.has(str(one)) and cloud.embedded.has(str(other))


async def test_an_image_that_waits_for_the_budget_leaves_its_layers_to_another(cloud):
    large, small = cloud.push("large:1", OLD, noise(5000, 1)), cloud.push("small:1", OLD)
    room = asyncio.Event()

    async def budget(request, stream):
        if isinstance(request, SendLayers) and request.image == str(large) and not room.is_set():
            await answer(stream, BudgetWait("past the budget"))
            return await room.wait()
        return False

    cloud.before = budget
    waiting = asyncio.create_task(cloud.link.pull(large))
    await eventually(lambda: cloud.link.why_waiting(large) == "past the budget", "the wait")
    await cloud.link.pull(small)
    assert not waiting.done()
    room.set()
    await waiting
    assert cloud.layer_requests[-1].layers == (1,)


async def test_describe_does_not_wait_for_the_budget(cloud):
    cloud.before = lambda _, stream: answer(stream, BudgetWait("past the budget"))
    with pytest.raises(Interrupted, match="past the budget"):
        await cloud.link.describe(cloud.push("app:1", OLD))


async def test_a_pull_ends_only_with_its_last_caller(cloud):
    reference = cloud.push("app:1", OLD)
    first = await cut_midway(cloud, reference)
    second = asyncio.create_task(cloud.link.pull(reference))
    await asyncio.sleep(0)
    await cancel(first)
    assert len(cloud.edge.streams.table) == 1
    await cancel(second)
    await eventually(lambda: not len(cloud.cloud.streams.table), "cloudcore's stream to end")


async def test_a_restart_resumes_and_counts_each_byte_once(cloud):
    reference = cloud.push("app:1", OLD)
    await cancel(await cut_midway(cloud, reference, "job"))
    cloud.restart()
    pulled = await cloud.link.pull(reference, "job")

    blob_bytes = len(cloud.images[str(reference)].layers[0].content)
    assert cloud.sent_bytes == blob_bytes < pulled.moved_bytes < blob_bytes + 1000
    assert cloud.requests[-2].known == cloud.images[str(reference)].top.digest
    cloud.restart()
    assert await cloud.link.pulled_for(reference, "job") == pulled
    assert await cloud.link.pulled_for(reference, "another job") is None


async def test_a_partial_payload_that_a_power_cut_damaged_comes_again(cloud):
    reference = cloud.push("app:1", OLD)
    await cancel(await cut_midway(cloud, reference))
    cloud.store.payloads.all()[0].path.write_bytes(bytes(100_000))
    cloud.restart()
    pulled = await cloud.link.pull(reference)
    assert 400_000 < cloud.sent_bytes < pulled.moved_bytes < cloud.sent_bytes + 1000
    assert cloud.embedded.has(str(reference))


async def test_a_recipe_for_another_tar_makes_the_layer_come_whole(cloud, tmp_path):
    first = cloud.push("app:1", OLD)
    await cloud.link.pull(first)
    old_tar = cloud.tars[cloud.diff_ids(first)[0]]
    wrong = checked_recipe(tmp_path, old_tar.replace(b"app", b"bad", 1), old_tar)
    cloud.alter = lambda payload, bases: wrong if bases else payload

    second = cloud.push("app:2", NEW)
    assert (await cloud.link.pull(second)).saved_bytes == 0
    assert [bool(request.bases) for request in cloud.layer_requests] == [False, True, False]
    assert cloud.embedded.has(str(second)) and cloud.embedded.has(str(first))


async def test_a_base_that_is_lost_after_the_request_makes_the_layer_come_whole(cloud):
    first, second = cloud.push("app:1", OLD), cloud.push("app:2", NEW)
    await cloud.link.pull(first)
    cloud.embedded.remove(str(first))

    async def lose(request, stream):
        if isinstance(request, SendLayers):
            for base in cloud.store.bases().values():
                base.path.unlink()

    cloud.before = lose
    await cloud.link.pull(second)
    assert [bool(request.bases) for request in cloud.layer_requests] == [False, True, False]


async def test_a_damaged_base_of_the_image_itself_is_not_handed_over(cloud):
    await cloud.link.pull(cloud.push("app:1", OLD))
    (base,) = cloud.store.bases().values()
    sound = base.path.read_bytes()
    base.path.write_bytes(bytes(base.size_bytes))
    assert (await cloud.link.pull(cloud.push("other:1", OLD))).moved_bytes > 200_000
    assert cloud.embedded.blob_path(base.digest).read_bytes() == sound


async def test_a_payload_that_is_always_damaged_fails_the_pull(cloud):
    cloud.alter = lambda payload, bases: bytes(len(payload))
    with pytest.raises(ImageError, match="damaged or lost 4 times"):
        await cloud.link.pull(cloud.push("app:1", OLD))
    assert len(cloud.layer_requests) == 5 and not cloud.embedded.images()


async def test_a_blob_that_unpacks_past_its_stated_size_is_refused(cloud):
    reference = cloud.push("app:1", OLD)
    cloud.tars[cloud.diff_ids(reference)[0]] = tar_of({})
    with pytest.raises(ImageError, match="past its stated size"):
        await cloud.link.pull(reference)
    assert cloud.store.usage() == (0, 0, 0) and not cloud.embedded.images()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"position": 7}, "other layers"),
        ({"size_bytes": 5}, "another blob"),
        ({"offset": 5}, "where this node has not stopped"),
    ],
)
async def test_a_plan_must_answer_the_request(cloud, changes, cause):
    reference = cloud.push("app:1", OLD)
    blob = cloud.images[str(reference)].layers[0]
    fields = {"position": 0, "digest": blob.digest, "size_bytes": len(blob.content), "tar_bytes": 1} | changes

    async def plan(request, stream):
        return isinstance(request, SendLayers) and await answer(stream, LayerPlan((PlannedLayer(**fields),)))

    cloud.before = plan
    with pytest.raises(ImageError, match=cause):
        await cloud.link.pull(reference)


async def test_no_payload_is_stored_past_max_used_percent(tmp_path):
    cloud = ImageCloud(tmp_path, percent=0)
    with pytest.raises(ImageError, match=r"needs 0\.4 MB more, .* within --max-used-percent 0"):
        await cloud.link.pull(cloud.push("app:1", OLD))
    assert cloud.store.usage() == (0, 0, 0)


async def test_a_disk_that_fills_up_fails_the_pull_and_gets_its_space_back(cloud, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(builder, "write_base", no_space)
    with pytest.raises(ImageError, match="is full"):
        await cloud.link.pull(cloud.push("app:1", OLD))
    assert cloud.sent_bytes > 200_000 and cloud.store.usage() == (0, 0, 0)


async def test_the_bases_are_within_their_limit_after_a_pull(tmp_path):
    cloud = ImageCloud(tmp_path, base_limit="250K")
    for number in range(3):
        reference = cloud.push(f"app:{number}", noise(200_000, number))
        await cloud.link.pull(reference)
        cloud.embedded.remove(str(reference))
    await cloud.link.pull(last := cloud.push("app:last", b"small"))
    assert cloud.store.bases().keys() == {*cloud.diff_ids(reference), *cloud.diff_ids(last)}


async def test_every_byte_waits_for_the_pull_rate(tmp_path, monkeypatch):
    cloud, waits = ImageCloud(tmp_path, rate="50K"), []

    async def consume(limiter, size_bytes):
        waits.append(size_bytes)

    monkeypatch.setattr("bus.registry.blobs.RateLimiter.consume", consume)
    await cloud.link.pull(cloud.push("app:1", OLD))
    assert sum(waits) == cloud.sent_bytes


async def test_cancelling_stops_a_rebuild_and_leaves_the_payload(cloud, monkeypatch):
    started = threading.Event()

    def long_layer(file):
        for _ in range(20_000):
            started.set()
            yield b""
            threading.Event().wait(0.001)
        pytest.fail("the rebuild was not stopped")

    reference = cloud.push("app:1", OLD)
    with monkeypatch.context() as patch:
        patch.setattr(builder, "tar_chunks", long_layer)
        pulling = asyncio.create_task(cloud.link.pull(reference))
        await eventually(started.is_set, "the rebuild to start")
        await cancel(pulling)
    assert not list(cloud.store.scratch.iterdir())
    await cloud.link.pull(reference)
    assert len(cloud.layer_requests) == 1


async def test_an_image_is_restored_and_pulled_by_digest_without_the_link(cloud):
    reference = cloud.push("app:1", OLD)
    await cloud.link.pull(reference)
    cloud.embedded.remove(str(reference))
    cloud.disconnect()

    assert await cloud.link.restore(reference) and cloud.embedded.has(str(reference))
    by_digest = reference._replace(tag="", digest=cloud.images[str(reference)].top.digest)
    assert await cloud.link.pull(by_digest) == (0, 0)
    assert await cloud.link.stored_documents(by_digest._replace(repository="another")) is None
    for name in await cloud.link.names():
        cloud.embedded.remove(name)
        await cloud.link.release(name)
    assert not await cloud.link.restore(reference) and not cloud.store.bases()


async def test_the_inventory_has_images_bases_and_partial_payloads(cloud):
    first = cloud.push("app:1", b"small")
    await cloud.link.pull(first)
    second = cloud.push("app:2", OLD)
    await cancel(await cut_midway(cloud, second))

    with cloud.cloud.streams.open(exchange.INVENTORY_SERVICE) as stream:
        data = b""
        while chunk := await stream.read():
            data += chunk
    told = exchange.unpack_inventory(data[exchange.LENGTH_BYTES :])
    digests = [cloud.images[str(reference)].top.digest for reference in (second, first)]
    assert [image.image for image in told.images] == [f"docker.io/library/app@{one}" for one in digests]
    assert told.bases == set(cloud.diff_ids(first))
    assert [(one.diff_id, one.received_bytes) for one in told.partial] == [
        (cloud.diff_ids(second)[0], 100_000)
    ]
    assert told.free_bytes > 0 and not told.has_runtime


async def test_without_hard_links_the_embedded_store_gets_a_copy(cloud, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr("os.link", refuse)
    reference = cloud.push("app:1", OLD)
    await cloud.link.pull(reference)
    (base,) = cloud.store.bases().values()
    assert cloud.embedded.blob_path(base.digest).read_bytes() == base.path.read_bytes()
    assert cloud.store.usage().size_bytes == base.size_bytes


@pytest.mark.parametrize("rate", [None, "1M"])
async def test_under_5_percent_is_ever_on_its_way_to_the_disk(tmp_path, monkeypatch, rate):
    """A kill loses that. This link is faster than the disk, and than the rate."""
    cloud, size_bytes = ImageCloud(tmp_path, rate=rate), 3_000_000
    arrived, stored, lost, append = [], [], [], PayloadFiles.append

    def receive(stream, data, original=Stream._receive_data):
        arrived.append(len(data))
        lost.append(sum(arrived) - sum(stored))
        original(stream, data)

    def store(payloads, diff_id, data):
        append(payloads, diff_id, data)
        stored.append(len(data))

    monkeypatch.setattr(Stream, "_receive_data", receive)
    monkeypatch.setattr(PayloadFiles, "append", store)
    monkeypatch.setattr("bus.registry.blobs.RateLimiter.consume", lambda *_: asyncio.sleep(0))
    await cloud.link.pull(cloud.push("app:1", noise(size_bytes)))
    assert 2 * SMALL_WINDOW_BYTES < max(lost) < 0.05 * size_bytes


async def test_an_image_that_did_not_fit_is_not_asked_for_again_until_it_does(cloud, monkeypatch):
    """The kubelet tries for ever, and cloudcore sends payloads right behind each plan."""
    reference = cloud.push("app:1", OLD)
    with monkeypatch.context() as patch:
        patch.setattr(inventory, "room_bytes", lambda *_: 300_000)
        for _ in range(3):
            with pytest.raises(ImageError, match="the disk is too full"):
                await cloud.link.pull(reference)
            cloud.restart()
    assert len(cloud.layer_requests) == 1
    await cloud.link.pull(reference)


async def test_the_hourly_check_frees_a_disk_that_takes_no_write(cloud, monkeypatch):
    first = cloud.push("app:1", b"small")
    await cloud.link.pull(first)
    cloud.embedded.remove(str(first))
    await cancel(await cut_midway(cloud, cloud.push("other:1", OLD)))

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(records, "write_private", no_space)
    monkeypatch.setattr(images, "room_bytes", lambda *_: -1_000_000)
    await cloud.link._tidy(an_hour_has_passed=True)
    assert cloud.store.usage() == (0, 0, 0)
