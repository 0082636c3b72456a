"""The controller of one job kind: starts, restores and ends its jobs. A `JobRunner` drives each running job."""

import asyncio
import logging
from typing import Generic

from cloudcore.controllers.jobs import schedule
from cloudcore.controllers.jobs.budget_waits import budget_wait_changed
from cloudcore.controllers.jobs.clock import StepDetectingClock
from cloudcore.controllers.jobs.conditions import spec_digest
from cloudcore.controllers.jobs.controller import WorkController
from cloudcore.controllers.jobs.dispatch import read_item_name
from cloudcore.controllers.jobs.kind import Job, JobKind
from cloudcore.controllers.jobs.options import InvalidJob, check_annotations
from cloudcore.controllers.jobs.run_once import RunOnceRunner
from cloudcore.controllers.jobs.runner import (
    BATCH_SECONDS,
    NO_MATCHING_NODE,
    JobContext,
    JobRunner,
    selected_nodes,
)
from cloudcore.controllers.jobs.state import JobState, P, S
from cloudcore.controllers.jobs.state_secret import JobStateSecrets
from cloudcore.controllers.jobs.status_writer import STATUS_SUMMARY, JobStatusWriter
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.ha.presence import DevicePresence
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder, ObjectReference
from kubetether.backoff import Backoff
from kubetether.logs import WarnOnce
from proto.json_struct import Json
from proto.messages import Report

log = logging.getLogger(__name__)

_START_SECONDS = 0.2  # lets a label that was set just before the job reach our cache
_STATE_LOST = (
    "the job's saved state is missing or damaged, so it is unknown what has run, and nothing more was started"
)


