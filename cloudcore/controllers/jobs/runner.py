"""Drives one running job.

A reconcile applies the reports and the deadlines, chooses the nodes that start next, saves the state, and only
then changes the nodes' work items and the status. So a dispatch is saved before it is sent, a result before it
is shown, and an outcome before its work is withdrawn. A report that arrives meanwhile waits for the next one.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import msgspec

from cloudcore.controllers.jobs import schedule
from cloudcore.controllers.jobs.clock import StepDetectingClock
from cloudcore.controllers.jobs.dispatch import Dispatcher, read_item_name
from cloudcore.controllers.jobs.kind import Job, JobKind, JobWork
from cloudcore.controllers.jobs.options import InvalidJob, JobOptions, read_window
from cloudcore.controllers.jobs.schedule import Availability, NodeBudget, Plan
from cloudcore.controllers.jobs.state import JobState, NodePhase, P, S
from cloudcore.controllers.jobs.state_secret import JobStateSecrets
from cloudcore.controllers.jobs.status_writer import JobStatusWriter, PublishedStatus, failed_rounds
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.ha.presence import DevicePresence
from cloudcore.hub.pause import PauseState
from cloudcore.kube.errors import ApiError
from cloudcore.kube.server_clock import ServerClock
from kubetether.logs import printable
from proto.messages import Report
from proto.selectors import Selector

BATCH_SECONDS = 0.05  # changes within this time share one reconcile
NO_MATCHING_NODE = "labelSelector matches no edge node"

_OUTBOX_SECONDS = 4.0  # for a node that has just connected to send its reports
# Of one node. A report repeats the progress before it, but the last may be a bare failure, and during a
# handover an older one may follow.
_MAX_WAITING_REPORTS = 4
_STATUS_GAP_SECONDS = 0.5
_STATUS_GAP_SECONDS_PER_NODE = 0.001


@dataclass(frozen=True)
class JobContext(Generic[S, P]):
    """What the runners of one job kind share."""

    kind: JobKind[S, P]
    node_cache: NodeCache
    pause: PauseState
    presence: DevicePresence
    desired: DesiredState
    clock: StepDetectingClock
    server_clock: ServerClock
    store: JobStateSecrets[S, P]
    status_writer: JobStatusWriter[S, P]
    enqueue: Callable[[str, float], None]  # asks for a reconcile, by the job's UID and a delay in seconds


def selected_nodes(options: JobOptions, node_cache: NodeCache) -> list[str]:
    if options.selector is None:
        return list(options.node_names)
    selector = Selector.from_spec(options.selector)
    return sorted(name for name, node in node_cache.edges.items() if selector.matches(node.labels))


class JobRunner(Generic[S, P]):
    """For work that is safe to repeat. `RunOnceRunner` extends it for work that is not."""

    def __init__(self, context: JobContext[S, P], job: Job, state: JobState[S, P], work: JobWork) -> None:
        self._context = context
        self._kind = context.kind
        self._state = state
        self._work = work
        self._dispatcher = Dispatcher(context.desired, f"{job.reference.resource.kind} {job.reference.name}")
        self._waiting_reports: dict[str, deque[Report]] = {}  # by node, oldest first
        self._unsaved = False  # the state has a change that must be saved before it takes effect
        self._progressed = False  # it has unsaved progress, which can wait until the next status is due
        self._compared_digest = ""  # of the spec that `_edited` is about
        self._edited = False
        self._published = PublishedStatus()
        self._status_due_at = 0.0  # on the monotonic clock

    def start(self, job: Job) -> None:
        """For a state that was just made from this job."""
        self._unsaved, self._compared_digest = True, job.digest

    def resume(self, job: Job) -> None:
        """For a state that an earlier leader saved. Assigns its work again."""
        state = self._state
        self._unsaved = schedule.adopt_clock(state, *self._read_clocks())
        self._dispatcher.place(self._kind.work_items(job, state, self._work))
        self._published = PublishedStatus(failed=failed_rounds(state), ended=state.ended)

    def withdraw(self) -> None:
        self._dispatcher.withdraw()

    def waits_for(self, name: str) -> bool:
        return (node := self._state.nodes.get(name)) is not None and not node.ended

    def on_clock_step(self, step_seconds: float) -> None:
        schedule.shift_times(self._state, step_seconds)
        self._unsaved = True

    def add_report(self, name: str, report: Report) -> bool:
        """Keeps the report for the next reconcile. Returns False if it is about no current work of the node."""
        if accepted := self._accepts_report(name, report):
            self._waiting_reports.setdefault(name, deque(maxlen=_MAX_WAITING_REPORTS)).append(report)
        return accepted

    def _accepts_report(self, name: str, report: Report) -> bool:
        _, round_number = read_item_name(report.name)
        return (node := self._state.nodes.get(name)) is not None and round_number == str(node.round)

    def _apply_reports(self) -> None:
        """If one raises, those of the other nodes stay for the retry."""
        for name in list(self._waiting_reports):
            for report in self._waiting_reports.pop(name):
                if self._accepts_report(name, report):  # the node may have ended or started again since
                    self._apply_report(name, report)

    def _apply_report(self, name: str, report: Report) -> None:
        node, now = self._state.nodes[name], self._context.clock.now()
        phase_before, progress_before = node.phase, node.progress
        if not report.refusal:
            self._kind.apply_report(self._state.spec, node, report, now)
        elif node.phase is NodePhase.RUNNING:
            node.end(now, printable(report.refusal, 500))
        elif node.phase is NodePhase.SUCCEEDED and report.kind != self._work.running[0]:
            node.progress = None  # the node has refused the item that follows success in a continuous job
            node.end(now, printable(report.refusal, 500))
        self._unsaved |= node.phase is not phase_before
        self._progressed |= node.progress != progress_before

    def check_for_edit(self, job: Job) -> bool:
        """Returns whether the job's spec differs from the one that is running. The next status says so too."""
        if job.generation > 1 and job.digest != self._compared_digest:
            try:
                requested = self._kind.read(job._replace(annotations={}))
                self._edited = _canonical(requested) != _canonical((self._state.options, self._state.spec))
            except InvalidJob:
                self._edited = True
        self._compared_digest = job.digest
        return self._edited

    async def reconcile(self, job: Job) -> bool:
        """Returns whether the job has ended and its last status is written."""
        self._apply_reports()
        context, state, uid = self._context, self._state, job.reference.uid
        continuous, now = self._kind.is_continuous(job), context.clock.now()
        if continuous:
            self._unsaved |= schedule.set_nodes(state, selected_nodes(state.options, context.node_cache))
        elif not state.nodes:
            await context.status_writer.reject(job, NO_MATCHING_NODE)
            return True

        self._unsaved |= schedule.set_delivery_paused(state, context.pause.active, now)
        blocked_by = "delivery is paused" if state.delivery_paused else _blocked_by_window(job, now)
        plan = self._plan(job, now, blocked=bool(blocked_by))
        self._unsaved |= plan.changed
        if plan.dispatch:
            await self._dispatch(plan.dispatch)
            context.enqueue(uid, BATCH_SECONDS)

        items = self._kind.work_items(job, state, self._work)
        status_due = time.monotonic() >= self._status_due_at  # read once: the save depends on it too
        if self._unsaved or (self._progressed and status_due):
            await self._save(job)
        self._dispatcher.place(items)

        # A step of the clock during the save is not saved yet, and has asked for another reconcile.
        final = state.ended and not continuous and not self._unsaved
        wake_at = min(plan.wake_at, now - now % 60 + 60 if blocked_by else math.inf)
        if not (final or status_due):
            wake_at = min(wake_at, now + self._status_due_at - time.monotonic())
        elif (retry_seconds := await self._publish(job, blocked_by, final=final)) is not None:
            wake_at = now + retry_seconds
        elif final:
            return True
        if wake_at < math.inf:
            context.enqueue(uid, max(wake_at - context.clock.now(), BATCH_SECONDS))
        return False

    def _plan(self, job: Job, now: float, *, blocked: bool) -> Plan:
        continuous = self._kind.is_continuous(job)
        return schedule.plan(
            self._state,
            self._availability,
            now,
            continuous=continuous,
            blocked=blocked,
            budget_of=self._budget,
        )

    def _budget(self, name: str) -> NodeBudget:
        node = self._context.node_cache.edges.get(name)
        if not (node and node.budget_wait and self._kind.needs_budget):
            return NodeBudget()
        return NodeBudget(node.budget_wait, self._context.presence.pulls_over_link(name))

    def _availability(self, name: str) -> Availability:
        presence = self._context.presence
        if name not in self._context.node_cache.edges:
            return Availability.MISSING
        if (device := presence.devices.get(name)) is None:
            return Availability.UNSEEN if presence.is_unseen(name) else Availability.OFFLINE
        if not device.connected:
            return Availability.OFFLINE
        returning = time.monotonic() < device.first_seen_at + _OUTBOX_SECONDS
        return Availability.RETURNING if returning else Availability.ONLINE

    async def _dispatch(self, names: list[str]) -> None:
        """Marks these nodes as running. They get their items once that is saved."""
        work = await self._kind.work(self._state.spec)
        if not work.failure:
            self._work = work
        now = self._context.clock.now()
        for name in names:
            node = self._state.nodes[name]
            node.phase, node.since, node.round = NodePhase.RUNNING, now, node.round + 1
            node.stage = self._state.stage
            if node.waits_for_budget:
                node.spent_seconds = 0.0
            if work.failure:
                node.end(now, work.failure)
        self._unsaved = True

    async def _save(self, job: Job) -> None:
        _, self._state.clock_ahead_seconds = self._read_clocks()
        self._unsaved = self._progressed = False
        try:
            await self._context.store.save(job.reference, self._state, self._kind.smaller_states)
        except ApiError:
            self._unsaved = True
            raise

    def _read_clocks(self) -> tuple[float, float]:
        """Our time, and how far it is ahead of the API server's."""
        now = self._context.clock.now()
        return now, self._context.server_clock.seconds_behind(now)

    async def _publish(self, job: Job, blocked_by: str, *, final: bool) -> float | None:
        """Writes the status and returns None, or puts that off and returns the seconds until the next try."""
        await self._kind.publish(job, self._state)
        if await self._write_status(job, blocked_by):
            self._delay_next_status()
        return None

    async def _write_status(self, job: Job, blocked_by: str) -> bool:
        writer = self._context.status_writer
        return await writer.update_running(job, self._state, self._published, blocked_by, edited=self._edited)

    def _delay_next_status(self) -> None:
        gap_seconds = _STATUS_GAP_SECONDS + _STATUS_GAP_SECONDS_PER_NODE * len(self._state.nodes)
        self._status_due_at = time.monotonic() + gap_seconds


def _canonical(value: object) -> bytes:
    """Specs are compared in this form, because to Python `true` equals `1`."""
    return msgspec.json.encode(value, order="sorted")


def _blocked_by_window(job: Job, now: float) -> str:
    """Why the job's window lets no node start now. Empty if it is open, or there is none."""
    try:
        window = read_window(job.annotations)
    except InvalidJob as error:
        return f"no node can start: {error}"
    return f"waiting for the window {window.text}" if window and not window.is_open(now) else ""
