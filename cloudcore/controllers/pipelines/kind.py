"""The `JobKind` of Pipeline."""

from collections.abc import Iterator

from cloudcore.controllers.jobs.dispatch import WorkItem, item_key
from cloudcore.controllers.jobs.kind import Job, JobKind, JobWork
from cloudcore.controllers.jobs.options import JobOptions
from cloudcore.controllers.jobs.state import JobNode, NodePhase
from cloudcore.controllers.pipelines import results, status
from cloudcore.controllers.pipelines.results import PipelineState, TaskResults
from cloudcore.controllers.pipelines.spec import PipelineSpec, read_spec
from cloudcore.controllers.pipelines.task_writer import TaskWriter
from cloudcore.kube.resources import PIPELINES
from proto.items import Key
from proto.json_struct import Json
from proto.messages import Report
from proto.work.runs import RUN_KIND, SCRIPT_KIND, Run, unpack_report


class PipelineKind(JobKind[PipelineSpec, TaskResults]):
    resource = PIPELINES
    state_type = PipelineState
    work_kinds = frozenset({SCRIPT_KIND, RUN_KIND})
    once = True

    def __init__(self, task_writer: TaskWriter) -> None:
        self._task_writer = task_writer

    def outcome(self, current: Json, /) -> bool | None:
        return status.outcome(current)

    def read(self, job: Job) -> tuple[JobOptions, PipelineSpec]:
        return read_spec(job.spec, job.annotations)

    async def work(self, spec: PipelineSpec) -> JobWork:
        return JobWork((SCRIPT_KIND, spec.script))

    def work_items(self, job: Job, state: PipelineState, work: JobWork) -> list[WorkItem]:
        """A node keeps the script while it waits at a barrier, so that the script is sent only once."""
        uid, title = job.reference.uid, f"Pipeline {job.reference.name}"
        script, script_nodes, runs = Key(SCRIPT_KIND, "", uid), set(), []
        for name, node in state.nodes.items():
            if node.store and (
                not node.ended or (node.phase is NodePhase.SUCCEEDED and state.has_later_stage)
            ):
                script_nodes.add(name)
            if node.phase is NodePhase.RUNNING:
                run = Run(
                    title=title,
                    journal=uid,
                    script=script.name,
                    store=node.store,
                    stage=node.stage,
                    timeout_seconds=state.options.timeout_seconds,
                    paused=state.paused_at is not None,
                )
                runs.append(WorkItem(item_key(RUN_KIND, uid, node.round, name), run, {name}, script))
        return [WorkItem(script, state.spec.script, script_nodes), *runs]

    def apply_report(
        self, spec: PipelineSpec, node: JobNode[TaskResults], report: Report, now: float
    ) -> None:
        try:
            results.apply_report(spec, node, unpack_report(report.body), now)
        except ValueError:
            node.end(now, "the node's report cannot be read")

    def public_reason(self, spec: PipelineSpec, node: JobNode[TaskResults]) -> str:
        """A task's error can quote rendered values, so only the task's path is given."""
        failed = min(
            (number for number, result in (node.progress or {}).items() if result.is_fatal), default=None
        )
        return (
            node.reason
            if failed is None
            else f"{spec.summaries[failed].path} failed; see the Pipeline's status"
        )

    def smaller_states(self, state: PipelineState) -> Iterator[PipelineState]:
        return results.smaller_states(state)

    def status(self, state: PipelineState, blocked_by: str) -> Json:
        return status.pipeline_status(state, blocked_by)

    def invalid_status(self, cause: str) -> Json:
        return status.invalid_status(cause)

    async def publish(self, job: Job, state: PipelineState) -> bool:
        return await self._task_writer.publish(job.reference, state)

    async def abandon(self, job: Job) -> None:
        await self._task_writer.abandon(job.reference.uid)

    def forget(self, uid: str) -> None:
        self._task_writer.forget(uid)
