"""The CRI back end against a real containerd and real registries."""

import asyncio
import socket

import pytest

from bus.registry.errors import ImageError
from edgecore.images.cri import CriBackend
from edgecore.images.pins.labels import add_pin
from lab.ports import LOOPBACK, reserved_port
from lab.process import run
from lab.servers.registry import Registry
from lab.waiting import until
from proto.work.image_names import parse_reference
from proto.work.prepull import RegistryLogin


@pytest.fixture
def backend(containerd):
    return CriBackend(containerd.endpoint)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


async def failure(call):
    with pytest.raises(ImageError) as caught:
        await call
    return str(caught.value)


async def test_an_image_is_pulled_listed_pinned_and_removed(backend, containerd, registry):
    name = registry.push("shop/till:1")
    reference = parse_reference(name)
    assert not await backend.has(reference)

    await backend.pull(reference, None)
    assert await backend.has(reference) and name in containerd.images()
    (stored,) = await backend.images()
    assert (stored.name, stored.digest) == (name, registry.images[name].top.digest) and stored.size_bytes > 0

    await add_pin(containerd.endpoint, name)
    row = containerd.ctr("images", "list", f"name=={name}").stdout
    assert "io.cri-containerd.pinned=pinned" in row and "io.cri-containerd.image=managed" in row

    await backend.remove(reference)
    assert not await backend.has(reference) and containerd.images() == []


async def test_an_image_pulled_by_digest_is_listed_by_it(backend, registry):
    digest = registry.images[registry.push("exact:1")].top.digest
    reference = parse_reference(f"{registry.address}/exact@{digest}")
    await backend.pull(reference, None)
    assert await backend.has(reference)
    assert [stored[:2] for stored in await backend.images()] == [(str(reference), digest)]


async def test_removing_a_tag_leaves_the_same_image_under_another(backend, containerd, registry):
    one, two = (parse_reference(registry.push(f"tagged:{tag}", [b"same"])) for tag in "12")
    await backend.pull(one, None)
    await backend.pull(two, None)
    assert len({stored.digest for stored in await backend.images()}) == 1
    await backend.remove(one)
    assert str(one) not in containerd.images() and str(two) in containerd.images()


async def test_the_runtime_gives_its_name_and_a_folder_that_exists(backend, containerd):
    runtime, version = (await backend.name()).split()
    assert runtime == "containerd" and version in run(["containerd", "--version"]).stdout
    folder = await backend.folder()
    assert folder.parent == containerd.root
    folder.rename(containerd.root / "out-of-sight")
    assert await backend.folder() == containerd.root


async def test_only_the_right_password_pulls(backend, containerd, tmp_path):
    with Registry(tmp_path / "guarded", login=("ann", "right-secret")) as guarded:
        reference = parse_reference(guarded.push("private:1"))
        assert "wants credentials" in await failure(backend.pull(reference, None))
        wrong = await failure(backend.pull(reference, RegistryLogin("ann", "wrong-secret")))
        assert wrong == f"unauthorized: {guarded.address} refused the credentials"
        await backend.pull(reference, RegistryLogin("ann", "right-secret"))
    assert str(reference) in containerd.images()


async def test_a_login_that_the_runtime_cannot_use_is_not_called_refused(backend, registry, tmp_path):
    login = RegistryLogin(registry_token="hunter2")
    await backend.pull(parse_reference(registry.push("public:1")), login)
    with Registry(tmp_path / "guarded", login=("ann", "right-secret")) as guarded:
        cause = await failure(backend.pull(parse_reference(guarded.push("private:1")), login))
    assert "containerd cannot use a registry token" in cause and "refused" not in cause


async def test_a_failed_pull_names_its_cause(backend, registry):
    missing = parse_reference(f"{registry.address}/absent:1")
    assert await failure(backend.pull(missing, None)) == f"the image is not found in {registry.address}"
    with reserved_port() as port:
        cause = await failure(backend.pull(parse_reference(f"{LOOPBACK}:{port}/a:1"), None))
    assert cause == f"cannot reach {LOOPBACK}:{port}: connection refused"


async def test_a_stopped_runtime_is_named_and_serves_again_once_started(backend, containerd, registry):
    reference = parse_reference(registry.push("later:1"))
    for halt in (containerd.stop, containerd.kill):
        halt()
        cause = await failure(backend.pull(reference, None))
        assert cause == f"the container runtime at {containerd.endpoint} is not running"
        containerd.start()
        await backend.pull(reference, None)
        assert str(reference) in containerd.images()


@pytest.fixture
async def stuck_pull(backend):
    """A pull from a registry that never answers, and the runtime's connection to that registry."""
    with socket.create_server((LOOPBACK, 0)) as server:
        server.settimeout(30)
        reference = parse_reference(f"{LOOPBACK}:{server.getsockname()[1]}/slow:1")
        pull = asyncio.create_task(backend.pull(reference, None))
        connection, _ = await asyncio.to_thread(server.accept)
        with connection:
            connection.settimeout(20)
            assert await asyncio.to_thread(connection.recv, 1)
            yield pull, connection
        pull.cancel()


async def test_cancelling_stops_the_runtimes_pull(stuck_pull, containerd):
    pull, connection = stuck_pull
    pull.cancel()
    with pytest.raises(asyncio.CancelledError):
        await pull
    await asyncio.to_thread(until, lambda: not connection.recv(65536), "the runtime to hang up", 20)
    await asyncio.to_thread(containerd.wait_for_log, "PullImage.*context canceled")


async def test_a_runtime_that_dies_during_a_pull_is_named(stuck_pull, containerd):
    containerd.kill()
    assert "closed the connection" in await failure(stuck_pull[0])


async def test_a_runtime_without_cri_says_so(backend, containerd):
    # As Docker's packages configure it.
    containerd.stop()
    config = containerd.folder / "containerd.toml"
    config.write_text(config.read_text().replace("plugins = [", 'plugins = ["io.containerd.grpc.v1.cri", '))
    containerd.start(wait=False)
    containerd.wait_for_log("successfully booted")
    assert "enable its cri plugin" in await failure(backend.images())
