"""Which version of an object each node holds. The nodes run no pods, so only a request can roll a revision back."""

import base64
import json
import random

import pytest

from lab import manifests
from lab.waiting import until, until_equal
from proto.limits import KIB
from support.device_status import chiller_kind, quick_rule, wait_owns, wait_reading, write
from support.ha_checks import SYSTEM_NAMESPACE
from support.rollouts import (
    CANARY,
    LONG_SOAK,
    SYNCED,
    Watcher,
    add_fleet,
    add_prices,
    create_rollout,
    edit_spec,
    own_secrets,
    price_on,
    request,
    set_price,
    stage,
    status_of,
    wait_prices,
    wait_rollout,
)
from support.sync_checks import rule, wait_event, wait_status


@pytest.fixture(scope="module")
def site(module_site):
    add_fleet(module_site, "east", "west")
    return module_site


@pytest.fixture
def edges(site):
    return [site.edges[name] for name in ("canary", "east", "west")]


def test_an_edit_stays_at_the_canary_and_a_new_edit_starts_again(site, edges):
    canary, east, west = edges
    stage(site, "tea", waves=[CANARY, {"limit": 2}])
    with Watcher(east, "ConfigMap") as in_east, Watcher(west, "ConfigMap") as in_west:
        set_price(site.api, "tea", "2")
        status = wait_rollout(site.api, "tea", phase="Progressing", revision=2, wave=1, updated=1, healthy=1)
        assert [wave["nodes"] for wave in status["waves"]] == [
            {"Healthy": ["canary"]},
            {"Waiting": ["east"]},
            {"Waiting": ["west"]},
        ]
        assert [price_on(edge, "tea") for edge in edges] == ["2", "1", "1"]
        synced = wait_status(site, "all", nodesInSync=1, laggingNodes=["east", "west"])
        assert "held at revision 1" in synced["message"]

        set_price(site.api, "tea", "3")
        wait_rollout(site.api, "tea", revision=3, stableRevision=1, wave=1, updated=1)
        edit_spec(site.api, "tea", soakSeconds=0)
        status = wait_rollout(
            site.api, "tea", phase="Complete", stableRevision=3, healthy=3, reason="Complete"
        )
    assert in_east.prices("tea") == in_west.prices("tea") == ["1", "3"]
    assert price_on(canary, "tea") == "3"
    assert [one["outcome"] for one in status["history"]] == ["Complete", "Superseded", "Complete"]
    wait_status(site, "all", nodesInSync=3)


def test_one_apply_is_one_revision_with_its_creations_deletions_and_lost_labels(site, edges):
    canary, east, _ = edges
    for name in ("edited", "deleted", "unlabelled"):
        add_prices(site, name, app="till")
    pinned = site.api.create(manifests.config_map("pinned", {"price": "1"}, {"app": "till"}))
    for edge in (canary, east):
        site.api.create(manifests.pin(edge.name, pinned))
    wait_prices("pinned", {canary: "1", east: "1"})
    selected = rule("ConfigMap", selector={"matchLabels": {"app": "till"}})
    create_rollout(site.api, "till", selected, waves=[CANARY], soakSeconds=LONG_SOAK)
    names = ("edited", "deleted", "unlabelled", "pinned", "created")

    def prices(edge):
        return [price_on(edge, name) for name in names]

    before, after = ["1", "1", "1", "1", None], ["2", None, None, None, "2"]
    with Watcher(east, "ConfigMap") as watcher:
        set_price(site.api, "edited", "2")
        site.api.delete("ConfigMap", "deleted")
        site.api.delete("ConfigMap", "pinned")
        site.api.patch("ConfigMap", "unlabelled", {"metadata": {"labels": None}, "data": {"price": "2"}})
        site.api.create(manifests.config_map("created", {"price": "2"}, SYNCED | {"app": "till"}))
        status = wait_rollout(site.api, "till", revision=2, updated=1)
        assert prices(canary) == after
        assert len(status["history"][1]["changes"]) == len(names)

        request(site.api, "till", "undo")
        until_equal(lambda: prices(canary), before, "the canary to be back")
    assert [watcher.prices(name) for name in names] == [["1"], ["1"], ["1"], ["1"], []]

    edit_spec(site.api, "till", soakSeconds=0)
    request(site.api, "till", "resume")
    wait_rollout(site.api, "till", phase="Complete", revision=2)
    until_equal(lambda: [prices(canary), prices(east)], [after, after], "the revision")
    until_equal(
        lambda: [one["name"] for one in status_of(site.api, "till")["objects"]],
        ["created", "edited"],
        "the objects",
    )


