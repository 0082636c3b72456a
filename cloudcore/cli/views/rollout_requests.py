"""Pauses, resumes or undoes a rollout through its annotations, and waits for cloudcore's answer."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from cloudcore.controllers.annotations import PAUSE_ANNOTATION, REQUEST_ANNOTATION
from cloudcore.controllers.rollouts.requests import Request, Verb
from cloudcore.controllers.rollouts.status import Answer, Phase
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import EDGE_ROLLOUTS
from cloudcore.summaries.rollout import Rollout
from kubetether.errors import UserError

_POLL_SECONDS = 0.25


async def pause(api: Api, rollout: Rollout, timeout_seconds: float) -> Answer | None:
    """None if cloudcore has not answered in time."""

    def answer(now: Rollout) -> Answer | None:
        status = now.status
        if not now.manifest.paused:
            raise UserError(f"someone resumed {now.title} while this command was waiting", "pause it again")
        if status.phase == Phase.PAUSED:
            return Answer("", True, f"revision {status.revision} is paused in wave {status.wave}")
        if status.phase in (Phase.COMPLETE, Phase.ROLLED_BACK):
            return Answer("", True, "paused; no revision is in progress, and the next one will wait")
        return None

    return await _annotate(api, rollout, {PAUSE_ANNOTATION: "true"}, answer, timeout_seconds)


async def send(api: Api, rollout: Rollout, request: Request, timeout_seconds: float) -> Answer | None:
    """None if cloudcore has not answered in time."""
    if request.verb is Verb.RESUME and rollout.manifest.paused and rollout.status.phase == Phase.ROLLED_BACK:
        # Whoever ends the pause after an undo does not want that revision back.
        message = f"resumed; revision {rollout.status.revision} stays rolled back, unless you resume again"
        return await _annotate(
            api, rollout, {PAUSE_ANNOTATION: None}, lambda _: Answer("", True, message), timeout_seconds
        )
    text = request.as_annotation()

    def answer(now: Rollout) -> Answer | None:
        if now.status.request.text == text:
            return now.status.request
        if now.manifest.request != text:
            raise UserError(
                f"another request to {now.title} replaced this one before its answer was read",
                "see `cloudcore rollout status` for what was done",
            )
        return None

    annotations: dict[str, str | None] = {REQUEST_ANNOTATION: text}
    if request.verb is not Verb.UNDO:
        annotations[PAUSE_ANNOTATION] = None
    return await _annotate(api, rollout, annotations, answer, timeout_seconds)


async def _annotate(
    api: Api,
    rollout: Rollout,
    annotations: dict[str, str | None],
    answer: Callable[[Rollout], Answer | None],
    timeout_seconds: float,
) -> Answer | None:
    path, uid = EDGE_ROLLOUTS.path(*rollout.manifest.name), rollout.manifest.reference.uid
    obj = await api.patch(path, {"metadata": {"uid": uid, "annotations": annotations}})
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while (found := answer(Rollout.parse(obj))) is None:
                await asyncio.sleep(_POLL_SECONDS)
                try:
                    obj = await api.get(path)
                except ApiError as error:
                    if error.gone:
                        raise UserError(
                            f"{rollout.title} was deleted while this command was waiting",
                            "its nodes now get the versions that the cluster has",
                        ) from None
                    if not error.transient:
                        raise
            return found
    return None
