"""What cloudcore plans and sends for a node's request, from a real registry and with real workers."""

import asyncio
import gzip
import json
import os
import re
import shutil
import signal

import pytest
import zstandard
from aiohttp import web
from msgspec.structs import replace

from bus.registry.documents import digest_of
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.images import workers
from cloudcore.images.planner import ImageChanged
from lab.images import NATIVE_PLATFORM, Blob
from lab.servers.registry import Registry
from proto.images.exchange import BaseImage, PartialPayload
from proto.work.prepull import RegistryLogin
from support.planned_images import (
    NEW,
    OLD,
    OTHER,
    Replica,
    blob,
    image,
    read,
    rebuilt,
    recipes,
    tar,
    wanting_login,
)
from support.registry_front import answering, asked_for, fronts_of, redirect, serving_tls


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        for name, content in {"app:1": OLD, "app:2": NEW, "other:1": OTHER}.items():
            registry.push(name, [content])
        yield registry


@pytest.fixture
async def front(registry):
    async with fronts_of(registry) as front:
        yield front


@pytest.fixture
async def replica(registry, front, tmp_path):
    """`await replica(server)`. All of them have the same --cache-dir."""
    made = []

    async def replica(server=None, **options):
        made.append(Replica(registry, server or await front(), tmp_path / "cache", **options))
        return made[-1]

    yield replica
    for one in made:
        await one.planner.close()


def push_layer(registry, name, content, diff_id):
    """As `app:2`, with another blob and `diff_id`."""
    like = image(registry, "app:2")
    layer = Blob(like.layers[0].media_type, content)
    config = like.configs[NATIVE_PLATFORM]
    body = json.loads(config.content) | {"rootfs": {"type": "layers", "diff_ids": [diff_id]}}
    config = Blob(config.media_type, json.dumps(body).encode())
    body = json.loads(like.top.content) | {"config": config.descriptor, "layers": [layer.descriptor]}
    top = Blob(like.top.media_type, json.dumps(body).encode())
    registry.push_image(name, type(like)(top, {NATIVE_PLATFORM: top}, {NATIVE_PLATFORM: config}, [layer]))


async def test_an_image_is_described_byte_for_byte(registry, replica):
    registry.push("many:1", [b"a", b"b"], platforms=["linux/s390x", NATIVE_PLATFORM])
    pushed, described = image(registry, "many:1"), await (await replica()).describe("many:1")
    documents = pushed.top, pushed.manifests[NATIVE_PLATFORM], pushed.configs[NATIVE_PLATFORM]
    assert described.documents == tuple(document.content for document in documents)
    assert described.digest == pushed.top.digest
    assert described.diff_ids == tuple(digest_of(gzip.decompress(layer.content)) for layer in pushed.layers)


async def test_fifty_nodes_share_one_download_and_one_recipe_though_the_first_leaves(
    registry, front, replica, tmp_path
):
    async def cancel_the_first(request):
        if blob(registry, "app:2").digest in request.path:
            nodes[0].cancel()

    cloud, made_before = await replica(server := await front(cancel_the_first)), recipes()
    nodes = [asyncio.create_task(cloud.fetch("app:2", ["app:1", "other:1"][: 1 + n % 2])) for n in range(51)]
    ((planned, recipe),) = set(await asyncio.gather(*nodes[1:]))
    assert nodes[0].cancelled()
    assert rebuilt(planned, recipe, tar(registry, "app:1"), tmp_path) == tar(registry, "app:2")
    assert (planned.digest, planned.size_bytes) == (digest_of(recipe), len(recipe))
    assert len(recipe) < 6000
    assert recipes() == made_before + 1
    paths = [request.path for request in server.seen]
    assert len(paths) == len(set(paths)) == 9  # a manifest, a config and a layer for each image


async def test_zstd_and_plain_layers_go_whole_or_as_recipes(registry, replica, tmp_path):
    cloud, new = await replica(), tar(registry, "app:2")
    for name, content in {"app:zstd": zstandard.compress(new), "app:plain": new}.items():
        push_layer(registry, name, content, digest_of(new))
        planned, payload = await cloud.fetch(name)
        assert (payload, planned.digest, planned.tar_bytes) == (content, digest_of(content), len(new))
        assert rebuilt(*await cloud.fetch(name, ["app:1"]), tar(registry, "app:1"), tmp_path) == new


