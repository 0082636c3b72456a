"""Images over the link into the embedded store, from a real registry through a real cloudcore."""

import hashlib
import itertools
import json
import math
import shutil

import pytest

from edgecore.images.link.store import BaseStore
from lab.images import NATIVE_PLATFORM
from lab.process import run
from lab.programs import program
from lab.servers.registry import Registry
from lab.waiting import until
from proto.images.layers import tar_chunks
from support.ha_checks import kill_leader
from support.job_checks import create_pull_secret, nodes_of, run_job, start_job, wait_ended, work_on
from support.recipes import noise

FLAGS = ["--max-used-percent=100"]
OVER_LINK = "--images-over-link"
LOGIN = ("fleet", "open-sesame-7f3a")
SIZE_BYTES = 300_000
DELTA_BYTES = 5000

numbers = itertools.count(1)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def private_registry(tmp_path_factory):
    if not shutil.which("docker-registry"):
        yield None
        return
    with Registry(tmp_path_factory.mktemp("registry"), LOGIN) as registry:
        yield registry


@pytest.fixture(scope="module")
def site(module_site, registry, private_registry):
    cloud = module_site.cloud
    assert cloud.stop() == 0
    cloud.command += [f"--image-registry=http://{one.address}" for one in (registry, private_registry) if one]
    cloud.start()
    return module_site


@pytest.fixture(scope="module")
def till(site):
    return site.add_edge("till", relay=site.add_rate_limited_relay(), flags=[*FLAGS, OVER_LINK])


def versions(size_bytes=SIZE_BYTES):
    """Two layers that no other test has, which differ in 1,000 bytes."""
    content = noise(size_bytes, next(numbers))
    return {"app": content}, {"app": content[:100_000] + noise(1000) + content[101_000:]}


def pull(site, edge, *images, **fields):
    """The node's status."""
    status = run_job(site, f"job-{next(numbers)}", list(images), edge.name, **fields)
    assert status["phase"] == "Completed", status
    return nodes_of(status)[edge.name]


def diff_ids(registry, name):
    return json.loads(registry.images[name].configs[NATIVE_PLATFORM].content)["rootfs"]["diff_ids"]


def assert_stored(edge, registry, name, folder, stored_name=None):
    """skopeo checks each blob against the manifest. The config and each tar must be the registry's."""
    source = f"oci:{edge.data_dir / 'images'}:{stored_name or name}"
    run([program("skopeo"), "--insecure-policy", "copy", source, f"dir:{folder}/copy"])
    manifest = json.loads((folder / "copy/manifest.json").read_bytes())
    assert manifest["config"]["digest"] == registry.images[name].configs[NATIVE_PLATFORM].digest
    tars = []
    for layer in manifest["layers"]:
        with (folder / "copy" / layer["digest"].removeprefix("sha256:")).open("rb") as blob:
            tars.append("sha256:" + hashlib.sha256(b"".join(tar_chunks(blob))).hexdigest())
    assert tars == diff_ids(registry, name)


def base_of(edge, registry, name):
    return BaseStore(edge.data_dir).bases()[diff_ids(registry, name)[-1]].path


def test_a_first_image_comes_whole_and_the_next_as_a_delta(site, till, registry, tmp_path):
    shared = noise(SIZE_BYTES, next(numbers))
    first, second = (registry.push(f"app:{at}", [shared, layer]) for at, layer in enumerate(versions()))
    blob_bytes = [len(layer.content) for layer in registry.images[first].layers]

    status = pull(site, till, first)
    assert sum(blob_bytes) < status["bytesMoved"] < sum(blob_bytes) + 2000 and not status["bytesSaved"]

    before_bytes = till.link.bytes_down
    status = pull(site, till, second)
    assert 1000 < status["bytesMoved"] < DELTA_BYTES
    assert status["bytesMoved"] < till.link.bytes_down - before_bytes < 3 * DELTA_BYTES
    assert blob_bytes[1] - DELTA_BYTES < status["bytesSaved"] < blob_bytes[1]
    for name in (first, second):
        assert_stored(till, registry, name, tmp_path)
    assert base_of(till, registry, second).stat().st_nlink == 2, "the embedded store has no second copy"

    again = pull(site, till, second)
    assert "bytesMoved" not in again and "already in" in again["imageStatus"][0]["reason"]


