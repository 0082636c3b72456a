"""Writes a job's status and Events, and sets the last error of each node that fails.

A leader checks its Lease before each write, but may stall just after the check. Each write names a
resourceVersion that was known before the check, so the API server refuses it once a new leader has written.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic

from cloudcore.controllers.jobs.conditions import DIGEST_FIELD, edit_after_end, edit_ignored, run_readiness
from cloudcore.controllers.jobs.kind import Job, JobKind
from cloudcore.controllers.jobs.metrics import JOBS, declare_outcomes
from cloudcore.controllers.jobs.state import JobState, NodePhase, P, S
from cloudcore.ha.presence import DevicePresence
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import Readiness, set_readiness
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.status import VersionTracker, write_status
from proto.json_struct import Json

# The fields of a job's status that its conditions are derived from, or compared with.
STATUS_SUMMARY = ("phase", "state", "reason", "observedGeneration", DIGEST_FIELD, "conditions")

_MAX_FAILURE_EVENTS = 10


@dataclass
class PublishedStatus:
    """What has been written of one running job, so that nothing is written twice."""

    status: Json | None = None
    failed: dict[str, int] = field(default_factory=dict)  # the round in which each node failed
    ended: bool = False


def failed_rounds(state: JobState[Any, Any]) -> dict[str, int]:
    return {name: node.round for name, node in state.nodes.items() if node.phase is NodePhase.FAILED}


class JobStatusWriter(Generic[S, P]):
    def __init__(
        self, kind: JobKind[S, P], api: Api, presence: DevicePresence, events: EventRecorder
    ) -> None:
        self._kind = kind
        self._api = api
        self._presence = presence
        self._events = events
        self._versions: defaultdict[str, VersionTracker] = defaultdict(VersionTracker)  # by the job's UID
        self._conditions_pruned = False  # the CRD has no such field, as with KubeEdge's
        declare_outcomes(kind.resource.kind, ("succeeded", "failed", "invalid"))

    async def update_running(
        self, job: Job, state: JobState[S, P], published: PublishedStatus, blocked_by: str, *, edited: bool
    ) -> bool:
        """Returns whether the status changed."""
        ended, succeeded, counts = state.ended, state.within_tolerance, state.counts
        status = self._kind.status(state, blocked_by)
        edit = edit_ignored(job.reference.resource.kind) if edited else None
        status |= self._standard_fields(job, status, published.status or job.status, edit)
        if changed := status != published.status:
            await self._write(job, status, self._versions[job.reference.uid])
            published.status = status
        self._report_failures(job, state, published)
        if ended and not published.ended:
            message = f"{counts[NodePhase.SUCCEEDED]} nodes succeeded and {counts[NodePhase.FAILED]} failed"
            reason = "Completed" if succeeded else "Failed"
            self._events.record(job.reference, reason, message, warning=not succeeded)
            JOBS.labels(job.reference.resource.kind, "succeeded" if succeeded else "failed").inc()
        published.ended = ended
        return changed

    def _report_failures(self, job: Job, state: JobState[S, P], published: PublishedStatus) -> None:
        """A node of a continuous job may recover and fail again. That failure is reported too."""
        failed = failed_rounds(state)
        published.failed = dict(published.failed.items() & failed.items())
        title = f"{job.reference.resource.kind} {job.reference.name}"
        for name, round_number in failed.items():
            if name not in published.failed:
                published.failed[name] = round_number
                reason = self._kind.public_reason(state.spec, state.nodes[name])
                self._presence.note_error(name, f"{title} failed: {reason}")
                if len(published.failed) <= _MAX_FAILURE_EVENTS:
                    self._events.record(job.reference, "NodeFailed", f"{name}: {reason}")

    async def update_ended(self, job: Job) -> None:
        """Keeps the conditions of an ended job in line with its spec, which may be edited at any time."""
        self.forget(job.reference.uid)
        edit = edit_after_end(job.reference.resource.kind, job.status, job.digest, job.generation)
        fields = self._standard_fields(job, job.status, job.status, edit)
        if job.status | fields == job.status or (self._conditions_pruned and "conditions" not in job.status):
            return
        # The fields are derived from the cached status, so they may land only on the cached version.
        if written := await self._write(job, fields):
            self._conditions_pruned = "conditions" not in written["status"]

    async def reject(self, job: Job, cause: str) -> None:
        """Fails a job that cannot start."""
        kind = job.reference.resource.kind
        remedy = "correct it" if self._kind.is_continuous(job) else f"delete the {kind} and apply it again"
        status = self._kind.invalid_status(f"{cause}; {remedy}")
        await self._write(
            job,
            status | self._standard_fields(job, status, job.status, None),
            self._versions[job.reference.uid],
        )
        self._events.record(job.reference, "Invalid", cause)
        JOBS.labels(kind, "invalid").inc()

    def forget(self, uid: str) -> None:
        self._versions.pop(uid, None)

    def _standard_fields(self, job: Job, status: Json, before: Json, edit: Readiness | None) -> Json:
        """The fields to merge into the status. After an `edit`, the digest stays that of the spec which ran."""
        if edit:
            self._events.record(job.reference, edit.reason, edit.message)
        readiness = edit or run_readiness(status, self._kind.outcome(status))
        conditions = set_readiness(before.get("conditions"), readiness, job.generation)
        fields: Json = {"observedGeneration": job.generation, "conditions": conditions}
        return fields if edit else fields | {DIGEST_FIELD: job.digest}

    async def _write(self, job: Job, status: Json, versions: VersionTracker | None = None) -> Json | None:
        resource, namespace, name, _ = job.reference
        return await write_status(
            self._api,
            resource,
            namespace,
            name,
            status,
            resource_version=job.version,
            versions=versions,
            mode="merge",
        )