async def test_with_no_usable_base_the_payload_is_the_blob(registry, replica):
    cloud = await replica()
    registry.push("unrelated:1", [{"etc/motd": OTHER}])
    request = cloud.request("app:2", ["unrelated:1", "app:1"])
    unrelated, good = request.bases
    bases = (
        unrelated,
        BaseImage(f"{cloud.host}/app@sha256:{'0' * 64}", (0,)),
        BaseImage(f"{cloud.host}/app:1", (0,)),  # a base is named by its digest
        BaseImage("not a name", (0,)),
        replace(good, layers=(7,)),
    )
    planned, payload = await read(await cloud.planner.plan(replace(request, bases=bases), [None]))
    assert (planned.bases, payload) == ((), blob(registry, "app:2").content)


async def test_a_recipe_that_is_no_smaller_than_the_blob_is_not_sent(registry, replica):
    registry.push("app:rewritten", [OTHER * 30])  # zstd finds the repeats, and each segment of a recipe anew
    content = zstandard.compress(tar(registry, "app:rewritten"))
    push_layer(registry, "app:small", content, digest_of(tar(registry, "app:rewritten")))
    before = recipes("no_gain")
    assert (await (await replica()).fetch("app:small", ["app:1"]))[1] == content
    assert recipes("no_gain") == before + 1


async def test_a_request_downloads_a_bounded_amount_of_bases(registry, front, replica, monkeypatch):
    monkeypatch.setattr("cloudcore.images.planner.MAX_BASES", 1)
    cloud = await replica(server := await front())
    assert (await cloud.fetch("app:2", ["app:1", "other:1"]))[0].bases
    monkeypatch.setattr("cloudcore.images.planner.MAX_BASES", 64)
    monkeypatch.setattr("cloudcore.images.planner.BASE_BYTES", 0)
    registry.push("app:short", [OLD[:50_000]])
    await cloud.fetch("app:short", ["other:1"])
    assert not asked_for(server, blob(registry, "other:1"))


async def test_another_replica_continues_the_same_recipe_though_a_better_base_has_come(registry, replica):
    planned, recipe = await (await replica()).fetch("app:2", ["app:1"])
    partial = PartialPayload(digest_of(tar(registry, "app:2")), planned.digest, 1000, planned.bases)
    registry.push("app:closer", [NEW + b"more"])
    other = await replica()
    assert await other.fetch("app:2", ["app:closer", "app:1"], [partial]) == (
        replace(planned, offset=1000),
        recipe[1000:],
    )
    afresh, _ = await other.fetch("app:2", ["app:closer"], [partial])
    assert (afresh.offset, afresh.bases) == (0, (digest_of(tar(registry, "app:closer")),))


async def test_a_blob_that_was_begun_is_continued(registry, replica):
    cloud, whole = await replica(), blob(registry, "app:2")
    partial = PartialPayload(digest_of(tar(registry, "app:2")), whole.digest, 399_000)
    assert (await cloud.fetch("app:2", ["app:1"], [partial]))[1] == whole.content[399_000:]
    assert (await cloud.fetch("app:2", [], [replace(partial, received_bytes=10**7)]))[1] == whole.content


async def test_a_tag_that_has_moved_is_reported(registry, replica, monkeypatch):
    monkeypatch.setattr("cloudcore.images.descriptions.TAG_SECONDS", 0)
    registry.push("app:moving", [b"one"])
    cloud = await replica()
    request = cloud.request("app:moving")
    await cloud.describe("app:moving")
    registry.push("app:moving", [b"two"])
    with pytest.raises(ImageChanged):
        await cloud.planner.plan(request, [None])


async def test_a_transfer_outlasts_an_outage_but_not_a_refusal(front, replica, monkeypatch):
    monkeypatch.setattr("cloudcore.images.descriptions.TAG_SECONDS", 0)
    monkeypatch.setattr("cloudcore.images.descriptions.DIGEST_SECONDS", 0)
    statuses = []
    cloud = await replica(
        await front(answering("", lambda _: web.Response(status=statuses[-1]) if statuses else None))
    )
    sent = await cloud.fetch("app:2", ["app:1"])
    statuses.append(502)
    assert await cloud.fetch("app:2", ["app:1"]) == sent
    with pytest.raises(TransientImageError):
        await cloud.describe("app:2")
    for status in (403, 502):
        statuses.append(status)
        with pytest.raises(ImageError, match=f"HTTP {status}"):
            await cloud.fetch("app:2", ["app:1"])


async def test_an_unlisted_registry_is_never_contacted(front, replica):
    cloud, stranger = await replica(), await replica(unlisted := await front())
    with pytest.raises(ImageError, match=f"may not read the registry {stranger.host}; .* --image-registry"):
        await cloud.planner.plan(stranger.request("app:2"), [None])
    request = replace(cloud.request("app:2"), bases=stranger.request("app:2", ["app:1"]).bases)
    assert (await cloud.planner.plan(request, [None])).plan.layers[0].bases == ()
    assert unlisted.seen == []