class JobEngine(WorkController[Job], Generic[S, P]):
    """The queue's keys are the UIDs of jobs."""

    def __init__(
        self,
        kind: JobKind[S, P],
        api: Api,
        nodes: NodeCache,
        pause: PauseState,
        presence: DevicePresence,
        desired: DesiredState,
        events: EventRecorder,
        namespace: str,
    ) -> None:
        super().__init__(api, kind.resource, kind.work_kinds, nodes, desired, events)
        self._kind = kind
        self._pause = pause
        self._events = events
        self._clock = StepDetectingClock(self._on_clock_step)
        self._store = JobStateSecrets(api, namespace, kind.resource, kind.state_type)
        self._status_writer = JobStatusWriter(kind, api, presence, events)
        self._context = JobContext(
            kind,
            nodes,
            pause,
            presence,
            desired,
            self._clock,
            api.clock,
            self._store,
            self._status_writer,
            self._queue.add,
        )
        self._jobs: dict[str, Job] = {}  # by UID, as are the next two
        self._runners: dict[str, JobRunner[S, P]] = {}
        self._ended: dict[str, Job] = {}  # as they were when we ended them, which the cache may not show yet

    def _parse(self, obj: Json) -> Job:
        metadata = obj["metadata"]
        spec, status = obj.get("spec") or {}, obj.get("status") or {}
        return Job(
            ObjectReference(self._kind.resource, "", metadata["name"], metadata["uid"]),
            metadata.get("annotations") or {},
            spec,
            ended=self._kind.outcome(status) is not None,
            started="phase" in status,  # the CRD's default status has none
            deleting="deletionTimestamp" in metadata,
            generation=metadata["generation"],
            digest=spec_digest(spec),
            status={name: status[name] for name in STATUS_SUMMARY if name in status},
            version=metadata["resourceVersion"],
        )

    def _on_object(self, old: Job | None, new: Job | None) -> None:
        if old and not (new and new.reference == old.reference):
            del self._jobs[old.reference.uid]
            self._queue.add(old.reference.uid)
        if new and new != old:
            self._jobs[new.reference.uid] = new
            self._queue.add(new.reference.uid, _START_SECONDS)

    def on_device(self, node: str) -> None:
        for uid, runner in self._runners.items():
            if runner.waits_for(node):
                self._queue.add(uid, BATCH_SECONDS)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if not (old and new and (old.labels, old.fingerprint) == (new.labels, new.fingerprint)):
            for uid in self._runners:
                self._queue.add(uid, _START_SECONDS)
        elif budget_wait_changed(old, new):
            self.on_device(new.name)

    def on_pause(self) -> None:
        for uid in {*self._jobs, *self._store.saved}:
            self._queue.add(uid)

    def _on_clock_step(self, step_seconds: float) -> None:
        for uid, runner in self._runners.items():
            runner.on_clock_step(step_seconds)
            self._queue.add(uid)

    def _apply_report(self, node: str, report: Report) -> None:
        uid, _ = read_item_name(report.name)
        if (runner := self._runners.get(uid)) and runner.add_report(node, report):
            self._queue.add(uid, BATCH_SECONDS)

    async def _restore(self) -> None:
        backoff, warning = Backoff(0.2, 2.0), WarnOnce(log)
        while True:
            try:
                for uid, state in (await self._store.load()).items():
                    self._queue.add(uid)
                    job = self._jobs.get(uid)
                    if job and state and uid not in self._runners and not self._is_stale(job, state):
                        (await self._add_runner(job, state)).resume(job)
                return
            except ApiError as error:
                warning.report(f"cannot read the state of {self._kind.resource}: {error.message}")
                if error.status == 403:
                    self.loaded.set()
                await asyncio.sleep(backoff.next())

    def _is_stale(self, job: Job, state: JobState[S, P]) -> bool:
        """Whether the job ended after this state was saved, as when a deposed leader's first save lands late."""
        return job.ended and not state.ended and not self._kind.is_continuous(job)

    async def _add_runner(self, job: Job, state: JobState[S, P]) -> JobRunner[S, P]:
        runner_type = RunOnceRunner if self._kind.once else JobRunner
        runner = runner_type(self._context, job, state, await self._kind.work(state.spec))
        self._runners[job.reference.uid] = runner
        return runner

    async def _reconcile(self, uid: str) -> None:
        job, runner = self._jobs.get(uid), self._runners.get(uid)
        if self._pause.active and not runner:
            return  # its Nodes, or its state, may not be restored yet
        if job is None or job.deleting:
            self._remove_runner(uid)
            self._ended.pop(uid, None)
            self._status_writer.forget(uid)
            await self._discard_state(uid)
            return

        continuous = self._kind.is_continuous(job)
        if runner and runner.check_for_edit(job) and continuous:  # it starts again with the new spec
            if self._pause.active:
                return
            self._runners.pop(uid).withdraw()
            runner = None
        if not runner and self._should_start(job):
            runner = await self._start(job)
        if runner:
            if not await runner.reconcile(job):
                return
            self._remove_runner(uid)
            self._ended[uid] = job
        await self._discard_state(uid)
        if job.ended and not runner and not continuous:
            await self._status_writer.update_ended(job)

    def _should_start(self, job: Job) -> bool:
        ended = self._ended.get(job.reference.uid)
        if self._kind.is_continuous(job):  # a job that has ended starts again when it is made continuous
            return ended is None or not ended.has_same_request(job)
        return ended is None and not job.ended

    async def _start(self, job: Job) -> JobRunner[S, P] | None:
        """Returns None if the job was rejected."""
        uid = job.reference.uid
        try:
            if self._kind.once and (job.started or uid in self._store.saved):
                await self._kind.abandon(job)
                raise InvalidJob(_STATE_LOST)
            state = self._new_state(job)
        except InvalidJob as error:
            await self._status_writer.reject(job, str(error))
            self._ended[uid] = job
            return None
        runner = await self._add_runner(job, state)
        runner.start(job)
        self._ended.pop(uid, None)
        self._events.record(job.reference, "Started", f"started on {len(state.nodes)} nodes", warning=False)
        return runner

    def _new_state(self, job: Job) -> JobState[S, P]:
        """Raises InvalidJob."""
        check_annotations(job.annotations)
        options, spec = self._kind.read(job)
        now = self._clock.now()
        # An item's name has its round in it, and a node may still hold an item from an earlier start of this job.
        state = self._kind.state_type(options, spec, now, first_round=int(now * 1000))
        schedule.set_nodes(state, selected_nodes(options, self._nodes))
        if not state.nodes and not self._kind.is_continuous(job):
            raise InvalidJob(NO_MATCHING_NODE)
        return state

    def _remove_runner(self, uid: str) -> None:
        if runner := self._runners.pop(uid, None):
            runner.withdraw()
            self._kind.forget(uid)

    async def _discard_state(self, uid: str) -> None:
        if uid in self._store.saved and not self._pause.active:
            await self._store.discard(uid)
