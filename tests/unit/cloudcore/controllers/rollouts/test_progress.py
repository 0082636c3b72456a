"""Waves, soaks, timeouts and rollbacks, with a clock that the test moves."""

import pytest

from cloudcore.controllers.rollouts import transitions
from cloudcore.controllers.rollouts.spec import Wave
from cloudcore.controllers.rollouts.status import Outcome
from cloudcore.desired.staged import Version
from proto.items import make_item
from support.rollout_fleet import CANARY, PRICES, Fleet, pod


def test_a_wave_passes_only_after_its_pods_have_seen_the_change_and_soaked():
    fleet = Fleet("canary", "shop").edit().run(16)
    assert fleet.given() == {"canary": 2, "shop": 1}
    assert fleet.run(3).given() == {"canary": 2, "shop": 2}
    assert fleet.run(20).outcome is Outcome.COMPLETE
    assert (fleet.state.stable, fleet.state.nodes) == (2, {})


def test_a_released_edgecore_has_until_its_kubelets_next_sync_beyond_the_timeout():
    fleet = Fleet("canary", "shop")
    fleet.released.add("canary")
    assert fleet.edit().run(100).given() == {"canary": 2, "shop": 1}
    assert fleet.run(10).given() == {"canary": 2, "shop": 2}


def test_without_pods_the_disk_is_enough():
    fleet = Fleet("canary", "shop", with_pods=False, soak_seconds=0).edit()
    assert fleet.run(4).outcome is Outcome.COMPLETE


def test_a_pod_that_keeps_restarting_never_soaks_although_it_is_always_ready():
    fleet = Fleet("canary", "shop").edit()
    for restarts in range(6):
        fleet.pods["canary"] = [pod(restarts=restarts)]
        fleet.run(8)
    assert fleet.outcome is Outcome.ROLLED_BACK
    assert fleet.state.failures == {"canary": "not healthy within 30 s: pod first has restarted"}
    assert fleet.given() == {"canary": 1, "shop": 1}


def test_a_canary_that_breaks_during_a_later_wave_stops_the_rollout():
    fleet = Fleet("canary", "east", "west", waves=(CANARY, Wave(limit="2"))).edit().run(20)
    fleet.pods["canary"] = [pod(trouble="it crashed")]
    assert fleet.run(25).given() == {"canary": 2, "east": 2, "west": 1}
    assert fleet.run(20).given() == {"canary": 1, "east": 1, "west": 1}


def test_the_timeout_counts_only_while_the_node_is_online():
    fleet = Fleet("canary", "shop", timeout_seconds=200).edit()
    fleet.pods["canary"] = [pod(trouble="it is starting")]
    fleet.run(100).online["canary"] = False
    assert fleet.run(500).standing.waits_for == "all its nodes are offline (canary)"
    fleet.online["canary"] = True
    assert fleet.run(100).outcome is Outcome.PROGRESSING
    assert fleet.run(20).outcome is Outcome.ROLLED_BACK


def test_a_node_whose_cut_link_is_not_noticed_yet_does_not_time_out():
    fleet = Fleet("canary", "shop").edit()
    fleet.pods["canary"], fleet.silent = [pod(trouble="it is starting")], {"canary"}
    fleet.run(60).online["canary"] = False
    fleet.run(1).online["canary"], fleet.silent = True, set()
    fleet.run(20).pods["canary"] = [pod()]
    assert fleet.run(40).outcome is Outcome.COMPLETE


@pytest.mark.parametrize(("trouble", "given"), [("", 2), ("it crashed", 1)])
def test_a_node_whose_cut_link_is_not_noticed_yet_does_not_end_its_soak(trouble, given):
    """Once the link is back, its pods' status may come after its answer."""
    fleet = Fleet("canary", "shop", timeout_seconds=600).edit()
    fleet.silent = {"canary"}
    assert fleet.run(200).given() == {"canary": 2, "shop": 1}
    fleet.silent = set()
    fleet.run(4).pods["canary"] = [pod(trouble=trouble)]
    assert fleet.run(10).given() == {"canary": 2, "shop": given}


@pytest.mark.parametrize(
    ("needed", "cause"), [("", "the ConfigMap prices"), ("price", "the key price of the")]
)
def test_a_revision_fails_if_a_pod_could_not_start_with_it_and_that_pod_is_not_restarted(needed, cause):
    fleet = Fleet("canary", "shop", restarts_pods=True).edit()
    fleet.pods["canary"] = [pod(requires={(PRICES, needed)})]
    if needed:
        fleet.snapshots[2][PRICES] = Version.of(
            make_item(PRICES.kind, {"metadata": {"name": "prices", "uid": "u"}})
        )
    else:
        del fleet.snapshots[2][PRICES]
    assert fleet.run(20).deleted == []
    assert f"pod first needs {cause}" in fleet.run(20).state.failures["canary"]