async def test_a_cached_image_is_given_only_to_logins_that_can_read_it(registry, front, replica):
    cloud = await replica(await front(wanting_login()))
    right, wrong = RegistryLogin("user", "sesame"), RegistryLogin("user", "guess")
    assert (await cloud.fetch("app:2", ["app:1"], logins=[wrong, right]))[0].bases
    for login in (None, wrong):
        with pytest.raises(ImageError, match="unauthorized"):
            await cloud.fetch("app:2", logins=[login])


async def test_a_blob_host_is_followed_and_gets_no_login(registry, front, replica):
    host = await front()
    to_host = lambda request: redirect(f"http://127.0.0.1:{host.port}{request.path}")  # noqa: E731
    cloud = await replica(await front(wanting_login(lambda r: to_host(r) if "/blobs/" in r.path else None)))
    whole = blob(registry, "app:2")
    assert (await cloud.fetch("app:2", logins=[RegistryLogin("user", "sesame")]))[1] == whole.content
    assert len(asked_for(host, whole)) == 1
    assert not any("Authorization" in request.headers for request in host.seen)


async def test_a_cached_blob_is_given_only_through_a_repository_that_has_it(registry, front, replica):
    whole = blob(registry, "app:2")
    for name in ("copy:1", "lacking:1"):
        registry.push(name, [NEW])
    server = await front(answering(f"/lacking/blobs/{whole.digest}", lambda _: web.Response(status=404)))
    cloud = await replica(server)
    assert await cloud.fetch("app:2") == await cloud.fetch("copy:1")
    with pytest.raises(ImageError, match="not found"):
        await cloud.fetch("lacking:1")
    assert [seen.headers.get("Range") for seen in asked_for(server, whole)] == [None, *["bytes=0-0"] * 2]


async def test_a_layer_that_is_not_what_its_names_say_is_refused(registry, front, replica):
    other, statuses = blob(registry, "other:1"), [200]

    def corrupt_once(_):
        return web.Response(status=statuses.pop(), body=bytes(len(other.content))) if statuses else None

    cloud = await replica(await front(answering(other.digest, corrupt_once)))
    with pytest.raises(ImageError, match="does not match that digest"):
        await cloud.fetch("other:1")
    assert (await cloud.fetch("other:1"))[1] == other.content

    await cloud.fetch("app:2", ["app:1"])
    push_layer(registry, "app:claiming", other.content, digest_of(tar(registry, "app:2")))
    with pytest.raises(ImageError, match="does not match its diff_id"):
        await cloud.fetch("app:claiming", ["app:1"])
    push_layer(registry, "app:cut", other.content[:5000], digest_of(tar(registry, "other:1")))
    with pytest.raises(ImageError, match="cannot be decompressed"):
        await cloud.fetch("app:cut")


async def test_a_registry_is_spoken_to_as_listed_and_may_have_a_private_ca(front, replica, tmp_path):
    server = await front(tls=serving_tls(tmp_path))
    trusting = await replica(server, scheme="https", ca=(tmp_path / "ca.pem").read_bytes())
    assert (await trusting.describe("app:1")).diff_ids
    with pytest.raises(ImageError, match=r"certificate .* is refused"):
        await (await replica(server, scheme="https")).describe("app:1")
    with pytest.raises(ImageError, match=r"cannot speak TLS .* --image-registry http://127"):
        await (await replica(plain := await front(), scheme="https")).describe("app:1")
    assert plain.seen == []


async def test_a_cache_for_one_layer_sends_layers_whole_and_names_one_that_cannot_fit(
    registry, replica, tmp_path
):
    cloud = await replica(cache_bytes=500_000)
    waiting = await cloud.planner.plan(cloud.request("app:2", ["app:1"]), [None])
    await cloud.fetch("other:1")
    assert (await read(waiting))[1] == blob(registry, "app:2").content
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 500_000
    registry.push("app:large", [OLD + OTHER])
    with pytest.raises(ImageError, match=r"the layer sha256:.* which has 500,000; raise --cache-size"):
        await cloud.fetch("app:large")


@pytest.mark.parametrize(
    ("cache_bytes", "base", "cause"),
    [
        (600_000, "app:1", "raise --cache-size"),
        (1_000_000, "app:1", "raise --cache-size"),
        (2**30, "gone:1", "cannot read a base: .* not found"),
        (2**30, "unlike:1", "too little in common"),
    ],
)
async def test_why_a_layer_goes_whole_despite_bases_is_said_and_logged_once(
    registry, front, replica, caplog, cache_bytes, base, cause
):
    caplog.set_level("INFO", "cloudcore.images")
    for name in ("gone:1", "unlike:1"):
        registry.push(name, [{"etc/motd": OTHER}])
    cloud = await replica(
        await front(answering("/gone/", lambda _: web.Response(status=404))), cache_bytes=cache_bytes
    )
    assert not (await cloud.planner.plan(cloud.request("app:2"), [None])).why_whole
    for _ in range(2):
        transfer = await cloud.planner.plan(cloud.request("app:2", [base]), [None])
        assert re.match(rf"a layer of 40\d\.\d KiB goes whole: .*{cause}", transfer.why_whole)
    assert len(re.findall(f"goes whole: .*{cause}", caplog.text)) == 1


