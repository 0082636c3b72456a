"""Nodes whose images wait for their budgets, and the bytes that a revision's pulls moved."""

from cloudcore.controllers.jobs.schedule import NodeBudget
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.rollouts.spec import Wave
from cloudcore.controllers.rollouts.status import Outcome
from cloudcore.kube.conditions import StandardCondition
from cloudcore.summaries.rollout_text import history_lines
from support.rollout_fleet import Fleet, pod

OVER_LINK, DIRECT = NodeBudget("it is used", is_enforced=True), NodeBudget("it is used")


def replace_pod(fleet, node, **fields):
    fleet.pulled[node] = ""
    fleet.run(3).pods[node] = [pod("second", "till:2", **fields)]


def test_a_pull_keeps_the_time_that_was_left_and_the_status_names_the_wait():
    fleet = Fleet("canary", "shop").edit("1", "till:2").run(21)
    fleet.budgets["canary"] = OVER_LINK
    assert fleet.run(500).status().causes == {"canary": "waiting for its budget: it is used"}
    assert "1 node waits for its budget (canary: it is used)" in fleet.readiness().message
    fleet.budgets.clear()
    assert (fleet.run(10).outcome, fleet.status().causes) == (Outcome.PROGRESSING, {})
    assert fleet.run(3).outcome is Outcome.ROLLED_BACK


def test_a_node_that_pulls_directly_is_sent_no_pull_until_there_is_room():
    fleet = Fleet("canary", "shop")
    fleet.budgets["canary"] = DIRECT
    assert fleet.edit("1", "till:2").run(100).state.nodes["canary"].pull is None
    assert "canary: it is used" in fleet.readiness().message
    fleet.budgets.clear()
    assert fleet.run(1).state.nodes["canary"].pull.images == ("till:2",)


def test_a_pull_from_the_registry_that_has_begun_keeps_its_timeout():
    fleet = Fleet("canary", "shop").edit("1", "till:2").run(3)
    fleet.budgets["canary"] = DIRECT
    assert fleet.run(35).outcome is Outcome.ROLLED_BACK


def test_a_kubelet_that_pulls_from_the_registry_keeps_the_timeout():
    fleet = Fleet("canary", "shop").edit("1", "till:2")
    replace_pod(fleet, "canary", trouble="ImagePullBackOff", may_wait_for_image=True)
    fleet.budgets["canary"] = DIRECT
    assert fleet.run(35).outcome is Outcome.ROLLED_BACK


def test_a_change_without_an_image_does_not_wait_for_the_budget():
    fleet = Fleet("canary", "shop")
    fleet.budgets = {"canary": DIRECT, "shop": OVER_LINK}
    assert fleet.edit().run(40).outcome is Outcome.COMPLETE


def test_the_timeout_stops_only_while_a_pod_waits_for_its_image():
    fleet = Fleet("canary", "shop").edit("1", "till:2")
    replace_pod(fleet, "canary", trouble="ImagePullBackOff", may_wait_for_image=True)
    fleet.budgets["canary"] = OVER_LINK
    assert fleet.run(500).outcome is Outcome.PROGRESSING
    fleet.pods["canary"] = [pod("second", "till:2", trouble="it crashed")]
    assert fleet.run(35).outcome is Outcome.ROLLED_BACK


def test_a_waiting_node_holds_back_no_wave_but_the_end_of_the_revision():
    fleet = Fleet("canary", "canary-2", "shop")
    fleet.budgets["canary-2"], fleet.link_bytes = OVER_LINK, LinkBytes(1024, 1 << 20)
    replace_pod(fleet.edit("1", "till:2"), "canary")
    assert fleet.run(20).state.wave == 2
    replace_pod(fleet, "shop")
    assert fleet.run(100).readiness().type is StandardCondition.RECONCILING
    assert fleet.standing.waits_for == "1 node waits for its budget (canary-2: it is used)"
    fleet.budgets.clear()
    replace_pod(fleet, "canary-2")
    assert fleet.run(20).outcome is Outcome.COMPLETE
    assert history_lines(fleet.status())[-1].endswith("3.0 KiB moved over the link, 3.0 MiB saved")


def test_a_wave_with_a_limit_prefers_a_node_with_room():
    fleet = Fleet("a", "b", waves=(Wave(limit="1"),))
    fleet.budgets["a"] = OVER_LINK
    assert fleet.edit("1", "till:2").run(1).state.waves == {"b": 1}


def test_a_late_node_that_waits_keeps_a_complete_rollout_from_being_ready():
    fleet = Fleet("canary", "late")
    fleet.online["late"] = False
    replace_pod(fleet.edit("1", "till:2"), "canary")
    assert fleet.run(20).readiness().type is StandardCondition.READY
    fleet.online["late"], fleet.budgets["late"] = True, OVER_LINK
    assert fleet.run(100).readiness().reason == "WaitingForBudget"
