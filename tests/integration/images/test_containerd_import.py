"""The hand-over of a received image to a real containerd, with its native snapshotter and no registry.

tests/e2e/test_image_mirror.py runs pods from such images.
"""

import asyncio
import gzip
import io
import random
import tarfile
from contextlib import suppress

import pytest

from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from edgecore.images.containerd import import_image as importing
from edgecore.images.containerd import snapshots
from edgecore.images.containerd.content import write_blob
from edgecore.images.containerd.held_images import held_images
from edgecore.images.containerd.import_image import LayerMissing, import_image
from edgecore.images.containerd.leases import LEASE_PREFIX, leased
from edgecore.images.containerd.present_image import present_image
from edgecore.images.containerd.snapshots import unpacked_chain_ids
from edgecore.images.cri import CriBackend
from edgecore.images.cri_calls import RuntimeRefusal
from edgecore.images.cri_queries import image_status
from lab.images import NATIVE_PLATFORM, GzipLayer, build_image
from proto.images.exchange import SendLayers
from proto.images.layers import chain_ids
from support.image_cloud import ImageCloud
from support.received_images import received

REPOSITORY = "registry.invalid/shop/till"
NAME = f"{REPOSITORY}:1"
BASE = random.Random(1).randbytes(1_500_000)  # several messages to containerd


@pytest.fixture
def endpoint(containerd):
    return containerd.endpoint


def listed(containerd, kind):
    return set(containerd.ctr(kind, "ls", "--quiet").stdout.split())


def collect_garbage(containerd):
    containerd.ctr("leases", "create", "--id=collect")
    containerd.ctr("leases", "delete", "--sync", "collect")


def files_named(containerd, name):
    return {path.read_bytes() for path in containerd.root.rglob(name)}


def assert_empty(containerd):
    assert containerd.images() == [] and not listed(containerd, "content") | listed(containerd, "leases")
    assert len(containerd.ctr("snapshots", "--snapshotter=native", "ls").stdout.splitlines()) == 1


@pytest.mark.parametrize("form", [{}, {"oci": True, "platforms": ["linux/s390x", NATIVE_PLATFORM]}])
async def test_it_has_its_original_names_and_no_others_also_after_a_collection_and_a_restart(
    containerd, endpoint, tmp_path, form
):
    built = build_image([BASE, b"app"], **form)
    image, image_id = received(NAME, built, tmp_path), built.configs[NATIVE_PLATFORM].digest
    by_digest = f"{REPOSITORY}@{built.top.digest}"

    await import_image(endpoint, image)
    assert await image_status(endpoint, NAME) == (image_id, [NAME], [by_digest])
    documents = {built.top.digest, built.manifests[NATIVE_PLATFORM].digest, image_id}
    assert (listed(containerd, "content"), listed(containerd, "leases")) == (documents, set())

    collect_garbage(containerd)
    containerd.restart()
    assert await image_status(endpoint, by_digest) == (image_id, [NAME], [by_digest])
    assert set(containerd.images()) == {NAME, by_digest, image_id}
    assert await unpacked_chain_ids(endpoint) == set(chain_ids(image.diff_ids))
    assert files_named(containerd, "layer-0") == {BASE} and files_named(containerd, "layer-1") == {b"app"}
    assert await present_image(endpoint, image.reference) == (
        built.top.digest,
        built.top.media_type,
        built.top.content,
    )

    await CriBackend(endpoint).remove(image.reference)
    collect_garbage(containerd)
    assert_empty(containerd)
    assert await present_image(endpoint, image.reference) is None


async def test_a_tag_moves_and_keeps_its_labels_and_an_unpacked_layer_needs_no_file(
    containerd, endpoint, tmp_path
):
    old, new = (received(NAME, build_image([b"base", app]), tmp_path) for app in (b"old", b"new"))
    del new.files[new.diff_ids[0]]
    with pytest.raises(LayerMissing, match=new.diff_ids[0]):
        await import_image(endpoint, new)
    await import_image(endpoint, old)
    containerd.ctr("images", "label", NAME, "kept=yes")

    await import_image(endpoint, new)
    await import_image(endpoint, new._replace(files={}))

    assert (await image_status(endpoint, NAME)).digests == [f"{REPOSITORY}@{new.digest}"]
    assert (await image_status(endpoint, f"{REPOSITORY}@{old.digest}")).tags == []
    assert "kept=yes" in containerd.ctr("images", "list", f"name=={NAME}").stdout


