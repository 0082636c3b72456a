"""The embedded back end on real registries: what it stores, who can read that, and what it frees."""

import asyncio
import errno
import hashlib
import json
import os
import shutil
import sys
import tarfile
import time
import tracemalloc

import pytest

from bus.registry.documents import runnable_platforms
from bus.registry.errors import ImageError
from edgecore.images.embedded import EmbeddedBackend
from edgecore.images.embedded.layout import LEASE_SECONDS, OciLayout
from lab.images import NATIVE_PLATFORM, build_image
from lab.ports import reserved_port
from lab.process import run
from lab.programs import program
from lab.servers.registry import Registry
from lab.waiting import until
from proto.work.image_names import parse_reference
from proto.work.prepull import RegistryLogin
from support.received_images import received

PLATFORMS = ["windows/amd64", "linux/s390x", NATIVE_PLATFORM, "unknown/unknown"]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "images"


@pytest.fixture
def store(folder):
    return EmbeddedBackend(folder)


async def pull(store, name, login=None):
    await store.pull(parse_reference(name), login)


async def pull_every_form(registry, store):
    names = [
        registry.push(f"forms/app:{oci}-{len(platforms)}", [b"a", b"b", b"a"], oci=oci, platforms=platforms)
        for oci in (False, True)
        for platforms in ((), PLATFORMS)
    ]
    for name in names:
        await pull(store, name)
    return names


async def start_slow_pull(folder, name):
    task = asyncio.create_task(pull(EmbeddedBackend(folder, bytes_per_second=200_000), name))
    await asyncio.to_thread(
        until, lambda: any(path.stat().st_size > 20_000 for path in folder.glob("incoming/*")), "a start"
    )
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def files(folder, pattern="blobs/*/*"):
    return {path.name for path in folder.glob(pattern)}


async def test_skopeo_copies_every_form_of_image(registry, store, folder, tmp_path):
    names = await pull_every_form(registry, store)
    assert {stored.name: stored.digest for stored in await store.images()} == {
        name: registry.images[name].top.digest for name in names
    }
    for name in names:
        run([program("skopeo"), "--insecure-policy", "copy", f"oci:{folder}:{name}", f"dir:{tmp_path}/copy"])
        expected = registry.images[name].manifests[NATIVE_PLATFORM].content
        assert (tmp_path / "copy/manifest.json").read_bytes() == expected


async def test_containerd_imports_every_form_of_image(containerd, registry, store, folder, tmp_path):
    names = await pull_every_form(registry, store)
    names.append(f"{registry.address}/forms/app@{registry.images[names[-1]].top.digest}")
    await pull(store, names[-1])
    names.append("shop.example/over-link:1")
    OciLayout(folder).add_received(received(names[-1], build_image([b"a", b"b"]), tmp_path))
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        archive.add(folder, ".")
    containerd.ctr("images", "import", "--snapshotter", "native", tmp_path / "images.tar")
    assert set(names) <= set(containerd.images())


async def test_a_password_is_needed_and_must_be_right(store, tmp_path):
    if not shutil.which("docker-registry"):
        pytest.skip("not installed: docker-registry")
    with Registry(tmp_path / "registry", login=("user", "sesame")) as registry:
        name = registry.push("shop/app:1", platforms=PLATFORMS)
        with pytest.raises(ImageError, match="wants a login"):
            await pull(store, name)
        with pytest.raises(ImageError, match="refused the login"):
            await pull(store, name, RegistryLogin("user", "wrong"))
        assert not await store.has(parse_reference(name))
        await pull(store, name, RegistryLogin("user", "sesame"))
        assert await store.has(parse_reference(name))


