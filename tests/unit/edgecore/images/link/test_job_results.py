"""The bytes that a pre-pull job reports for an image."""

import asyncio
from types import SimpleNamespace

from edgecore.images.backend import StoredImage
from edgecore.images.embedded import EmbeddedBackend
from edgecore.images.prepull import PrePuller
from lab.waiting import eventually
from proto.items import Key
from proto.work.prepull import PULL_KIND, PullWork
from support.recipes import noise


async def run_job(backend, link, name, *images):
    reports = []

    async def report(body):
        reports.append(body)

    spec = PullWork(name, tuple(map(str, images)))
    work = SimpleNamespace(key=Key(PULL_KIND, "", name), last_report=None, spec=lambda _: spec, report=report)
    await PrePuller(lambda: backend, 100, link).workers()[PULL_KIND](work)
    return reports[-1].images


async def test_a_job_that_was_stopped_before_it_reported_still_has_its_bytes(cloud):
    backend, reference = EmbeddedBackend(cloud.embedded.folder), cloud.push("app:1", noise(50_000))
    (lost,) = await run_job(backend, cloud.link, "job", reference)
    cloud.restart()
    assert await run_job(backend, cloud.link, "job", reference) == (lost,) and lost.moved_bytes > 50_000
    (other,) = await run_job(backend, cloud.link, "another", reference)
    assert (other.moved_bytes, other.reason) == (0, "already in the embedded store")


async def test_a_job_without_retries_outlasts_many_cuts(cloud):
    backend, reference = EmbeddedBackend(cloud.embedded.folder), cloud.push("app:1", noise(50_000))
    cloud.disconnect()
    job = asyncio.create_task(run_job(backend, cloud.link, "job", reference))
    for cut in range(1, 11):
        await eventually(lambda: cloud.link.why_waiting(reference), "the pull to wait")
        cloud.cut_after_bytes = 1000
        cloud.connect()
        await eventually(lambda size=cut * 1000: cloud.store.usage().partial_bytes == size, "some bytes")
        cloud.disconnect()
    cloud.connect()
    (result,) = await job
    assert result.pulled and cloud.sent_bytes < result.moved_bytes < cloud.sent_bytes + 1000


async def test_only_a_new_digest_counts_as_pulled_directly():
    class Backend:
        stored = ()

        async def name(self):
            return "a list"

        async def has(self, reference):
            return str(reference) in {image.name for image in self.stored}

        async def images(self):
            return self.stored

        async def pull(self, reference, login):
            self.stored += (StoredImage(str(reference), reference.repository, 700),)

    results = await run_job(Backend(), None, "job", "a:1", "a:1", "a:latest", "b:1")
    assert [result.direct_bytes for result in results] == [700, 0, 0, 700]
