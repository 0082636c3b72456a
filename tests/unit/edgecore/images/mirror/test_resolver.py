"""What the mirror answers, for each state of the link and of containerd. Both are stand-ins here."""

import asyncio

import pytest

from bus.registry.errors import ImageError
from edgecore.images.containerd.top_document import TopDocument
from edgecore.images.link.retries import Interrupted, Obstacle
from edgecore.images.mirror import resolver as resolving
from edgecore.images.mirror.background_pulls import MAX_PULLS, BackgroundPulls
from edgecore.images.mirror.resolver import ImageResolver
from lab.waiting import eventually
from proto.work.image_names import parse_reference

TAG = parse_reference("registry.invalid/till:latest")
DIGEST = parse_reference(f"registry.invalid/till@sha256:{'a' * 64}")


class Device:
    """A version is the body of a manifest. A transfer ends once `open` is set."""

    def __init__(self):
        self.in_cloud, self.in_containerd, self.stored = b"new", None, None
        self.describe_error = self.pull_error = None
        self.is_silent = False
        self.waiting = ""
        self.calls = []
        self.open = asyncio.Event()
        self.open.set()
        self.pulls = BackgroundPulls()
        self._resolver = ImageResolver(self, self._present, self.pulls)

    async def resolve(self, reference=TAG):
        return (await self._resolver.resolve(reference)).body

    async def _present(self, _):
        return self.in_containerd and TopDocument("", "", self.in_containerd)

    async def stored_documents(self, _):
        return self.stored and (self.stored, b"config")

    async def describe(self, _):
        self.calls.append("describe")
        if self.is_silent:
            await asyncio.Future()
        if self.describe_error:
            raise self.describe_error
        return self.in_cloud, b"config"

    async def pull(self, _):
        self.calls.append("pull")
        await self.open.wait()
        if self.pull_error:
            raise self.pull_error
        self.in_containerd = self.stored = self.in_cloud

    async def restore(self, _):
        self.calls.append("restore")
        self.in_containerd = self.stored
        return True

    def why_waiting(self, _):
        return self.waiting


@pytest.fixture
async def device(monkeypatch):
    for name in ("ANSWER_SECONDS", "DESCRIBE_SECONDS", "PATIENCE_SECONDS"):
        monkeypatch.setattr(resolving, name, 0.01)
    device = Device()
    yield device
    await device.pulls.aclose()


@pytest.mark.parametrize(
    ("reference", "in_containerd", "stored", "answer", "calls"),
    [
        (TAG, None, None, b"new", ["pull"]),
        (TAG, b"new", b"new", b"new", ["describe"]),
        (TAG, b"old", b"old", b"new", ["describe", "pull"]),
        (TAG, None, b"old", b"new", ["describe", "pull"]),
        (DIGEST, b"old", None, b"old", []),
        (DIGEST, None, b"old", b"old", ["restore"]),
        (DIGEST, None, None, b"new", ["pull"]),
    ],
)
async def test_online_it_asks_for_no_more_than_it_needs(
    device, reference, in_containerd, stored, answer, calls
):
    device.in_containerd, device.stored = in_containerd, stored
    assert (await device.resolve(reference), device.calls) == (answer, calls)


async def test_an_image_that_containerd_pulled_is_recorded_and_a_failure_of_that_fails_no_pull(device):
    device.in_containerd, device.pull_error = b"new", ImageError("the disk is full")
    assert await device.resolve() == b"new"
    await eventually(lambda: not device.pulls.running(), "the pull to fail")
    device.pull_error = None
    assert await device.resolve() == b"new"
    await eventually(lambda: device.stored == b"new", "the record")


@pytest.mark.parametrize("is_silent", [False, True])
@pytest.mark.parametrize(("in_containerd", "stored"), [(b"old", None), (None, b"old")])
async def test_without_an_answer_from_the_cloud_a_tag_stays_what_the_device_has(
    device, is_silent, in_containerd, stored
):
    device.in_containerd, device.stored = in_containerd, stored
    device.is_silent, device.describe_error = is_silent, Interrupted(Obstacle.OFFLINE, "offline")
    assert await device.resolve() == b"old" and "pull" not in device.calls


async def test_a_refusal_fails_the_pull_of_an_image_that_is_present(device):
    device.in_containerd, device.describe_error = b"old", ImageError("the login was refused")
    with pytest.raises(ImageError, match="the login was refused"):
        await device.resolve()


async def test_a_transfer_that_waits_for_the_budget_gives_its_cause_or_the_version_that_is_present(device):
    device.open.clear()
    device.waiting = "the budget is used up"
    with pytest.raises(ImageError, match="the budget is used up"):
        await device.resolve()
    device.in_containerd = b"old"
    assert await device.resolve() == b"old" and device.calls.count("pull") == 1


async def test_a_slow_transfer_outlives_its_requests_and_the_old_version_does_not_pass_for_the_new(device):
    device.in_containerd = device.stored = b"old"
    device.open.clear()
    with pytest.raises(ImageError, match="still coming"):
        await device.resolve()
    given_up = asyncio.create_task(device.resolve())
    await asyncio.sleep(0)
    given_up.cancel()
    device.open.set()
    await eventually(lambda: device.in_containerd == b"new", "the transfer to end")
    assert await device.resolve() == b"new" and device.calls.count("pull") == 1


async def test_a_link_that_dies_silently_during_a_transfer_leaves_the_old_version_usable(device):
    device.in_containerd = device.stored = b"old"
    device.open.clear()
    with pytest.raises(ImageError, match="still coming"):
        await device.resolve()
    device.is_silent = True
    assert await device.resolve() == b"old" and device.pulls.running() == [TAG]


async def test_a_failure_between_two_requests_is_told_to_the_next_one_and_then_tried_again(device):
    device.open.clear()
    with pytest.raises(ImageError, match="still coming"):
        await device.resolve()
    device.pull_error = ImageError("no space is left")
    device.open.set()
    await eventually(lambda: not device.pulls.running(), "the pull to fail")
    device.pull_error = None
    with pytest.raises(ImageError, match="no space is left"):
        await device.resolve()
    assert await device.resolve() == b"new"


async def test_pulls_that_nobody_asks_for_are_bounded_in_number_and_in_time():
    pulls = BackgroundPulls(unasked_seconds=0.01)
    tasks = [pulls.start(TAG._replace(tag=str(number)), asyncio.Event().wait) for number in range(MAX_PULLS)]
    assert pulls.start(TAG._replace(tag="0"), asyncio.Event().wait) is tasks[0]
    with pytest.raises(ImageError, match=f"{MAX_PULLS} other images"):
        pulls.start(TAG, asyncio.Event().wait)
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks) and pulls.running() == []