def test_an_offline_canary_blocks_nobody_but_one_whose_state_is_unknown_does():
    fleet = Fleet("canary-1", "canary-2", "shop").edit()
    fleet.online["canary-2"] = None
    assert fleet.run(100).given()["shop"] == 1
    fleet.online["canary-2"] = False
    assert fleet.run(25).outcome is Outcome.COMPLETE
    assert fleet.given()["canary-2"] == 2


def test_an_offline_node_that_has_a_revision_that_was_given_up_is_counted_in_the_message():
    fleet = Fleet("canary", "shop").edit().run(2)
    fleet.online["canary"] = False
    transitions.abandon(fleet.state, 1)
    message = "revision 1 is stable: 1 of 2 nodes are healthy, 1 offline; nodes that are not back yet: 1"
    assert fleet.run(1).readiness() == ("Ready", "Complete", message)


def test_nothing_completes_while_the_broker_is_down():
    fleet = Fleet("canary", "shop").edit().run(20)
    fleet.online = dict.fromkeys(fleet.online, False)
    assert fleet.run(100).outcome is Outcome.PROGRESSING


def test_a_limit_takes_online_nodes_and_does_not_replace_those_that_the_revision_knocks_out():
    fleet = Fleet("a", "b", "c", "d", waves=(Wave(limit="25%"),))
    fleet.online["a"] = False
    assert fleet.edit().run(2).given() == {"a": 1, "b": 2, "c": 1, "d": 1}
    fleet.online |= {"a": True, "b": False}
    assert fleet.run(100).given() == {"a": 1, "b": 2, "c": 1, "d": 1}
    transitions.retry_failed(fleet.state, {"b"})
    assert fleet.run(2).given() == {"a": 2, "b": 2, "c": 1, "d": 1}


@pytest.mark.parametrize(
    ("waves", "sizes"),
    [
        ((CANARY, Wave(limit="25%"), Wave(limit="50%")), [2, 1, 2, 5]),
        ((CANARY, Wave(limit="1"), Wave(limit="100%")), [2, 0, 8, 0]),
        ((Wave(CANARY.selector, "50%"), CANARY), [1, 1, 8]),
    ],
)
def test_each_wave_counts_with_those_before_it(waves, sizes):
    fleet = Fleet("canary-1", "canary-2", *"abcdefgh", waves=waves, with_pods=False).edit().run(1)
    assert [list(fleet.standing.waves.values()).count(at + 1) for at in range(len(sizes))] == sizes
    assert fleet.run(60).outcome is Outcome.COMPLETE


def test_a_wave_whose_selector_matches_nothing_waits():
    fleet = Fleet("shop").edit().run(100)
    assert (fleet.given(), fleet.standing.waits_for) == (
        {"shop": 1},
        "its selector matches no node that holds the objects",
    )


@pytest.mark.parametrize(("failing", "outcome"), [(1, Outcome.COMPLETE), (2, Outcome.ROLLED_BACK)])
def test_the_tolerance_is_a_fraction_of_the_open_waves(failing, outcome):
    canaries = [f"canary-{number}" for number in range(4)]
    fleet = Fleet(*canaries, *"abcdefgh", tolerance="0.25")
    fleet.refusals = dict.fromkeys(canaries[:failing], "it lacks a label")
    assert fleet.edit().run(60).outcome is outcome
    assert len(fleet.state.failures) == failing
    if outcome is Outcome.COMPLETE:
        fleet.refusals.clear()
        assert fleet.run(10).state.failures == {}


def test_a_pause_on_failure_keeps_every_node_where_it_is():
    fleet = Fleet("canary", "shop", rolls_back=False).edit()
    fleet.pods["canary"] = [pod(trouble="it crashed")]
    fleet.run(40).pods["canary"] = [pod()]
    assert (fleet.run(100).state.halted, fleet.given()) == (True, {"canary": 2, "shop": 1})
    assert fleet.state.failure == "revision 2 is paused by failures"
    transitions.retry_failed(fleet.state, set())
    assert fleet.state.failure == ""
    assert fleet.run(25).outcome is Outcome.COMPLETE


def test_a_new_edit_starts_at_the_first_wave_and_a_rollback_takes_every_node_back():
    fleet = Fleet("canary", "east", "west", waves=(CANARY, Wave(limit="2"))).edit().run(20)
    assert fleet.edit("3").run(2).given() == {"canary": 3, "east": 2, "west": 1}
    fleet.refusals["canary"] = "too large"
    assert fleet.run(1).given() == {"canary": 1, "east": 1, "west": 1}


def test_the_window_holds_the_start_and_a_late_node_but_no_rollback():
    fleet = Fleet("canary", "late", window=object())
    fleet.online["late"], fleet.is_open = False, False
    assert fleet.edit().run(100).given() == {"canary": 1, "late": 1}
    fleet.is_open = True
    fleet.run(2).is_open = False
    assert fleet.run(30).outcome is Outcome.COMPLETE
    fleet.online["late"] = True
    assert fleet.run(100).given() == {"canary": 2, "late": 1}
    fleet.is_open = True
    assert fleet.edit("3").run(2).given() == {"canary": 3, "late": 2}
    fleet.refusals["canary"], fleet.is_open = "too large", False
    assert fleet.run(1).given() == {"canary": 2, "late": 2}