def test_a_revision_that_was_rolled_back_is_not_tried_again_when_it_is_applied_again(site, edges):
    stage(site, "jam")
    set_price(site.api, "jam", "bad")
    wait_rollout(site.api, "jam", revision=2, updated=1)
    request(site.api, "jam", "undo")
    wait_prices("jam", dict.fromkeys(edges, "1"))
    with Watcher(edges[0], "ConfigMap") as watcher:
        site.api.delete("ConfigMap", "jam")
        site.api.create(manifests.config_map("jam", {"price": "bad"}, SYNCED))
        assert not request(site.api, "jam", "undo")["accepted"]  # the answer follows a read of the objects
        wait_rollout(site.api, "jam", phase="RolledBack", revision=2, reason="RolledBack")
        set_price(site.api, "jam", "1")
        wait_rollout(site.api, "jam", phase="Complete", revision=1, reason="Complete")
        set_price(site.api, "jam", "bad")
        wait_rollout(site.api, "jam", phase="RolledBack", revision=2, reason="RolledBack")
    assert set(watcher.prices("jam")) - {None} == {"1"}
    site.api.delete("EdgeRollout", "jam")


def test_history_is_bounded_and_kept_only_in_secrets_and_undo_restores_from_it(site, edges):
    def password(edge):
        return base64.b64decode(edge.api.get("Secret", "login")["data"]["password"]).decode()

    site.api.create(manifests.secret("login", {"password": "first-pass"}, SYNCED))
    create_rollout(site.api, "login", rule("secrets", names=["login"]), soakSeconds=0, revisionHistoryLimit=2)
    for revision, text in ((2, "second-pass"), (3, "third-pass")):
        site.api.patch("Secret", "login", {"stringData": {"password": text}})
        status = wait_rollout(site.api, "login", phase="Complete", revision=revision)
    assert [one["revision"] for one in status["history"]] == [2, 3]
    until_equal(lambda: len(own_secrets(site, "login")), 3, "the state and two snapshots")
    public = json.dumps([site.api.get("EdgeRollout", "login"), site.api.list("Event")])
    assert "-pass" not in public
    assert base64.b64encode(b"third-pass").decode() not in public

    assert "the choices are 2" in request(site.api, "login", "undo", 1)["message"]
    assert request(site.api, "login", "undo")["accepted"]
    until_equal(lambda: list(map(password, edges)), ["second-pass"] * 3, "the earlier Secret")
    wait_rollout(site.api, "login", phase="RolledBack", revision=3, stableRevision=2)
    site.api.delete("EdgeRollout", "login")


def test_a_second_rollout_is_a_condition_and_a_deletion_releases_the_latest_version(site, edges):
    canary, east, west = edges
    first = stage(site, "milk")
    site.api.create(manifests.edge_rollout("also-milk", rule("cm", names=["milk"]), soakSeconds=0))
    assert "EdgeRollout" in wait_rollout(site.api, "also-milk", reason="Conflict")["message"]
    set_price(site.api, "milk", "2")
    wait_rollout(site.api, "milk", revision=2, updated=1)
    assert manifests.condition(site.api.get("EdgeRollout", "milk"), "Conflict")["status"] == "True"
    assert [price_on(edge, "milk") for edge in edges] == ["2", "1", "1"]

    site.api.delete("EdgeRollout", "milk")
    assert "latest version" in wait_event(site, first, "Released")
    wait_prices("milk", {canary: "2", east: "2", west: "2"})
    wait_rollout(site.api, "also-milk", reason="Complete", revision=1)
    until_equal(lambda: own_secrets(site, "milk"), [], "its Secrets to go")


