"""The text of `cloudcore rollout status` and `history`, and what `wait` and `status` say of a rollout. No I/O."""

from collections.abc import Iterable, Iterator

from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.rollouts.status import COLLECTING, CONFLICT, NodeState, Phase, RolloutStatus
from cloudcore.kube.conditions import StandardCondition, find_condition
from cloudcore.summaries.job_status import NodeFailure
from cloudcore.summaries.node_row import NodeRow
from cloudcore.summaries.rollout import Rollout
from cloudcore.summaries.tables import table_lines
from cloudcore.summaries.wait_status import NOT_OBSERVED, WaitState, WaitStatus, plural

_MAX_NODES_NAMED = 3  # of each state in a wave


def reported_progress(rollout: Rollout) -> WaitStatus:
    """What the status says, which may be about objects that have changed since."""
    status, readiness = rollout.status, rollout.readiness
    if readiness is None or not rollout.has_seen_manifest:
        return NOT_OBSERVED
    state = WaitState.WAITING
    if readiness.type is StandardCondition.STALLED:
        state = WaitState.FAILED
    elif readiness.type is StandardCondition.READY and status.phase == Phase.COMPLETE:
        state = WaitState.DONE
    counts = f"{status.healthy} of {plural(status.nodes, 'node')} healthy" if status.nodes else ""
    counts += f", {status.failed} failed" if status.failed else ""
    counts += f", {status.offline} offline" if status.offline else ""
    if f"{status.healthy} of {status.nodes} " in readiness.message or status.phase == Phase.ROLLED_BACK:
        counts = ""
    failures = () if readiness.reason == COLLECTING else _failures(status)  # those are of the last revision
    return WaitStatus(state, readiness.message, status.healthy, status.nodes, "nodes", failures, counts)


def status_lines(rollout: Rollout, progress: WaitStatus) -> Iterator[str]:
    status, readiness = rollout.status, rollout.readiness
    facts = [("Name", "/".join(rollout.manifest.name)), ("Phase", status.phase or "none yet")]
    if status.revision:
        facts += [("Revision", str(status.revision)), ("Stable", str(status.stable_revision))]
        counts = f"{status.updated} updated, {status.healthy} healthy, {status.failed} failed"
        facts.append(("Nodes", f"{status.nodes} ({counts}, {status.offline} offline)"))
    if readiness:
        facts.append(("Message", readiness.message))
    if not readiness or progress.message != readiness.message:
        facts.append(("Not current", progress.message))
    if rollout.manifest.paused:
        facts.append(("Paused", "no further node starts until `cloudcore rollout resume`"))
    conflict = find_condition(rollout.manifest.status, CONFLICT).get("message", "")
    if conflict not in progress.message:
        facts.append((CONFLICT, conflict))
    yield from (f"{name + ':':<14}{text}" for name, text in facts)
    if status.waves:
        yield ""
        yield from table_lines([("WAVE", "OPEN", "NODES", "STATES"), *_wave_rows(status)])
    if status.truncated:
        yield "The status is too large to list every node, so the waves leave some out."
    failures = _failures(status)
    waits = sorted(status.causes.items() - set(failures))
    for heading, causes in (("Failures:", failures), ("Waiting for:", waits)):
        if causes:
            yield from ("", heading, *(f"  {node}: {cause}" for node, cause in causes))


def history_lines(status: RolloutStatus) -> list[str]:
    rows = [
        (
            f"{one.revision}{' (stable)' if one.revision == status.stable_revision else ''}",
            one.created_at,
            one.outcome,
            "; ".join(
                filter(
                    None,
                    [
                        ", ".join(one.changes),
                        one.message,
                        LinkBytes(one.bytes_moved, one.bytes_saved).words(),
                    ],
                )
            )
            or "-",
        )
        for one in status.history
    ]
    return table_lines([("REVISION", "CREATED", "OUTCOME", "CHANGES"), *rows])


def held_notices(rollouts: Iterable[Rollout], rows: Iterable[NodeRow]) -> Iterator[str]:
    """A held node has its whole desired state, so its row in `cloudcore status` says that it is in sync."""
    shown = {row.name for row in rows}
    for rollout in rollouts:
        if names := sorted(rollout.held_nodes() & shown):
            namespace, name = rollout.manifest.name
            others = f" and {len(names) - 1} more" if names[1:] else ""
            yield (
                f"{rollout.title} holds a change back from {names[0]}{others}: "
                f"see `cloudcore rollout status {name} -n {namespace}`."
            )


def _failures(status: RolloutStatus) -> tuple[NodeFailure, ...]:
    failed = (name for wave in status.waves for name in wave.nodes.get(NodeState.FAILED, ()))
    return tuple(
        NodeFailure(name, status.causes.get(name, "the status has no room for its cause")) for name in failed
    )


def _wave_rows(status: RolloutStatus) -> Iterator[tuple[str, ...]]:
    for number, wave in enumerate(status.waves, 1):
        states = [f"{len(names)} {state} ({_some(names)})" for state, names in wave.nodes.items() if names]
        count = sum(map(len, wave.nodes.values()))
        is_open = (
            "-"
            if status.revision == status.stable_revision or status.phase == Phase.ROLLED_BACK
            else "yes"
            if number <= status.wave
            else "no"
        )
        yield str(number), is_open, str(count), ", ".join(states) or "-"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NODES_NAMED] + ["..."] * (len(names) > _MAX_NODES_NAMED))