async def test_a_failure_names_its_cause(registry, store):
    with pytest.raises(ImageError, match="not found"):
        await pull(store, f"{registry.address}/shop/missing:1")
    with pytest.raises(ImageError, match=r"not built for linux/.*platforms are windows/amd64"):
        await pull(store, registry.push("shop/foreign:1", platforms=["windows/amd64"]))
    with (
        reserved_port() as port,
        pytest.raises(ImageError, match=f"reach 127.0.0.1:{port}: connection refused"),
    ):
        await pull(store, f"127.0.0.1:{port}/app:1")
    with pytest.raises(ImageError, match="not in the embedded store"):
        await store.remove(parse_reference("app:1"))
    assert await store.images() == []


@pytest.mark.parametrize(
    ("machine", "bits", "expected"),
    [
        ("x86_64", 64, "amd64/v1"),
        ("aarch64", 64, "arm64/v8"),
        ("aarch64", 32, "arm/v7"),
        ("armv7l", 32, "arm/v7"),
        ("armv6l", 32, "arm/v5"),
    ],
)
async def test_a_device_gets_the_best_platform_it_can_run(
    registry, store, folder, monkeypatch, machine, bits, expected
):
    offered = {
        "amd64/v3": "amd64/v3",
        "amd64/v1": "amd64",
        "arm/v5": "arm/v5",
        "arm/v7": "arm",
        "arm64/v8": "arm64",
    }
    name = registry.push("shop/many:1", platforms=[f"linux/{spelling}" for spelling in offered.values()])
    monkeypatch.setattr(
        "edgecore.images.embedded.pulling.native_platforms", lambda: runnable_platforms(machine, bits)
    )
    await pull(store, name)
    [entry] = json.loads((folder / "index.json").read_text())["manifests"]
    assert entry["digest"] == registry.images[name].manifests[f"linux/{offered[expected]}"].digest


@pytest.mark.parametrize(
    ("machine", "offered", "expected"),
    [
        ("aarch64", ["arm/v6", "arm/v7", "amd64"], "arm/v7"),
        ("aarch64", ["arm/v7", "arm64/v8.2", "arm64/v8.0"], "arm64/v8.0"),
        ("aarch64", ["arm/v8", "aarch64/8"], "aarch64/8"),
        ("x86_64", ["arm64", "386"], "386"),
        ("x86_64", ["386", "x86_64"], "x86_64"),
    ],
)
async def test_platforms_are_spelled_and_ranked_as_by_containerd(
    registry, store, folder, monkeypatch, machine, offered, expected
):
    name = registry.push("shop/few:1", platforms=[f"linux/{spelling}" for spelling in offered])
    monkeypatch.setattr(
        "edgecore.images.embedded.pulling.native_platforms", lambda: runnable_platforms(machine, 64)
    )
    await pull(store, name)
    [entry] = json.loads((folder / "index.json").read_text())["manifests"]
    assert entry["digest"] == registry.images[name].manifests[f"linux/{expected}"].digest


async def test_a_blob_goes_with_the_last_image_that_uses_it(registry, store, folder):
    kept = registry.push("shop/kept:1", [b"base", b"kept"])
    await pull(store, kept)
    for version in (b"old", b"new"):
        await pull(store, moving := registry.push("shop/moving", [b"base", version]))
        assert len(files(folder)) == 7
    await store.remove(parse_reference(moving))
    assert len(files(folder)) == 4
    assert await store.has(parse_reference(kept))
    await store.remove(parse_reference(kept))
    assert files(folder) == files(folder, "claims/*") == set()


async def test_removing_an_image_spares_what_a_running_pull_shares_with_it(registry, store, folder):
    await pull(store, old := registry.push("shop/app:old", [b"base"]))
    new = registry.push("shop/app:new", [b"base", bytes(2_000_000)])
    pulling = await start_slow_pull(folder, new)
    for lease in folder.glob("claims/*"):
        os.utime(lease, (0, 0))
    await store.remove(parse_reference(old))
    assert registry.images[new].layers[0].digest.removeprefix("sha256:") in files(folder)
    assert files(folder, "incoming/*")
    await cancel(pulling)