def test_an_index_keeps_its_digest_by_tag_and_by_digest(site, till, registry, tmp_path):
    tagged = registry.push("index:1", versions()[:1], platforms=["linux/s390x", NATIVE_PLATFORM])
    image = registry.images[tagged]
    by_digest = f"{registry.address}/index@{image.top.digest}"
    pull(site, till, by_digest, tagged)

    listed = {
        one["name"]: one["digest"] for one in json.loads(till.edgecore("images", "-ojson").stdout)["images"]
    }
    assert listed[tagged] == listed[by_digest] == image.top.digest
    assert_stored(till, registry, tagged, tmp_path, by_digest)
    for document in (image.top, image.manifests[NATIVE_PLATFORM]):
        assert (
            till.data_dir / "images/blobs" / document.digest.replace(":", "/")
        ).read_bytes() == document.content


@pytest.mark.parametrize("compression", ["zstd", "plain"])
def test_every_compression_comes_whole_and_as_a_delta(site, till, registry, tmp_path, compression):
    names = [
        registry.push(f"{compression}:{at}", [layer], oci=True, compression=compression)
        for at, layer in enumerate(versions())
    ]
    whole, delta = pull(site, till, *names)["imageStatus"]
    assert whole["bytesMoved"] > SIZE_BYTES and delta["bytesMoved"] < DELTA_BYTES
    for name in names:
        assert_stored(till, registry, name, tmp_path)


def test_a_tag_that_moves_comes_as_a_delta_and_its_old_base_is_dropped(site, till, registry, tmp_path):
    old, new = versions()
    name = registry.push("moving:latest", [old])
    pull(site, till, name)
    old_base = base_of(till, registry, name)
    registry.push("moving:latest", [new])

    # cloudcore remembers what a tag points to for a few seconds.
    until(lambda: 1000 < pull(site, till, name)["bytesMoved"] < DELTA_BYTES, "the new version")
    assert_stored(till, registry, name, tmp_path)
    assert not old_base.exists()


def test_without_its_base_a_layer_comes_whole(site, till, registry, tmp_path):
    # The lab's gzip does not compress, so its blob would have 7 KB of the tar's padding.
    first, second = (
        registry.push(f"lost:{at}", [layer], oci=True, compression="zstd")
        for at, layer in enumerate(versions())
    )
    pull(site, till, first)
    base = base_of(till, registry, first)
    listed = json.loads(till.edgecore("images", "-ojson").stdout)
    assert listed["bases"]["count"] == len(list(base.parent.iterdir()))
    till.edgecore("images", "rm", first)
    assert not base.exists() and first not in BaseStore(till.data_dir).names()

    assert SIZE_BYTES < pull(site, till, second)["bytesMoved"] < SIZE_BYTES + DELTA_BYTES
    assert_stored(till, registry, second, tmp_path)


def test_a_damaged_base_is_dropped_and_the_layer_comes_whole(site, till, registry, tmp_path):
    first, second = (registry.push(f"damaged:{at}", [layer]) for at, layer in enumerate(versions()))
    pull(site, till, first)
    base = base_of(till, registry, first)
    with base.open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(100))

    assert SIZE_BYTES < pull(site, till, second)["bytesMoved"] < SIZE_BYTES + 2 * DELTA_BYTES
    assert_stored(till, registry, second, tmp_path)
    assert not base.exists()
    # The same file was the first image's layer, so that image is repaired by its next job.
    assert 1000 < pull(site, till, first)["bytesMoved"] < DELTA_BYTES
    assert_stored(till, registry, first, tmp_path)


def cut_the_link(site, till):
    till.link.cut()


def kill_edgecore(site, till):
    till.restart()


def kill_cloudcore(site, till):
    kill_leader(site, site.cloud)
    shutil.rmtree(site.cloud.log_path.parent / "cache")
    site.cloud.start()


def hand_over(site, till):
    """The new replica has an empty cache, and takes the place of the old one for the other tests."""
    replica = site.add_replica(start=False)
    replica.command += [flag for flag in site.cloud.command if flag.startswith("--image-registry")]
    replica.start()
    assert site.cloud.stop() == 0
    site.cloud, site.replicas = replica, [site.cloud]


