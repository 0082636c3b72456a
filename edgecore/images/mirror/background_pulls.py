"""Pulls that outlive the request that started them, so that the kubelet's next try finds the image."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bus.registry.errors import ImageError
from proto.work.image_names import ImageReference

log = logging.getLogger(__name__)

MAX_PULLS = 32
# The kubelet asks again at least every 5 minutes for as long as a pod needs the image.
UNASKED_SECONDS = 15 * 60


@dataclass
class _Pull:
    task: asyncio.Task[str]  # gives the cause of a failure, or else nothing
    expiry: asyncio.TimerHandle


class BackgroundPulls:
    """A pull is kept until a request has seen how it ended, or none has asked for `unasked_seconds`."""

    def __init__(self, unasked_seconds: float = UNASKED_SECONDS) -> None:
        self._unasked_seconds = unasked_seconds
        self._pulls: dict[ImageReference, _Pull] = {}

    def running(self) -> list[ImageReference]:
        return [reference for reference, pull in self._pulls.items() if not pull.task.done()]

    def take_failure(self, reference: ImageReference) -> str:
        """Forgets a pull that has ended, and returns its cause if it failed."""
        pull = self._pulls.get(reference)
        if pull is None or not pull.task.done():
            return ""
        self._drop(reference)
        return pull.task.result()

    def start(self, reference: ImageReference, bring: Callable[[], Awaitable[object]]) -> asyncio.Task[str]:
        """Returns the pull of this name, which is started unless it runs. Raises ImageError."""
        running = self.running()
        if reference in running:
            self._pulls[reference].expiry.cancel()
            task = self._pulls[reference].task
        elif len(running) >= MAX_PULLS:
            raise ImageError(f"{MAX_PULLS} other images are on their way over the link")
        else:
            self._drop(reference)
            if len(self._pulls) >= MAX_PULLS:
                self._drop(next(name for name in self._pulls if name not in running))
            task = asyncio.create_task(_run(reference, bring), name=f"pull of {reference}")
        expiry = asyncio.get_running_loop().call_later(self._unasked_seconds, self._drop, reference)
        self._pulls[reference] = _Pull(task, expiry)
        return task

    async def aclose(self) -> None:
        tasks = [pull.task for pull in self._pulls.values()]
        for reference in list(self._pulls):
            self._drop(reference)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _drop(self, reference: ImageReference) -> None:
        if pull := self._pulls.pop(reference, None):
            pull.expiry.cancel()
            pull.task.cancel()


async def _run(reference: ImageReference, bring: Callable[[], Awaitable[object]]) -> str:
    try:
        await bring()
    except ImageError as error:
        log.warning("cannot bring %s for the kubelet: %s", reference, error)
        return str(error)
    except Exception:
        log.exception("internal error in the pull of %s", reference)
        return "an internal error, which is in edgecore's log"
    return ""
