"""The transitions of each node, and of the whole job, through KubeEdge's pre-pull state machine."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cloudcore.controllers.jobs.state import JobNode, NodePhase
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from kubetether.logs import printable
from proto.work.prepull import (
    MAX_REASON_LENGTH,
    ImageResult,
    PullAction,
    PullEvent,
    PullReport,
    PullState,
    advance,
)


class Transition(msgspec.Struct, frozen=True, array_like=True):
    event: str
    action: str
    reason: str
    at: float


class PullProgress(msgspec.Struct, frozen=True):
    """What the node has reported, without the transitions that the state machine does not allow. It is stored."""

    transitions: list[Transition] = msgspec.field(default_factory=list, name="moves")
    images: list[ImageResult] = []


class StateHistory(NamedTuple):
    state: PullState
    transitions: list[Transition]


def _replay(transitions: Iterable[Transition]) -> StateHistory:
    state, taken = PullState.INIT, []
    for transition in transitions:
        if after := advance(state, transition.event, transition.action):
            state = after
            taken.append(transition)
    return StateHistory(state, taken)


_DISPATCH = (PullEvent.INIT, PullAction.SUCCESS, "")
_NEXT_EVENT = {
    PullState.INIT: PullEvent.INIT,
    PullState.CHECKING: PullEvent.CHECK,
    PullState.PULLING: PullEvent.PULL,
}


def apply_report(node: JobNode[PullProgress], report: PullReport, image_count: int, now: float) -> None:
    if node.phase is not NodePhase.RUNNING:
        return
    progress = node.progress or PullProgress([Transition(*_DISPATCH, node.since or now)])
    reported = (
        Transition(step.event, step.action, printable(step.reason, MAX_REASON_LENGTH), now)
        for step in report.steps
        if step.event in (PullEvent.CHECK, PullEvent.PULL)  # only cloudcore may cause the other events
    )
    state, transitions = _replay([*progress.transitions, *reported])
    added = () if state is PullState.CHECKING else report.images[len(progress.images) : image_count]
    images = [replace(image, reason=printable(image.reason, MAX_REASON_LENGTH)) for image in added]
    node.progress = PullProgress(transitions, progress.images + images)
    node.moved_bytes, node.saved_bytes = LinkBytes.total(node.progress.images)
    if state in (PullState.SUCCESSFUL, PullState.FAILED):
        node.end(now, transitions[-1].reason if state is PullState.FAILED else None)


def node_history(node: JobNode[PullProgress]) -> StateHistory:
    """The transitions that the node reported, and those that cloudcore adds: its dispatch, and any unreported end."""
    at = node.since or 0.0
    if node.progress:
        transitions = node.progress.transitions
    elif node.phase is NodePhase.SUCCEEDED:  # its progress was dropped to fit the saved state
        transitions = [Transition(event, PullAction.SUCCESS, "", at) for event in _NEXT_EVENT.values()]
    else:
        transitions = [Transition(*_DISPATCH, at)] if node.phase is NodePhase.RUNNING else []
    history = _replay(transitions)
    if node.phase is NodePhase.FAILED and history.state is not PullState.FAILED:
        event = PullEvent.TIME_OUT if node.timed_out else _NEXT_EVENT[history.state]
        return _replay([*transitions, Transition(event, PullAction.FAILURE, node.reason, at)])
    return history


def job_history(nodes: list[StateHistory], started_at: float, outcome: bool | None) -> StateHistory:
    """A job is pulling once any node is. `outcome` is None until every node has ended."""
    transitions = [Transition(*_DISPATCH, started_at)]
    checked = [
        m.at
        for node in nodes
        for m in node.transitions
        if (m.event, m.action) == (PullEvent.CHECK, PullAction.SUCCESS)
    ]
    ended_at = max((node.transitions[-1].at for node in nodes if node.transitions), default=started_at)
    if checked or outcome:
        transitions.append(
            Transition(PullEvent.CHECK, PullAction.SUCCESS, "", min(checked, default=ended_at))
        )
    if outcome:
        transitions.append(Transition(PullEvent.PULL, PullAction.SUCCESS, "", ended_at))
    elif outcome is not None:
        causes = {node.transitions[-1].event for node in nodes if node.state is PullState.FAILED}
        event = (
            PullEvent.TIME_OUT
            if causes == {PullEvent.TIME_OUT}
            else PullEvent.PULL
            if checked
            else PullEvent.CHECK
        )
        transitions.append(Transition(event, PullAction.FAILURE, "", ended_at))
    return _replay(transitions)