@pytest.mark.parametrize("interrupt", [cut_the_link, kill_edgecore, kill_cloudcore, hand_over])
def test_a_recipe_resumes_with_under_5_percent_sent_twice(site, till, registry, tmp_path, interrupt):
    job, new_bytes = interrupt.__name__.replace("_", "-"), 3_000_000
    old, _ = versions()
    first = registry.push(f"{job}:1", [old])
    second = registry.push(f"{job}:2", [old | {"new": noise(new_bytes, next(numbers))}])
    pull(site, till, first)
    payloads, before_bytes = BaseStore(till.data_dir).payloads, till.link.bytes_down

    till.link.bits_per_second = 4e6
    try:
        start_job(site, job, [second], "till")
        until(lambda: any(one.received_bytes > 500_000 for one in payloads.all()), "a part of the recipe")
        till.link.bits_per_second = 3e5
        (payload,) = payloads.all()
        assert payload.plan.bases and not payload.is_complete
        interrupt(site, till)
    finally:
        till.link.bits_per_second = math.inf
    status = wait_ended(site, job)

    assert status["phase"] == "Completed", status
    assert till.link.bytes_down - before_bytes < 1.05 * new_bytes
    assert payload.plan.size_bytes < status["bytesMoved"] < payload.plan.size_bytes + 2000
    assert SIZE_BYTES - DELTA_BYTES < status["bytesSaved"] < SIZE_BYTES + 20_000
    assert_stored(till, registry, second, tmp_path)
    assert not payloads.all()


def test_a_private_registry_needs_the_jobs_secret(site, till, private_registry, tmp_path):
    if private_registry is None:
        pytest.skip("not installed: docker-registry")
    first, second = (private_registry.push(f"own:{at}", [layer]) for at, layer in enumerate(versions()))
    status = run_job(site, "anonymous", [first], "till")
    assert status["phase"] == "Failure" and "wants a login" in nodes_of(status)["till"]["reason"]

    login = dict(zip(("username", "password"), LOGIN, strict=True))
    secret = create_pull_secret(site, "login", {"auths": {private_registry.address: login}})
    assert pull(site, till, first, second, imageSecrets=secret)["imageStatus"][1]["bytesMoved"] < DELTA_BYTES
    assert_stored(till, private_registry, second, tmp_path)


def test_a_running_job_goes_on_over_the_link_once_the_flag_is_on(site, private_registry, tmp_path):
    if private_registry is None:
        pytest.skip("not installed: docker-registry")
    edge, name = site.add_edge("scale", flags=FLAGS), private_registry.push("switch:1", versions()[:1])
    login = dict(zip(("username", "password"), LOGIN, strict=True))
    secret = create_pull_secret(site, "switch", {"auths": {private_registry.address: login}})
    private_registry.pause()
    try:
        start_job(site, "switch", [name], "scale", imageSecrets=secret)
        until(lambda: work_on(edge), "the direct pull")
        edge.command.append(OVER_LINK)
        edge.restart()
    finally:
        private_registry.resume()
    status = wait_ended(site, "switch")
    assert status["phase"] == "Completed" and status["bytesMoved"] > SIZE_BYTES, status
    assert_stored(edge, private_registry, name, tmp_path)


def test_the_device_does_not_fall_back_to_a_registry_that_it_can_reach(site, till, tmp_path):
    with Registry(tmp_path / "registry") as unlisted:
        name = unlisted.push("app:1")
        status = run_job(site, "unlisted", [name], "till")
    assert status["phase"] == "Failure" and "--image-registry" in nodes_of(status)["till"]["reason"]


def test_what_a_device_pulled_directly_is_a_base(site, registry, tmp_path):
    kiosk = site.add_edge("kiosk", flags=FLAGS)
    first, second = (registry.push(f"direct:{at}", [layer]) for at, layer in enumerate(versions()))
    assert "bytesMoved" not in pull(site, kiosk, first)
    assert not BaseStore(kiosk.data_dir).folder.exists()
    kiosk.command.append(OVER_LINK)
    kiosk.restart()

    assert 1000 < pull(site, kiosk, second)["bytesMoved"] < DELTA_BYTES
    assert_stored(kiosk, registry, second, tmp_path)
    assert BaseStore(kiosk.data_dir).usage() == (1, 0, 0)