def test_a_mistyped_spec_releases_nothing_and_a_new_entry_is_no_revision(site, edges):
    stage(site, "oil")
    add_prices(site, "salt")
    set_price(site.api, "oil", "2")
    wait_rollout(site.api, "oil", revision=2, updated=1)
    with Watcher(edges[1], "ConfigMap") as watcher:
        edit_spec(site.api, "oil", resources=[rule("ConfgMap", names=["oil"])])
        wait_rollout(site.api, "oil", reason="UnknownKind", phase="Paused")
        edit_spec(
            site.api, "oil", resources=[rule("ConfigMap", names=["oil"]), rule("Deployment", "apps/v1")]
        )
        assert "use a DaemonSet" in wait_rollout(site.api, "oil", reason="UnsupportedKind")["message"]
        for typo in ({"names": ["oyl"]}, {"selector": {"matchLabels": {"app": "oyl"}}}):
            edit_spec(site.api, "oil", resources=[rule("ConfigMap", **typo)])
            status = wait_rollout(site.api, "oil", reason="NothingSelected")
            assert "no longer selects the ConfigMap oil" in status["message"]
        edit_spec(site.api, "oil", resources=[rule("ConfigMap", names=["oil", "salt"])])
        until_equal(lambda: len(status_of(site.api, "oil")["objects"]), 2, "both objects")
        wait_rollout(site.api, "oil", revision=2, reason="Progressing")
        request(site.api, "oil", "undo")
        wait_prices("oil", dict.fromkeys(edges, "1"))
    assert watcher.prices("oil") == watcher.prices("salt") == ["1"]
    assert price_on(edges[0], "salt") == "1"
    site.api.delete("EdgeRollout", "oil")


def test_an_object_that_leaves_the_spec_is_released_with_an_event_and_ends_its_rollback(site, edges):
    for name in ("lard", "suet"):
        add_prices(site, name)
    both = rule("ConfigMap", names=["lard", "suet"])
    created = create_rollout(site.api, "fats", both, waves=[CANARY], soakSeconds=LONG_SOAK)
    set_price(site.api, "lard", "2")
    wait_rollout(site.api, "fats", revision=2)
    request(site.api, "fats", "undo")
    edit_spec(site.api, "fats", resources=[rule("ConfigMap", names=["suet"])])
    wait_prices("lard", dict.fromkeys(edges, "2"))
    wait_rollout(site.api, "fats", reason="Complete", revision=1)
    assert "the ConfigMap lard" in wait_event(site, created, "Released")


def test_failures_between_revisions_stall_a_rollout_past_its_tolerance(site):
    site.api.create(manifests.template("rings", {"price": "{{ node.labels.ring }}"}, SYNCED))
    site.api.create(manifests.edge_rollout("rings", rule("ConfigMap", names=["rings"])))
    wait_rollout(site.api, "rings", phase="Complete", reason="NodesFailed", failed=2)
    site.cloudcore("pause")  # so that it cannot look at its nodes
    try:
        edit_spec(site.api, "rings", failureTolerate="10%")
        assert wait_rollout(site.api, "rings", failed=2)["reason"] == "NodesFailed"
    finally:
        site.cloudcore("resume")
    edit_spec(site.api, "rings", failureTolerate="70%")
    wait_rollout(site.api, "rings", reason="Complete", failed=2)
    site.api.delete("EdgeRollout", "rings")
    site.api.delete("ConfigMap", "rings")


def test_a_lost_state_keeps_the_objects_frozen_until_it_is_restored_or_resumed(site, edges):
    def lose_state():
        for secret in own_secrets(site, "rice"):
            site.api.delete("Secret", secret["metadata"]["name"], SYSTEM_NAMESPACE)
        wait_rollout(site.api, "rice", reason="StateLost")

    canary, east, west = edges
    stage(site, "rice")
    set_price(site.api, "rice", "2")
    wait_rollout(site.api, "rice", revision=2, updated=1, healthy=1)
    backup = own_secrets(site, "rice")
    with Watcher(east, "ConfigMap") as watcher:
        lose_state()
        assert request(site.api, "rice", "undo")["accepted"] is False
        for secret in backup:
            metadata = secret["metadata"] | {"uid": None, "resourceVersion": None}
            site.api.create(secret | {"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
        # The refused request is not carried out now.
        assert wait_rollout(site.api, "rice", reason="Progressing")["request"]["accepted"] is False
        lose_state()
        add_prices(site, "after-rice")
    assert watcher.prices("rice") == ["1"]
    request(site.api, "rice", "resume")
    wait_prices("rice", {canary: "2", east: "2", west: "2"})
    wait_rollout(site.api, "rice", phase="Complete", revision=3)


def test_a_change_of_status_reaches_the_nodes_and_is_no_revision(site, edges):
    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "quota"},
        "spec": {"hard": {"pods": "5"}},
    }
    site.api.create(quota)
    site.api.create(manifests.sync_policy("quota", rule("ResourceQuota")))
    create_rollout(site.api, "quota", rule("ResourceQuota"), waves=[CANARY], soakSeconds=LONG_SOAK)
    site.api.patch("ResourceQuota", "quota", {"status": {"used": {"pods": "1"}}}, subresource="status")
    until(lambda: edges[1].api.get("ResourceQuota", "quota")["status"]["used"], "the status")
    assert request(site.api, "quota", "resume")["message"] == "revision 1 is complete"


