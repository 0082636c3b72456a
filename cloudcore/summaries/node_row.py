"""A node's state and vitals, as the commands and the dashboard show them. It is the output of `status -o json`."""

from typing import Literal

from cloudcore.controllers.nodes.vitals import Vitals, as_of
from cloudcore.kube.node_budget import read_budget, read_wait
from cloudcore.summaries.delivery import KnownState, is_stale, known_state
from cloudcore.summaries.node_budget import BudgetUse, budget_use
from proto.json_struct import Json, JsonStruct

# `-o json` fixes these values. People see "in-step" as "in-sync".
NodeState = Literal["in-step", "pending", "failing", "offline", "unknown"]
STATES: tuple[NodeState, ...] = ("in-step", "pending", "failing", "offline", "unknown")


class NodeRow(JsonStruct, frozen=True, omit_defaults=False):
    name: str
    labels: dict[str, str]
    state: NodeState
    vitals: Vitals | None  # as stored in the node's Lease
    known: KnownState  # the part of the vitals that is still valid
    budget: BudgetUse | None = None


def _state(vitals: Vitals | None, known: KnownState, now: float) -> NodeState:
    if vitals is None or is_stale(vitals, now):
        return "unknown"
    if not vitals.connected:
        return "offline"
    if vitals.failing:
        return "failing"
    return "in-step" if known.is_in_sync else "pending"


def node_row(node: Json, vitals: Vitals | None, now: float) -> NodeRow:
    metadata, known = node["metadata"], known_state(vitals, now)
    current = as_of(vitals, now) if vitals else None
    budget = budget_use(read_budget(node), read_wait(node), current, now)
    return NodeRow(
        metadata["name"], metadata.get("labels") or {}, _state(vitals, known, now), current, known, budget
    )