async def test_images_that_share_or_repeat_layers_or_have_none_are_imported_at_once(endpoint, tmp_path):
    built = [build_image(layers) for layers in ([BASE, b"a"], [BASE, b"b"], [{"x": b"x"}, {"x": b"x"}], [])]
    images = [received(f"{REPOSITORY}@{one.top.digest}", one, tmp_path) for one in built]
    await asyncio.gather(*(import_image(endpoint, image) for image in images))
    for image in images:
        assert (await image_status(endpoint, str(image.reference)))[1:] == ([], [str(image.reference)])
    assert await unpacked_chain_ids(endpoint) == {
        one for image in images for one in chain_ids(image.diff_ids)
    }


async def test_an_image_that_cri_does_not_accept_is_removed_and_moves_no_tag(
    containerd, endpoint, tmp_path, monkeypatch
):
    await import_image(endpoint, received(NAME, build_image(), tmp_path))
    before = await image_status(endpoint, NAME), containerd.images(), listed(containerd, "content")
    monkeypatch.setattr(importing, "_LISTING_SECONDS", 0.2)

    foreign = build_image([b"other"], platforms=["linux/s390x"])
    with pytest.raises(ImageError, match="does not accept the image"):
        await import_image(endpoint, received(NAME, foreign, tmp_path, "linux/s390x"))

    assert (await image_status(endpoint, NAME), containerd.images(), listed(containerd, "content")) == before


async def test_a_wrong_damaged_or_lost_file_is_refused_and_leaves_nothing(containerd, endpoint, tmp_path):
    image = received(NAME, build_image([b"base", b"app"]), tmp_path)
    base, app = image.diff_ids

    with pytest.raises(ImageError, match=f"extracted {base} for the layer {app}"):
        await import_image(endpoint, image._replace(files=image.files | {app: image.files[base]}))
    image.files[app].path.write_bytes(bytes(image.files[app].size_bytes))
    with pytest.raises(ImageError, match="unexpected commit digest"):
        await import_image(endpoint, image)
    image.files[app].path.unlink()
    with pytest.raises(ImageError, match="No such file"):
        await import_image(endpoint, image)

    assert_empty(containerd)


async def test_a_collection_during_an_import_takes_nothing_and_a_cancel_leaves_nothing(
    containerd, endpoint, tmp_path, monkeypatch
):
    image, unpacked = received(NAME, build_image([b"base", b"app"]), tmp_path), asyncio.Event()

    async def stop_here(*_):
        unpacked.set()
        await asyncio.Future()

    monkeypatch.setattr(importing, "_write_documents", stop_here)
    running = asyncio.create_task(import_image(endpoint, image))
    await unpacked.wait()
    collect_garbage(containerd)
    assert await unpacked_chain_ids(endpoint) == set(chain_ids(image.diff_ids))

    running.cancel()
    await asyncio.wait([running])
    assert_empty(containerd)