def test_a_revision_spans_secrets_and_a_rollout_that_is_too_large_can_be_narrowed(site, edges):
    def add(name, filler):
        site.api.create(manifests.config_map(name, {"price": "1", "filler": filler}, {"app": "bulk"}))

    for name in ("bulk-a", "bulk-b"):
        add(name, base64.b64encode(random.Random(name).randbytes(600 * KIB)).decode())
    add_prices(site, "flour", app="bulk")
    selected = rule("ConfigMap", selector={"matchLabels": {"app": "bulk"}})
    create_rollout(site.api, "bulk", selected, waves=[CANARY], soakSeconds=LONG_SOAK)
    assert len(own_secrets(site, "bulk")) == 3
    for number in range(16):
        add(f"bulk-{number}", "x" * 1000 * KIB)
    set_price(site.api, "flour", "2")
    wait_rollout(site.api, "bulk", reason="TooLarge", revision=1)
    assert [price_on(edge, "flour") for edge in edges] == ["1", "1", "1"]
    answer = request(site.api, "bulk", "undo")  # if it waited, it would take back the next revision
    assert (answer["accepted"], answer["message"]) == (False, "the rollout must be corrected first")

    edit_spec(site.api, "bulk", resources=[rule("ConfigMap", names=["flour"])])
    wait_rollout(site.api, "bulk", 20, revision=2, updated=1)
    assert [price_on(edge, "flour") for edge in edges] == ["2", "1", "1"]
    site.api.delete("EdgeRollout", "bulk")
    site.api.request("DELETE", f"{site.api.path('ConfigMap')}?labelSelector=app%3Dbulk")


def test_a_pin_of_an_object_that_was_created_again_delivers_the_nodes_revision(site, edges):
    canary, east, _ = edges
    site.api.create(manifests.config_map("sugar", {"price": "1"}))
    create_rollout(site.api, "sugar", rule("cm", names=["sugar"]), waves=[CANARY], soakSeconds=LONG_SOAK)
    site.api.delete("ConfigMap", "sugar")
    again = site.api.create(manifests.config_map("sugar", {"price": "2"}))
    for edge in (canary, east):
        site.api.create(manifests.pin(edge.name, again))
    wait_rollout(site.api, "sugar", revision=2, updated=1)
    wait_prices("sugar", {canary: "2", east: "1"})
    request(site.api, "sugar", "undo")
    wait_prices("sugar", {canary: "1", east: "1"})


def test_a_node_that_is_held_at_a_revision_still_writes_the_status_that_it_owns(site, edges):
    canary, east, _ = edges

    def targets():
        return [edge.api.get("Chiller", edge.name)["spec"].get("target") for edge in (canary, east)]

    with chiller_kind(site.api):
        site.api.create(manifests.sync_policy("chillers", quick_rule()))
        for edge in (canary, east):
            site.api.create(manifests.chiller(edge.name, edge.name))
            wait_owns(edge, edge.name)
        chillers = rule("Chiller", "lab.example/v1")
        create_rollout(site.api, "chillers", chillers, waves=[CANARY], soakSeconds=LONG_SOAK)
        for edge in (canary, east):
            site.api.patch("Chiller", edge.name, {"spec": {"target": 4}})
        wait_rollout(site.api, "chillers", revision=2, updated=1)
        for edge in (canary, east):
            write(edge.api, edge.name, celsius=5)
            wait_reading(site.api, edge.name, celsius=5)
        assert targets() == [4, None]
        assert east.api.get("Chiller", "east")["status"] == {"celsius": 5}
        edit_spec(site.api, "chillers", soakSeconds=0)
        wait_rollout(site.api, "chillers", phase="Complete", revision=2)
        assert targets() == [4, 4]
        site.api.delete("EdgeRollout", "chillers")
        site.api.delete("SyncPolicy", "chillers")


def test_a_name_or_a_wave_that_matches_nothing_is_reported(site):
    add_prices(site, "yeast")
    mistyped = {"selector": {"matchLabels": {"ring": "cannary"}}}
    created = create_rollout(site.api, "yeast", rule("ConfigMap", names=["yeast", "suger"]), waves=[mistyped])
    notes = "an entry selects no ConfigMap named suger; the selector of wave 1 matches none of its nodes"
    until(lambda: notes in status_of(site.api, "yeast")["message"], "the notes")
    assert wait_event(site, created, "NothingSelected")