async def test_an_abandoned_pull_is_kept_for_a_while(registry, store, folder):
    await cancel(await start_slow_pull(folder, registry.push("shop/large:1", [bytes(2_000_000)])))
    await pull(store, other := registry.push("shop/other:1"))
    assert files(folder, "incoming/*")
    for lease in folder.glob("claims/*"):
        os.utime(lease, (0, time.time() - LEASE_SECONDS - 1))
    await store.remove(parse_reference(other))
    assert files(folder) == files(folder, "incoming/*") == files(folder, "claims/*") == set()


@pytest.mark.parametrize(
    "damage", [b"", b"not what was sent", bytes(3_000_000)], ids=["none", "some", "long"]
)
async def test_a_cancelled_pull_is_finished_whatever_became_of_its_file(registry, store, folder, damage):
    name = registry.push("shop/large:2", [bytes(2_000_000)])
    await cancel(await start_slow_pull(folder, name))
    assert not await store.has(parse_reference(name))
    with next(folder.glob("incoming/*")).open("ab") as file:
        file.write(damage)
    await pull(store, name)
    assert await store.has(parse_reference(name))
    assert all(
        hashlib.sha256(path.read_bytes()).hexdigest() == path.name for path in folder.glob("blobs/*/*")
    )


async def test_an_image_that_lost_a_blob_is_absent_until_pulled_again(registry, store, folder):
    await pull(store, name := registry.push("shop/app:1"))
    for blob in files(folder):
        (folder / "blobs/sha256" / blob).write_bytes(b"x")
        assert not await store.has(parse_reference(name))
        await pull(store, name)
        assert await store.has(parse_reference(name))


async def test_a_damaged_index_is_reported_and_costs_no_blob(registry, store, folder):
    await pull(store, name := registry.push("shop/app:1"))
    (folder / "index.json").write_text("{")
    with pytest.raises(ImageError, match=r"index\.json is damaged"):
        await pull(store, name)
    assert len(files(folder)) == 3


async def test_pulls_share_one_rate(registry, folder):
    names = [registry.push(f"shop/rate:{byte}", [bytes([byte]) * 300_000]) for byte in (1, 2)]
    store = EmbeddedBackend(folder, bytes_per_second=1_000_000)
    started = time.monotonic()
    await asyncio.gather(*(pull(store, name) for name in names))
    # Only a floor, which a slow machine cannot break.
    assert time.monotonic() - started >= 0.5


async def test_a_layer_is_never_held_in_memory(registry, store):
    name = registry.push("shop/large:3", [bytes(30_000_000)])
    tracemalloc.start()
    try:
        await pull(store, name)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


async def test_a_disk_that_fills_during_a_pull_gets_its_room_back(registry, store, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("edgecore.images.embedded.download._publish", refuse)
    with pytest.raises(ImageError, match=r"disk that holds .* is full"):
        await pull(store, registry.push("shop/app:1"))
    assert not files(folder, "incoming/*")


ON_A_SMALL_DISK = """
import asyncio, contextlib, pathlib, sys
from bus.registry.errors import ImageError
from edgecore.images.embedded import EmbeddedBackend
from proto.work.image_names import parse_reference

disk, small, large = pathlib.Path(sys.argv[1]), *map(parse_reference, sys.argv[2:])
store = EmbeddedBackend(disk / "images")
asyncio.run(store.pull(small, None))
try:
    asyncio.run(store.pull(large, None))
except ImageError as error:
    print(error)
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(2_000_000))
asyncio.run(store.remove(small))
print(asyncio.run(store.images()))
"""


def test_a_small_disk_refuses_a_large_image_and_a_full_one_still_removes(registry, tmp_path):
    if run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("a private mount needs root")
    names = registry.push("shop/app:1"), registry.push("shop/large:1", [bytes(2_000_000)])
    mounted = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"',
        tmp_path,
    ]
    refusal, stored = run(
        [*mounted, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path, *names]
    ).stdout.splitlines()
    assert "needs 2.0 MB more" in refusal
    assert stored == "[]"
