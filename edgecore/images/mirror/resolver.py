"""Decides which image a name stands for, and has it in containerd before it answers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from bus.registry.errors import ImageError
from edgecore.images.containerd.top_document import TopDocument
from edgecore.images.link.images import LinkImages
from edgecore.images.link.retries import Interrupted
from edgecore.images.mirror.background_pulls import BackgroundPulls
from proto.work.image_names import ImageReference

log = logging.getLogger(__name__)

FindPresent = Callable[[ImageReference], Awaitable[TopDocument | None]]

# The kubelet pulls one image at a time, and containerd 2.3 waits 30 s for an answer.
ANSWER_SECONDS = 25.0
# A link can be dead for minutes before its session ends.
DESCRIBE_SECONDS = 10.0
# A transfer that waits only briefly must not cost the pod one of the kubelet's back-offs.
PATIENCE_SECONDS = 2.0


class ImageResolver:
    def __init__(self, images: LinkImages, find_present: FindPresent, pulls: BackgroundPulls) -> None:
        self._images = images
        self._find_present = find_present
        self._pulls = pulls

    async def resolve(self, reference: ImageReference) -> TopDocument:
        """Raises ImageError with a cause for the pod's events. A transfer goes on after that, and after a cancel."""
        deadline = time.monotonic() + ANSWER_SECONDS
        present = await self._find_present(reference)
        if present and reference.digest:
            return present
        self._raise_failure(reference)
        stored = await self._images.stored_documents(reference)
        # It asks also while a transfer runs, which cannot tell a slow link from a dead one.
        latest = await self._latest_document(reference) if reference.tag and (present or stored) else None
        if present and latest in (None, present.body):
            if latest and not (stored and stored[0] == latest):
                self._record_later(reference)
            return present

        async def bring() -> None:
            if latest or not (stored and await self._images.restore(reference)):
                await self._images.pull(reference)

        if cause := await self._wait(reference, self._pulls.start(reference, bring), deadline):
            if present is None:
                raise ImageError(cause)
            log.warning("%s stays at the version that this node has: %s", reference, cause)
            return present
        self._raise_failure(reference)
        if imported := await self._find_present(reference):
            return imported
        raise ImageError("the image was removed from containerd just after it arrived")

    async def _latest_document(self, reference: ImageReference) -> bytes | None:
        """None if the cloud cannot be asked now. Its refusal is raised, as a registry's would be."""
        try:
            async with asyncio.timeout(DESCRIBE_SECONDS):
                return (await self._images.describe(reference))[0]
        except (Interrupted, TimeoutError) as error:
            log.info("%s is not checked for a newer version: %s", reference, str(error) or "no answer")
            return None

    def _record_later(self, reference: ImageReference) -> None:
        """containerd has pulled it by itself. A pull moves no layer, and spares later checks the documents."""

        async def record() -> None:
            with suppress(ImageError):
                await self._images.pull(reference)

        with suppress(ImageError):
            self._pulls.start(reference, record)

    async def _wait(self, reference: ImageReference, pull: asyncio.Task[str], deadline: float) -> str:
        """Until the pull ends, or is held up by the link or the budget. Returns that cause."""
        while not (await asyncio.wait([pull], timeout=PATIENCE_SECONDS))[0]:
            if cause := self._images.why_waiting(reference):
                return cause
            if time.monotonic() >= deadline:
                raise ImageError("the image is still coming over the link, and a later try will find it")
        return ""

    def _raise_failure(self, reference: ImageReference) -> None:
        if cause := self._pulls.take_failure(reference):
            raise ImageError(cause)
