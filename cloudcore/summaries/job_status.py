"""Reads the status of a pre-pull job or a Pipeline into one form, for `cloudcore wait` and the dashboard. No I/O."""

from collections.abc import Callable
from typing import NamedTuple

from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.kube.resources import PIPELINES, PRE_PULL_JOBS, Resource
from proto.json_struct import Json


class NodeFailure(NamedTuple):
    where: str
    cause: str


class JobStatus(NamedTuple):
    phase: str
    reason: str
    succeeded: bool | None  # None until the job has ended
    finished_nodes: int  # including those that failed
    failed_nodes: int
    total_nodes: int
    failures: tuple[NodeFailure, ...]
    stage: str = ""  # of a Pipeline, such as "1/2"
    task_count: int = 0  # of a Pipeline
    link_bytes: LinkBytes = LinkBytes()  # of a pre-pull job


def _read_pre_pull(status: Json) -> JobStatus:
    phase, nodes = status.get("phase", ""), status.get("nodeStatus") or []
    failures = tuple(_pull_failure(node) for node in nodes if node.get("phase") == "Failure")
    if "done" in status:
        finished, total = map(int, status["done"].split("/"))
    else:  # KubeEdge's CRD has no field for the counts
        finished, total = sum(node.get("phase") in ("Successful", "Failure") for node in nodes), len(nodes)
    return JobStatus(
        phase=phase,
        reason=status.get("reason") or "",
        succeeded={"Completed": True, "Failure": False}.get(phase),
        finished_nodes=finished,
        failed_nodes=status.get("failed") or len(failures),
        total_nodes=total,
        failures=failures,
        link_bytes=LinkBytes.from_status(status),
    )


def _pull_failure(node: Json) -> NodeFailure:
    reason = node.get("reason", "")
    images = [image for image in node.get("imageStatus") or () if image.get("status") != "True"]
    causes = [f"{one['image']}: {one['reason']}" for one in images if one.get("reason", "") not in reason]
    return NodeFailure(node["nodeName"], "; ".join(filter(None, [reason, *causes])))


def _read_pipeline(status: Json) -> JobStatus:
    phase, nodes = status.get("phase", ""), status.get("nodeResult") or {}
    return JobStatus(
        phase=phase,
        reason=status.get("reason") or "",
        succeeded={"Succeed": True, "Failed": False}.get(phase),
        finished_nodes=nodes.get("succeeded", 0) + nodes.get("failed", 0),
        failed_nodes=nodes.get("failed", 0),
        total_nodes=nodes.get("total", 0),
        failures=tuple(
            NodeFailure(", task ".join(filter(None, [host["host"], task.get("task")])), task_error(host))
            for task in status.get("failedDetail") or ()
            for host in task.get("hosts") or ()
        ),
        stage=status.get("stage", "1"),
        task_count=(status.get("taskResult") or {}).get("total", 0),
    )


def task_error(result: Json) -> str:
    """The error of a task's result, and the last line of its standard error."""
    error = result.get("error") or result.get("message") or ""
    last = (result.get("stdErr") or result.get("stderr") or "").strip().rpartition("\n")[2]
    return error if last in error else f"{error}: {last}"


JOB_READERS: dict[Resource, Callable[[Json], JobStatus]] = {
    PRE_PULL_JOBS: _read_pre_pull,
    PIPELINES: _read_pipeline,
}


def read_job_status(resource: Resource, obj: Json) -> JobStatus:
    return JOB_READERS[resource](obj.get("status") or {})
