import msgspec
import pytest

from cloudcore.controllers.jobs.schedule import (
    Availability,
    NodeBudget,
    adopt_clock,
    plan,
    set_delivery_paused,
)
from cloudcore.controllers.jobs.state import NodePhase
from support.job_states import prepull_state, start

OVER_LINK, DIRECT = NodeBudget("it is used", is_enforced=True), NodeBudget("it is used")


def step(state, now, presence, *, continuous=False, blocked=False, budgets=None):
    chosen = plan(
        state,
        lambda n: presence.get(n, Availability.ONLINE),
        now,
        continuous=continuous,
        blocked=blocked,
        budget_of=lambda n: (budgets or {}).get(n, NodeBudget()),
    ).dispatch
    for name in chosen:
        start(state.nodes[name], now)
    return chosen


def test_online_nodes_go_first_and_an_offline_one_does_not_count_towards_the_concurrency():
    state, away = prepull_state("abc", timeoutSeconds=60), {"a": Availability.OFFLINE}
    assert step(state, 10, away) == ["b"]
    assert step(state, 11, away) == []
    assert step(state, 12, away | {"b": Availability.UNSEEN}) == []
    away["b"] = Availability.OFFLINE
    assert step(state, 13, away) == ["c"]
    step(state, 69.9, away)
    assert not any(node.ended for node in state.nodes.values())
    step(state, 70, away)
    assert [node.timed_out for node in state.nodes.values()] == [True, True, False]


@pytest.mark.parametrize("is_continuous", [False, True], ids=["closed window", "continuous job"])
def test_an_offline_node_is_waited_for_without_end(is_continuous):
    state = prepull_state("a")
    for now in (10, 1e6):
        assert (
            step(state, now, {"a": Availability.OFFLINE}, continuous=is_continuous, blocked=not is_continuous)
            == []
        )
    assert step(state, 1e6, {}) == ["a"]


def test_a_deadline_that_passed_while_cloudcore_was_down_waits_for_the_outbox():
    state = prepull_state("a", timeoutSeconds=7)
    step(state, 10, {})
    for presence in (Availability.UNSEEN, Availability.RETURNING):
        step(state, 100, {"a": presence})
        assert state.nodes["a"].phase is NodePhase.RUNNING
    step(state, 100, {})
    assert state.nodes["a"].timed_out


@pytest.mark.parametrize("clock_step", [0, 5000, -5000])
def test_a_node_keeps_the_time_that_was_left_through_a_wait_for_its_budget_and_a_new_leader(clock_step):
    state = prepull_state("a", timeoutSeconds=60)
    step(state, 10_000, {})
    step(state, 10_040, {}, budgets={"a": OVER_LINK})
    state = msgspec.json.decode(msgspec.json.encode(state), type=type(state))
    now = 11_000 + clock_step
    adopt_clock(state, now, clock_step)
    step(state, now, {"a": Availability.OFFLINE}, budgets={"a": OVER_LINK})
    assert state.nodes["a"].reason == "waiting for its budget: it is used"
    step(state, now + 100, {})
    step(state, now + 119.9, {})
    assert (state.nodes["a"].phase, state.nodes["a"].reason) == (NodePhase.RUNNING, "")
    step(state, now + 120, {})
    assert state.nodes["a"].timed_out and not state.nodes["a"].waits_for_budget


def test_a_node_that_waits_for_its_budget_starts_last_and_holds_no_slot():
    state = prepull_state("abc")
    assert step(state, 1, {}, budgets={"a": OVER_LINK}) == ["b"]
    assert step(state, 2, {}, budgets={"a": OVER_LINK, "b": OVER_LINK}) == ["c"]
    state.nodes["c"].end(3, None)
    assert step(state, 3, {}, budgets={"a": OVER_LINK, "b": OVER_LINK}) == ["a"]


def test_a_node_that_pulls_directly_is_sent_nothing_until_its_budget_has_room():
    state = prepull_state("a", timeoutSeconds=60)
    for now, presence in ((1, {}), (2, {"a": Availability.OFFLINE}), (1000, {"a": Availability.OFFLINE})):
        assert step(state, now, presence, budgets={"a": DIRECT}) == []
    assert step(state, 1001, {}) == ["a"]


def test_a_pull_from_the_registry_that_has_begun_keeps_its_deadline_and_its_slot():
    state = prepull_state("ab", timeoutSeconds=60)
    assert step(state, 0, {}) == ["a"]
    assert step(state, 30, {}, budgets={"a": DIRECT}) == [] and state.nodes["a"].reason == ""
    step(state, 60, {}, budgets={"a": DIRECT})
    assert state.nodes["a"].timed_out


def test_a_deadline_that_is_stopped_restarts_too_when_delivery_resumes():
    state = prepull_state("a", timeoutSeconds=60)
    step(state, 0, {})
    step(state, 59, {}, budgets={"a": OVER_LINK})
    set_delivery_paused(state, True, 70)
    set_delivery_paused(state, False, 80)
    step(state, 100, {})
    step(state, 159, {})
    assert state.nodes["a"].phase is NodePhase.RUNNING