async def test_a_deleted_cache_costs_only_time(registry, front, replica, tmp_path):
    folders = [tmp_path / "cache"]

    def delete_during_the_download(_):
        if folders:
            shutil.rmtree(folders.pop())

    cloud = await replica(await front(answering(blob(registry, "app:1").digest, delete_during_the_download)))
    transfer = await cloud.planner.plan(cloud.request("app:2", ["app:1"]), [None])
    shutil.rmtree(tmp_path / "cache")
    assert rebuilt(*await read(transfer), tar(registry, "app:1"), tmp_path) == tar(registry, "app:2")
    assert not folders


async def test_a_base_that_was_evicted_and_is_gone_leaves_the_others(registry, front, replica):
    gone = []
    server = await front(answering("/blobs/", lambda r: web.Response(status=404) if r.path in gone else None))
    cloud = await replica(server, cache_bytes=2_200_000)
    await cloud.fetch("other:1")
    gone.append(f"/v2/other/blobs/{blob(registry, 'other:1').digest}")
    registry.push("app:filling", [OLD * 5])
    await cloud.fetch("app:filling")
    planned, _ = await cloud.fetch("app:2", ["other:1", "app:1"])
    assert planned.bases == (digest_of(tar(registry, "app:1")),)
    assert len(asked_for(server, blob(registry, "other:1"))) == 2


async def test_a_restart_finds_its_recipe(registry, front, replica):
    first = await replica(server := await front())
    sent, made = await first.fetch("app:2", ["app:1"]), recipes()
    await first.planner.close()
    assert await (await replica(server)).fetch("app:2", ["app:1"]) == sent
    assert (recipes(), len(asked_for(server, blob(registry, "app:2")))) == (made, 1)


async def test_a_layer_goes_whole_if_its_worker_dies(registry, replica, monkeypatch):
    exchange, killed = workers._exchange, []

    async def kill_for_a_recipe(worker, request):
        if "make_recipe" in request:
            assert os.getpriority(os.PRIO_PROCESS, worker.pid) == min(os.nice(0) + 10, 19)
            killed.append(worker.pid)
            os.kill(worker.pid, signal.SIGKILL)
        return await exchange(worker, request)

    monkeypatch.setattr(workers, "_exchange", kill_for_a_recipe)
    cloud = await replica()
    for _ in range(2):
        assert (await cloud.fetch("app:2", ["app:1"]))[1] == blob(registry, "app:2").content
    assert len(killed) == 1
    transfer = await cloud.planner.plan(cloud.request("app:2", ["app:1"]), [None])
    assert "goes whole: its recipe failed: the worker ended" in transfer.why_whole
    assert (await cloud.fetch("other:1"))[1] == blob(registry, "other:1").content


async def test_a_worker_ends_in_the_middle_of_a_step_when_cloudcore_is_gone(tmp_path):
    os.mkfifo(tmp_path / "blob")
    worker = await workers.WorkerPool()._take()
    worker.stdin.write(
        json.dumps(["check_blob", str(tmp_path / "blob"), "sha256:", "sha256"]).encode() + b"\n"
    )
    with await asyncio.to_thread((tmp_path / "blob").open, "wb"):  # the worker now waits to read it
        worker.stdin.close()
        assert await worker.wait() == 0


@pytest.mark.parametrize("name", ["payload", "tar"])
async def test_what_the_disk_has_damaged_is_made_again(registry, replica, tmp_path, monkeypatch, name):
    cloud, new = await replica(), tar(registry, "app:2")
    await cloud.fetch("app:2", ["app:1"])
    for number, path in enumerate((tmp_path / "cache").rglob(name)):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 3)
            file.write(b"damage %d" % number)
    monkeypatch.setattr("cloudcore.images.cache.CHECK_SECONDS", 0)
    assert rebuilt(*await cloud.fetch("app:2", ["app:1"]), tar(registry, "app:1"), tmp_path) == new
    assert rebuilt(*await cloud.fetch("app:1", ["app:2"]), new, tmp_path) == tar(registry, "app:1")
    assert (await cloud.fetch("app:2"))[1] == blob(registry, "app:2").content
