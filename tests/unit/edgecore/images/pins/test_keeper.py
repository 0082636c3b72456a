"""When bases are released, with a real store and a clock that the test moves. Pins need a real containerd."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from edgecore.agent.calls import CallFailed
from edgecore.images.backend import StoredImage
from edgecore.images.choice import image_options
from edgecore.images.link.records import Record
from edgecore.images.link.store import BaseStore
from edgecore.images.pins import keeper
from edgecore.images.pins.needed import unneeded
from edgecore.images.pins.records import FILE_NAME
from edgecore.store import open_store
from proto.capabilities import CURRENT_TERMS, Terms
from proto.sync.changes import Changes
from proto.sync.status_overlay import POD, PODS_COMPLETE
from proto.work.items import make_work, work_info
from proto.work.needed_images import NEEDED_IMAGES, NeededImages
from proto.work.prepull import PULL_KIND, PullWork
from support.edge_objects import SYNCED, item, put, remove

APP = "docker.io/library/app:1"
NOTHING = NeededImages(())


class Device:
    """It has the bases of APP, which go after 20 minutes. It stands in for the link and for cloudcore."""

    def __init__(self, folder, store):
        self.folder, self.store, self.now = folder, store, 0
        self.bases, self.cloud_list, self.calls = {APP}, NOTHING, 0
        self.session = SimpleNamespace(terms=CURRENT_TERMS)
        self.restart()

    def restart(self):
        options = image_options(self.folder, "none", None, None, release_after="20m")
        self.keeper = keeper.PinKeeper(options, self.store, self, self, self)

    async def receive(self, needed):
        await self.store.commit(put(make_work(NEEDED_IMAGES.kind, NEEDED_IMAGES.name, needed)))
        self.cloud_list = needed

    async def run(self, minutes):
        """Returns whether the bases are still there."""
        for _ in range(minutes):
            self.now += 60
            await self.keeper.check()
        return APP in self.bases

    async def call(self, _name, _body):
        self.calls += 1
        if self.cloud_list is None:
            raise CallFailed(503, "the cloud did not answer")
        return self.cloud_list.digest

    async def names(self):
        return sorted(self.bases)

    async def release(self, name):
        self.bases.remove(name)


@pytest.fixture
async def device(tmp_path, monkeypatch):
    with open_store(tmp_path) as store:
        device = Device(tmp_path, store)
        monkeypatch.setattr(keeper, "time", SimpleNamespace(monotonic=lambda: device.now))
        await store.commit(SYNCED)
        await device.receive(NOTHING)
        yield device


async def test_only_running_time_counts_and_it_outlasts_a_restart(device):
    assert await device.run(11)
    device.now += 10**6
    device.restart()
    assert await device.run(10)
    assert not await device.run(1)
    assert device.calls == 3  # one for each session, and one before the release


def pod(**spec):
    return item(POD, "kiosk", spec=spec)


@pytest.mark.parametrize(
    "user",
    [
        pod(containers=[{"image": "app:1"}]),
        pod(initContainers=[{"image": APP}]),
        pod(ephemeralContainers=[{"image": "library/app:1"}]),
        pod(volumes=[{"image": {"reference": "app:1"}}, {"emptyDir": {}}]),
        make_work(PULL_KIND, "uid.1", PullWork("job", ("not a name", "app:1"))),
    ],
)
async def test_the_time_starts_again_whenever_something_needs_the_image(device, user):
    await device.run(20)
    await device.store.commit(put(user))
    assert await device.run(25)
    await device.store.commit(remove(user))
    assert await device.run(20)
    assert not await device.run(1)


async def test_no_time_counts_while_cloudcore_does_not_know_what_is_needed(device):
    await device.receive(NeededImages(None))
    assert await device.run(30)
    await device.receive(NOTHING)
    assert await device.run(20)


async def test_no_time_counts_before_the_store_has_all_the_pods(device):
    await device.store.commit(Changes(kinds=(work_info(PODS_COMPLETE.kind),)))
    assert await device.run(30)
    await device.store.commit(put(make_work(PODS_COMPLETE.kind, PODS_COMPLETE.name, NOTHING)))
    assert not await device.run(21)


@pytest.mark.parametrize(
    "doubt",
    [
        {"session": None},
        {"session": SimpleNamespace(terms=Terms())},
        {"cloud_list": NeededImages(("app:1",))},
        {"cloud_list": NeededImages(None)},
        {"cloud_list": None},
    ],
    ids=["offline", "an older cloudcore", "a newer list", "a pause", "no answer"],
)
async def test_nothing_is_released_unless_cloudcore_confirms_the_list(device, doubt):
    await device.run(1)
    before = {name: getattr(device, name) for name in doubt}
    vars(device).update(doubt)
    assert await device.run(60) and device.calls <= 6
    vars(device).update(before)
    assert not await device.run(10)


async def test_a_damaged_record_only_delays_the_release(device):
    await device.run(15)
    (device.folder / FILE_NAME).write_bytes(b"\0")
    device.restart()
    assert await device.run(20)
    assert not await device.run(1)


async def test_a_device_without_pins_or_bases_asks_for_nothing_and_writes_nothing(device):
    device.bases.clear()
    await device.run(2)
    assert device.calls == 0 and not (device.folder / FILE_NAME).exists()


def test_edgecore_starts_without_grpclib():
    code = "import sys, edgecore.daemon; sys.exit('grpclib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_image_is_needed_under_its_digest_and_its_other_tags():
    stored = [StoredImage("r/a:1", "sha256:a", 0), StoredImage("r/a:2", "sha256:a", 0)]
    held = {"r/a:1", "r/a@sha256:a", "r/b:1"}
    assert unneeded(held, {"r/a:2"}, stored) == unneeded(held, {"r/a@sha256:a"}, stored) == {"r/b:1"}


async def test_bases_are_still_released_once_the_flag_is_removed(device):
    bases = BaseStore(device.folder)
    bases.finish_pull(Record(APP, "", "", (), ()))
    options = image_options(device.folder, "none", None, None, release_after="20m")
    device.keeper = keeper.PinKeeper(options, device.store, device, device, None)
    await device.run(20)
    assert bases.names() == [APP]
    await device.run(1)
    assert bases.names() == []