def test_the_old_pod_and_the_old_objects_stay_until_the_images_are_pulled():
    fleet = Fleet("canary", "shop").edit("2", "till:2").run(10)
    assert (fleet.state.nodes["canary"].pull.images, fleet.deleted, fleet.given()["canary"]) == (
        ("till:2",),
        [],
        1,
    )
    fleet.pulled["canary"] = ""
    assert (fleet.run(2).deleted, fleet.given()["canary"]) == ([("canary", "first")], 2)
    fleet.pods["canary"] = []
    assert fleet.run(17).state.wave == 1  # having no pod for a while is not being healthy
    fleet.pods["canary"] = [pod("second", "till:2")]
    assert (fleet.run(12).state.wave, fleet.deleted) == (2, [])


def test_one_failed_pull_is_tried_again_because_the_link_may_have_been_down():
    fleet = Fleet("canary", "shop").edit("1", "till:2").run(2)
    first = fleet.state.nodes["canary"].pull
    fleet.pulled["canary"] = "no route"
    assert fleet.run(1).state.nodes["canary"].pull != first
    assert fleet.run(1).state.failures == {"canary": "the pull failed: no route"}


def test_a_late_node_catches_up_during_the_next_revision_and_its_pod_is_replaced_once():
    fleet = Fleet("canary", "late")
    fleet.online["late"], fleet.pulled = False, {"canary": "", "late": ""}
    fleet.edit("1", "till:2").run(3).pods["canary"] = [pod("second", "till:2")]
    assert fleet.run(15).outcome is Outcome.COMPLETE
    fleet.online |= {"canary": False, "late": True}
    assert (fleet.edit("1", "till:3").run(10).deleted, fleet.given()["late"]) == ([("late", "first")], 2)
    fleet.pods["late"] = [pod("second", "till:3")]
    assert not fleet.state.may_run("late", "till", "till:3")
    assert (fleet.run(2).deleted, "late" in fleet.state.nodes) == ([], False)


def test_a_rollback_replaces_the_bad_pod_even_if_the_template_cannot_be_restored():
    fleet = Fleet("canary", "shop")
    fleet.pulled["canary"] = ""
    fleet.edit("1", "till:2").run(3).pods["canary"] = [pod("bad", "till:2", trouble="it crashed")]
    assert (fleet.run(40).outcome, fleet.deleted) == (Outcome.ROLLED_BACK, [("canary", "bad")])
    assert not fleet.state.may_run("canary", "till", "till:2")
    fleet.pods["canary"] = [pod("next", "till:2")]
    assert fleet.run(5).deleted == []
    fleet.live = 1
    assert fleet.run(1).deleted == [("canary", "next")]


def test_restart_pods_replaces_one_pod_of_a_controller_at_a_time_and_never_a_bare_pod():
    fleet = Fleet("canary", "shop", restarts_pods=True)
    one, two, bare = (
        pod(uid, controller=owner) for uid, owner in (("a", "ReplicaSet/x"), ("b", "ReplicaSet/x"), ("c", ""))
    )
    fleet.pods["canary"] = [one, two, bare]
    assert fleet.edit().run(2).deleted == [("canary", "a")]
    fleet.pods["canary"] = [one._replace(uid="new", trouble="it is starting"), two, bare]
    assert fleet.run(2).deleted == []
    fleet.pods["canary"][0] = one._replace(uid="new")
    assert fleet.run(1).deleted == [("canary", "b")]


def test_history_stays_bounded_although_each_revision_is_left_on_an_offline_node():
    fleet = Fleet(*(f"canary-{number}" for number in range(6)), with_pods=False)
    for name in fleet.online:
        fleet.online = {other: other == name for other in fleet.online}
        transitions.prune(fleet.edit(name).run(2).state, 3, [])
    assert [one.number for one in fleet.state.revisions] == [1, 6, 7]
    assert list(fleet.given().values()) == [1, 1, 1, 1, 6, 7]


@pytest.mark.parametrize(("was_down", "outcome"), [(True, Outcome.COMPLETE), (False, Outcome.ROLLED_BACK)])
def test_a_container_that_starts_after_the_change_has_seen_it(was_down, outcome):
    """It may have waited for the object, or crashed on the old one."""
    fleet, reader = Fleet("canary"), pod(mounts=set(), reads_at_start={PRICES})
    fleet.pods["canary"] = [reader._replace(trouble="it is not Ready", is_about_to_read=was_down)]
    fleet.edit().run(5).pods["canary"] = [reader]
    assert fleet.run(40).outcome is outcome
