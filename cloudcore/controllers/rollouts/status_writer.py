"""Writes one rollout's status and its Events. A new phase or wave is written at once, and counts at a limited rate."""

import math
import time

import msgspec

from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.spec import Manifest, title_of
from cloudcore.controllers.rollouts.status import CONFLICT, NodeState, Phase, RolloutStatus, read_status
from cloudcore.kube.conditions import StandardCondition, find_condition, read_readiness
from cloudcore.kube.resources import EDGE_ROLLOUTS
from cloudcore.kube.status import VersionTracker, write_status

_GAP_SECONDS = 0.5
_GAP_SECONDS_PER_NODE = 0.001
_IDLE_GAP_SECONDS_PER_NODE = 0.01  # between revisions, when only the nodes' connections change
_MAX_FAILURE_EVENTS = 10


def _headline(status: RolloutStatus) -> object:
    readiness = read_readiness({"conditions": status.conditions})
    numbers = status.observed_generation, status.revision, status.stable_revision, status.wave
    return numbers, status.phase, status.request, status.objects, readiness and readiness[:2]


class RolloutStatusWriter:
    def __init__(self, context: RolloutContext) -> None:
        self._context = context
        self._versions = VersionTracker()
        self._written: tuple[RolloutStatus, str] | None = (
            None  # with the resourceVersion that the write returned
        )
        self._written_at = -math.inf

    def last(self, manifest: Manifest) -> RolloutStatus:
        """The cache lags behind our own writes."""
        if self._written and self._versions.latest(manifest.resource_version) == self._written[1]:
            return self._written[0]
        return read_status({"status": manifest.status})

    async def write(self, manifest: Manifest, status: RolloutStatus) -> float:
        """Returns the monotonic time at which to try again, if it was too soon."""
        before = self.last(manifest)
        if status == before:
            return math.inf
        is_idle = status.phase in (Phase.COMPLETE, Phase.ROLLED_BACK)
        gap_seconds = _GAP_SECONDS + status.nodes * (
            _IDLE_GAP_SECONDS_PER_NODE if is_idle else _GAP_SECONDS_PER_NODE
        )
        if _headline(status) == _headline(before) and time.monotonic() < self._written_at + gap_seconds:
            return self._written_at + gap_seconds
        written = await write_status(
            self._context.api,
            EDGE_ROLLOUTS,
            *manifest.name,
            {name: value for name, value in msgspec.to_builtins(status).items() if value != ""},
            resource_version=manifest.resource_version,
            versions=self._versions,
        )
        if written:
            self._written, self._written_at = (
                (status, written["metadata"]["resourceVersion"]),
                time.monotonic(),
            )
            self._record_events(manifest, before, status)
        return math.inf

    def _record_events(self, manifest: Manifest, before: RolloutStatus, status: RolloutStatus) -> None:
        def record(reason: str, message: str, *, warning: bool = True) -> None:
            self._context.events.record(manifest.reference, reason, message, warning=warning)

        failed, failed_before = (
            [node for wave in one.waves for node in wave.nodes.get(NodeState.FAILED, ())]
            for one in (status, before)
        )
        for node in status.causes.keys() & (set(failed) - set(failed_before)):
            cause = f"revision {status.revision}: {status.causes[node]}"
            self._context.presence.note_error(node, f"{title_of(manifest.name)} failed at {cause}")
            if node in failed[:_MAX_FAILURE_EVENTS]:
                record("NodeFailed", f"{node}, {cause}")
        readiness = read_readiness({"conditions": status.conditions})
        if readiness and _headline(status) != _headline(before):
            if readiness.type is StandardCondition.STALLED:
                record(readiness.reason, readiness.message)
            elif status.phase == Phase.COMPLETE and (before.phase, before.revision) != (
                status.phase,
                status.revision,
            ):
                record("Completed", f"revision {status.revision} is stable", warning=False)
            elif status.phase == Phase.PROGRESSING:
                record("WaveStarted", f"revision {status.revision}, wave {status.wave}", warning=False)
        if conflict := find_condition({"conditions": status.conditions}, CONFLICT).get("message"):
            record(CONFLICT, conflict)