def entry(name, kind=tarfile.REGTYPE, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    info.size = len(b"inside") if kind == tarfile.REGTYPE else 0
    return info


async def test_no_path_or_link_in_a_layer_reaches_outside_its_snapshot(containerd, endpoint, tmp_path):
    """containerd shares this test's folder, so an escape would show there. It may refuse such a layer."""
    (outside := tmp_path / "outside").mkdir()
    (kept := outside / "kept").write_bytes(b"outside")
    climbing = "../" * 30 + str(outside).lstrip("/")
    link = entry("link", tarfile.SYMTYPE, str(outside))
    folders = [entry(str(path), tarfile.DIRTYPE) for path in (*reversed(outside.parents[:-1]), outside)]
    images = [
        [[entry(f"{climbing}/new")]],
        [[entry(f"{outside}/new")]],
        [[entry(f"{climbing}/.wh.kept")]],
        [[entry("hard", tarfile.LNKTYPE, f"{climbing}/kept")]],
        [[*folders, link, entry("link/kept")]],
        [[*folders, entry("link", tarfile.SYMTYPE, climbing), entry("link/new")]],
        [[*folders, link], [entry("link/new"), entry("link/.wh.kept")]],
        [[link, entry("hard", tarfile.LNKTYPE, "link/kept")]],
    ]
    for number, layers in enumerate(images):
        paths = [tmp_path / f"{number}-{position}.tar.gz" for position in range(len(layers))]
        for path, entries in zip(paths, layers, strict=True):
            with gzip.open(path, "wb") as file, tarfile.open(fileobj=file, mode="w") as tar:
                for one in entries:
                    tar.addfile(one, io.BytesIO(b"inside"))
        built = build_image([GzipLayer(path) for path in paths])
        with suppress(RuntimeRefusal):
            await import_image(endpoint, received(f"{REPOSITORY}:{number}", built, tmp_path))
        assert list(outside.iterdir()) == [kept], number
        assert (kept.read_bytes(), kept.stat().st_nlink) == (b"outside", 1), number
    assert files_named(containerd, "new") == {b"inside"}


async def test_a_blob_that_containerd_holds_is_a_base_unless_it_is_damaged_or_gone(
    containerd, endpoint, tmp_path
):
    cloud = ImageCloud(tmp_path, endpoint=endpoint)

    async def versions(repository):
        """Leaves the first as a pull by containerd would. Returns its blob's file, and the second."""
        content = random.Random(repository).randbytes(len(BASE))
        old, new = (cloud.push(f"{repository}:{tag}", {repository: content + tag.encode()}) for tag in "12")
        (blob,) = (built := cloud.images[str(old)]).layers
        await import_image(endpoint, received(str(old), built, tmp_path))
        async with leased(endpoint) as api:
            await write_blob(api, Descriptor(blob.digest, len(blob.content)), io.BytesIO(blob.content))
        return next(containerd.root.rglob(blob.digest.partition(":")[2])), new

    _, new = await versions("sound")
    assert (await cloud.link.pull(new)).moved_bytes < 5000
    assert cloud.store.bases().keys() == set(cloud.diff_ids(new)), "the adopted base has gone again"

    blob, new = await versions("damaged")
    blob.write_bytes(bytes(blob.stat().st_size))
    assert len(BASE) < (await cloud.link.pull(new)).moved_bytes < 1.01 * len(BASE)
    assert blob.exists() and [image.manifest.partition("@")[0] for image in await held_images(endpoint)] == [
        "docker.io/library/sound"
    ]

    async def remove(request, _):
        if isinstance(request, SendLayers) and request.bases:
            containerd.ctr("content", "rm", f"sha256:{blob.name}")

    blob, new = await versions("gone")
    cloud.before = remove
    assert len(BASE) < (await cloud.link.pull(new)).moved_bytes < 1.01 * len(BASE)


async def test_the_next_import_removes_the_lease_of_a_killed_one_and_no_other(containerd, endpoint, tmp_path):
    for lease in (f"{LEASE_PREFIX}killed", "anothers"):
        containerd.ctr("leases", "create", f"--id={lease}")
    await import_image(endpoint, received(NAME, build_image(), tmp_path))
    assert listed(containerd, "leases") == {"anothers"}


async def test_a_snapshotter_with_a_folder_of_its_own_is_found(containerd, endpoint, monkeypatch):
    """containerd 1.6 does not report such a folder through CRI, as later versions do."""
    folder = containerd.folder / "elsewhere"

    async def reported(_):
        return str(folder)

    monkeypatch.setattr(snapshots, "image_folder", reported)
    with pytest.raises(ImageError, match="does not tell which snapshotter uses"):
        await snapshots.cri_snapshotter(endpoint)
    with (containerd.folder / "containerd.toml").open("a") as config:
        config.write(f'[plugins."io.containerd.snapshotter.v1.overlayfs"]\nroot_path = "{folder}"\n')
    containerd.restart()
    assert await snapshots.cri_snapshotter(endpoint) == "overlayfs"


async def test_another_runtime_is_named_in_the_error(monkeypatch):
    async def cri_o(_):
        return "cri-o", "1.30.0"

    monkeypatch.setattr(snapshots, "runtime_version", cri_o)
    with pytest.raises(ImageError, match="needs containerd, and the runtime at unix:///x is cri-o"):
        await unpacked_chain_ids("unix:///x")
