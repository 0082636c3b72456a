"""Tasks on a device: the work items that a node is sent, and the node's report.

A `Script` is shared by all the nodes that run it. Each of them also stores a small `Run` of its own, which
names the script, the stage to run, and the id of the store that it was sent to.
"""

from enum import StrEnum
from typing import Annotated, Any

import msgspec

from proto.compression import compress, decompress
from proto.json_struct import JsonStruct
from proto.limits import KIB, MIB
from proto.work.items import WORK_API_VERSION

SCRIPT_KIND = f"{WORK_API_VERSION}/Script"
RUN_KIND = f"{WORK_API_VERSION}/Run"

KEPT_OUTPUT_BYTES = 64 * KIB  # of each stream, on the node
REPORTED_OUTPUT_BYTES = 4 * KIB

# A device reports 4 KiB of each stream and three errors of 500 characters for a task, and 32 KiB of output in
# all. JSON can take six bytes for a character.
_MAX_TASKS = 1000  # as in a list of tasks
_MAX_TASK_BYTES = 64 * KIB
_MAX_ATTEMPTS = 32
_MAX_FAILURE_BYTES = MIB
_MAX_REPORT_CHARS = 2 * MIB
_ATTEMPT_CHARS = 100  # what an attempt's own memory counts as


class Script(JsonStruct, frozen=True):
    """The spec of a SCRIPT_KIND item. `tasks` are as the user wrote them, for `proto.tasklang.tasks.read_tasks`."""

    tasks: list[Any]
    vars: dict[str, Any] = msgspec.field(default_factory=dict)


class Run(JsonStruct, frozen=True):
    """The spec of a RUN_KIND item. Only `paused` changes during the item's life.

    `journal` names the node's record of the whole run, across stages. A stage that the journal shows as ended
    is reported again, and never run again. `timeout_seconds` limits this stage's running time, and 0 is no
    limit. The node enforces it, since it may be offline.
    """

    title: str  # for people, such as "Pipeline tidy"
    journal: str
    script: str  # the name of its SCRIPT_KIND item
    store: str
    stage: int = 0
    timeout_seconds: int = 0
    paused: bool = False


class TaskPhase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCESS = "Success"
    FAILED = "Failed"
    SKIPPED = "Skipped"
    IGNORED = "Ignored"


class Attempt(JsonStruct, frozen=True):
    """Times are by the device's clock, in Unix seconds, and only for display. `error` is empty on success."""

    started: float = 0.0
    ended: float | None = None
    error: str = ""


class TaskReport(JsonStruct, frozen=True):
    """`attempts` are the latest few of `restarts` + 1. The output is the tail of the last attempt's."""

    phase: TaskPhase
    restarts: int = 0
    attempts: Annotated[tuple[Attempt, ...], msgspec.Meta(max_length=_MAX_ATTEMPTS)] = ()
    stdout: str = ""
    stderr: str = ""
    rc: int | None = None
    rescued: bool = False  # it failed, and its block's rescue succeeded


class RunReport(JsonStruct, frozen=True):
    """All that has happened in this stage. `tasks` are by `Task.number`, and one that is absent is Pending.

    Once it has `ended`, an empty `failure` means success.
    """

    tasks: dict[int, TaskReport] = msgspec.field(default_factory=dict)
    ended: bool = False
    failure: str = ""
    untouched: bool = False  # the node refused the stage, and is certain that it never started it


class _ReportOutline(JsonStruct, frozen=True):
    """A `RunReport` whose parts are not decoded yet, since JSON tells a part's size only after it is built."""

    tasks: dict[Annotated[int, msgspec.Meta(ge=0, lt=_MAX_TASKS)], msgspec.Raw] = msgspec.field(
        default_factory=dict
    )
    ended: bool = False
    failure: msgspec.Raw = msgspec.Raw(b'""')
    untouched: bool = False


_outline_decoder = msgspec.json.Decoder(_ReportOutline)
_task_decoder = msgspec.json.Decoder(TaskReport)


def pack_report(report: RunReport) -> bytes:
    return compress(msgspec.json.encode(report))


def unpack_report(body: bytes) -> RunReport:
    """Raises ValueError."""
    try:
        outline = _outline_decoder.decode(decompress(body))
        tasks = _read_tasks(outline.tasks)
    except RecursionError:
        raise ValueError("the report is nested too deeply") from None
    if len(outline.failure) > _MAX_FAILURE_BYTES:
        raise ValueError("the report's failure is too long")
    return RunReport(tasks, outline.ended, msgspec.json.decode(outline.failure, type=str), outline.untouched)


def _read_tasks(encoded: dict[int, msgspec.Raw]) -> dict[int, TaskReport]:
    tasks, room_chars = {}, _MAX_REPORT_CHARS
    for number, text in encoded.items():
        if len(text) > _MAX_TASK_BYTES:
            raise ValueError(f"the report of a task is larger than {_MAX_TASK_BYTES // KIB} KiB")
        task = tasks[number] = _task_decoder.decode(text)
        room_chars -= len(task.stdout) + len(task.stderr)
        room_chars -= sum(_ATTEMPT_CHARS + len(attempt.error) for attempt in task.attempts)
        if room_chars < 0:
            raise ValueError("the report has too much text")
    return tasks
