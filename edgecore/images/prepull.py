"""The node's part of an ImagePrePullJob: run the checks, pull each image in turn, and report."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from bus.registry.errors import ImageError
from edgecore.agent.work import Work, Worker
from edgecore.images.backend import ImageBackend, StoredImage
from edgecore.images.checks import run_checks
from edgecore.images.link.records import PulledImage
from edgecore.metrics import count_job
from kubetether.backoff import Backoff
from kubetether.logs import printable
from proto.work.image_names import ImageReference, parse_reference
from proto.work.prepull import (
    KEEP_KIND,
    MAX_REASON_LENGTH,
    PULL_KIND,
    ImageResult,
    KeepReport,
    KeepWork,
    PullAction,
    PullEvent,
    PullReport,
    PullStep,
    PullWork,
    read_pull_report,
)

if TYPE_CHECKING:
    from edgecore.images.link.images import LinkImages

log = logging.getLogger(__name__)

_KEEP_CHECK_SECONDS = 10

OnPresent = Callable[[ImageReference, PullWork], Awaitable[None]]


class PrePuller:
    """With `link`, images come from there and no registry is contacted."""

    def __init__(
        self,
        choose_backend: Callable[[], ImageBackend],
        max_used_percent: float,
        link: "LinkImages | None" = None,
        on_present: OnPresent | None = None,
    ) -> None:
        self._link = link
        self._on_present = on_present
        self._choose_backend = choose_backend
        self._max_used_percent = max_used_percent

    def workers(self) -> dict[str, Worker]:
        return {PULL_KIND: self._pull_all, KEEP_KIND: self._keep}

    async def _pull_all(self, work: Work) -> None:
        """Resumes from the last report, so a restart repeats only the image that was being pulled."""
        spec, backend = work.spec(PullWork), self._choose_backend()
        report = read_pull_report(work.last_report or b"{}")
        if not report.steps:
            check_failure = await self._check(spec, backend)
            if check_failure:
                count_job("pull", failed=True)
            report = PullReport((_step(PullEvent.CHECK, check_failure),))
            await work.report(report)
        if report.steps[-1] != PullStep(PullEvent.CHECK, PullAction.SUCCESS):
            return
        for image in spec.images[len(report.images) :]:
            result = await self._pull(work, backend, image)
            level = logging.INFO if result.pulled else logging.WARNING
            log.log(level, "job %s: %s: %s", printable(spec.job), printable(image, 600), result.reason)
            report = PullReport(report.steps, (*report.images, result))
            if len(report.images) < len(spec.images):
                await work.report(report)
        failures = [
            (name, r.reason) for name, r in zip(spec.images, report.images, strict=False) if not r.pulled
        ]
        cause = ""
        if failures:
            cause = f"{len(failures)} of {len(spec.images)} images failed; {': '.join(failures[0])}"
        count_job("pull", failed=bool(failures))
        await work.report(PullReport((*report.steps, _step(PullEvent.PULL, cause)), report.images))

    async def _check(self, spec: PullWork, backend: ImageBackend) -> str:
        try:
            return await run_checks(spec.checks, backend, self._max_used_percent)
        except ImageError as error:
            return str(error)

    async def _pull(self, work: Work, backend: ImageBackend, image: str) -> ImageResult:
        try:
            reference = parse_reference(image)
        except ValueError as error:
            return ImageResult(False, f"not an image name: {error}")
        backoff, tries = Backoff(1, 30), 0
        over_link, direct_bytes = PulledImage(), 0
        while True:
            spec = work.spec(PullWork)
            try:
                present = not reference.always_pull and await backend.has(reference)
                if self._link and present:  # this job may have pulled it, and been stopped before it reported
                    earlier = await self._link.pulled_for(reference, work.key.name)
                    present, over_link = earlier is None, earlier or over_link
                elif self._link:
                    over_link = await self._link.pull(reference, work.key.name)
                elif not present:
                    direct_bytes += await _pull_directly(backend, reference, spec)
                if self._on_present:
                    await self._on_present(reference, spec)
                reason = f"{'already in' if present else 'pulled into'} {await backend.name()}"
                return ImageResult(True, reason, over_link.moved_bytes, over_link.saved_bytes, direct_bytes)
            except ImageError as error:
                tries += 1
                if tries > spec.retries:
                    after = f"after {tries} tries: " if tries > 1 else ""
                    return ImageResult(False, printable(f"{after}{error}", MAX_REASON_LENGTH))
            await asyncio.sleep(backoff.next())

    async def _keep(self, work: Work) -> None:
        images = work.spec(KeepWork).images
        while True:
            backend = self._choose_backend()
            with suppress(ImageError):  # a runtime that is down does not mean that images are missing
                if missing := [image for image in images if not await backend.has(parse_reference(image))]:
                    await work.report(KeepReport(tuple(missing)))
                    return
            await asyncio.sleep(_KEEP_CHECK_SECONDS)


async def _pull_directly(backend: ImageBackend, reference: ImageReference, spec: PullWork) -> int:
    """Returns the image's size, or 0 if the back end had it under any name."""
    before = await _listed(backend)
    await _pull_with_logins(backend, reference, spec)
    for image in await _listed(backend):
        if image.name == str(reference) or (reference.digest and image.digest == reference.digest):
            return 0 if image.digest in {other.digest for other in before} else image.size_bytes
    return 0


async def _listed(backend: ImageBackend) -> list[StoredImage]:
    """A pull does not fail for want of its size."""
    try:
        return await backend.images()
    except ImageError:
        return []


async def _pull_with_logins(backend: ImageBackend, reference: ImageReference, spec: PullWork) -> None:
    causes = []
    for login in spec.logins_for(reference):
        try:
            return await backend.pull(reference, login)
        except ImageError as error:
            causes.append(str(error))
    raise ImageError("; ".join(dict.fromkeys(causes)))


def _step(event: PullEvent, failure: str) -> PullStep:
    return PullStep(
        event, PullAction.FAILURE if failure else PullAction.SUCCESS, printable(failure, MAX_REASON_LENGTH)
    )
