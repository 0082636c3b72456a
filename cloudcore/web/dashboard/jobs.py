"""The views of pre-pull jobs and pipelines, from their statuses."""

from typing import NamedTuple

from cloudcore.kube.api import Json
from cloudcore.kube.resources import PIPELINES, PRE_PULL_JOBS, TASKS
from cloudcore.pipelines.board import UID_LABEL
from cloudcore.web.dashboard.picture import Picture, missing
from cloudcore.web.dashboard.watches import Look


class _PrePull(NamedTuple):
    summary: Json
    images: list[str]
    nodes: list[Json]


class _Pipeline(NamedTuple):
    summary: Json
    uid: str


class _Task(NamedTuple):
    number: int
    name: str
    reason: str
    results: dict[str, list[Json]]  # by node, the latest attempt first


def _summary(obj: Json, done: int, failed: int, total: int) -> Json:
    status = obj.get("status") or {}
    words = {"phase": status.get("phase") or "Pending", "reason": status.get("reason") or ""}
    return words | {
        "created": obj["metadata"]["creationTimestamp"],
        "done": done,
        "failed": failed,
        "total": total,
    }


def _parse_pre_pull(obj: Json) -> _PrePull:
    status, template = obj.get("status") or {}, (obj.get("spec") or {}).get("imagePrePullTemplate") or {}
    done, _, total = (status.get("done") or "0/0").partition("/")
    summary = _summary(obj, int(done), status.get("failed") or 0, int(total))
    return _PrePull(summary, template.get("images") or [], status.get("nodeStatus") or [])


def _parse_pipeline(obj: Json) -> _Pipeline:
    nodes = (obj.get("status") or {}).get("nodeResult") or {}
    succeeded, failed, total = (nodes.get(key, 0) for key in ("succeeded", "failed", "total"))
    return _Pipeline(_summary(obj, succeeded + failed, failed, total), obj["metadata"]["uid"])


def _parse_task(obj: Json) -> _Task:
    spec, status = obj["spec"], obj.get("status") or {}
    results: dict[str, list[Json]] = {}
    for condition in sorted(status.get("conditions") or (), key=lambda one: -one.get("attempt", 1)):
        for result in condition.get("hostResults") or ():
            results.setdefault(result["host"], []).append(result | {"attempt": condition.get("attempt", 1)})
    return _Task(spec["number"], spec.get("name") or spec.get("path", ""), status.get("reason", ""), results)


def pre_pulls(look: Look) -> Picture:
    return Picture(
        {}, {name: job.summary for (_, name), job in look.read(PRE_PULL_JOBS, _parse_pre_pull).items()}
    )


def pre_pull(look: Look, name: str) -> Picture:
    if (job := look.read(PRE_PULL_JOBS, _parse_pre_pull).get(("", name))) is None:
        return missing("pre-pull job", name)
    columns = [{"number": number, "name": image} for number, image in enumerate(job.images)]
    rows = {node["nodeName"]: _pull_row(node, job.images) for node in job.nodes}
    return Picture(job.summary | {"columns": columns}, rows)


def _pull_row(node: Json, images: list[str]) -> Json:
    """A status that was cut to fit has no images for a node, whose own phase then stands for each."""
    results = {one.get("image"): one for one in node.get("imageStatus") or ()}
    by_phase = {"Successful": "Pulled", "Failure": "Failed", "InProgress": "Running"}
    unreported = by_phase.get(node.get("phase", ""), "Pending")
    words = {"True": "Pulled", "False": "Failed"}
    found = [results.get(image, {}) for image in images]
    return {
        "cells": [words.get(one.get("status", ""), unreported) for one in found],
        "reasons": [one.get("reason", "") for one in found],
        "reason": node.get("reason", ""),
    }


def pipelines(look: Look) -> Picture:
    return Picture(
        {}, {name: one.summary for (_, name), one in look.read(PIPELINES, _parse_pipeline).items()}
    )


def pipeline(look: Look, name: str) -> Picture:
    if (found := look.read(PIPELINES, _parse_pipeline).get(("", name))) is None:
        return missing("pipeline", name)
    tasks = _tasks_of(look, found)
    columns = [{"number": task.number, "name": task.name} for task in tasks]
    nodes = {node for task in tasks for node in task.results}
    rows = {node: {"cells": [_word(task, node) for task in tasks]} for node in nodes}
    return Picture(found.summary | {"columns": columns}, rows)


def output(look: Look, name: str, number: str, node: str) -> Picture:
    if (found := look.read(PIPELINES, _parse_pipeline).get(("", name))) is None:
        return missing("pipeline", name)
    task = next((task for task in _tasks_of(look, found) if task.number == int(number)), None)
    return Picture({"attempts": task.results.get(node, []) if task else [], "reason": task and task.reason})


def _tasks_of(look: Look, pipeline: _Pipeline) -> list[_Task]:
    tasks = look.read(TASKS, _parse_task, labels=f"{UID_LABEL}={pipeline.uid}")
    return sorted(tasks.values(), key=lambda task: task.number)


def _word(task: _Task, node: str) -> str:
    if node not in task.results:
        return "Left out" if task.reason else "Pending"
    latest = task.results[node][0]
    return "Rescued" if latest.get("rescued") else str(latest.get("phase", "Pending"))
