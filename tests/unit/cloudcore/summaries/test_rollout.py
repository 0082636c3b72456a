"""What the commands say of an EdgeRollout's status."""

import pytest

from cloudcore.controllers.rollouts.status import observed_version
from cloudcore.desired.staged import NodeRevisions, StagedObject
from cloudcore.summaries.rollout import Rollout, find_hold, owner_of
from cloudcore.summaries.rollout_text import reported_progress, status_lines
from cloudcore.summaries.wait_status import NOT_OBSERVED, WaitState
from lab.manifests import config_map
from proto.items import Key

KEY = Key("v1/ConfigMap", "shop", "prices")
PRICES = config_map("prices", {"tea": "2"})
PRICES["metadata"]["resourceVersion"] = "7"
ENTRY = {"kind": KEY.kind, "name": "prices", "observed": observed_version(KEY.kind, PRICES), "revisions": [4]}


def rollout(
    name="tills", condition="Reconciling", request="", states=("Soaking", "Waiting"), window="", **status
):
    """At revision 4, with `canary` in the first wave, which is open, and `till` in the second."""
    metadata = {"namespace": "shop", "name": name, "uid": "u", "resourceVersion": "1", "generation": 1}
    metadata |= {
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "annotations": {"kubetether.io/request": request},
    }
    spec = {"resources": [{"apiVersion": "v1", "kind": "ConfigMap"}], "soakSeconds": 0, "timeoutSeconds": 9}
    spec["failureTolerate"] = "0"
    spec |= {"onFailure": "Rollback", "restartPods": False, "revisionHistoryLimit": 9, "window": window}
    usual = {
        "observedGeneration": 1,
        "phase": "Progressing",
        "revision": 4,
        "stableRevision": 3,
        "wave": 1,
        "waves": [{"nodes": {states[0]: ["canary"]}}, {"nodes": {states[1]: ["till"]}}],
        "nodeRevisions": {"4": ["canary"]},
        "objects": [ENTRY],
        "conditions": [{"type": condition, "status": "True", "message": "so it is"}],
    }
    return Rollout.parse({"metadata": metadata, "spec": spec, "status": usual | status})


@pytest.mark.parametrize(
    ("status", "hold"),
    [
        ({}, " until wave 2"),
        ({"states": ("Soaking", "Offline")}, " until wave 2"),
        ({"phase": "Paused"}, " until wave 2; the rollout is paused"),
        ({"wave": 2, "states": ("Healthy", "Pulling")}, " until the node has pulled the new images"),
        ({"wave": 2, "states": ("Healthy", "Offline")}, " until the node is back online"),
        ({"wave": 2, "window": "01:00-05:00 UTC"}, " until the window 01:00-05:00 UTC opens"),
        ({"waves": []}, " until the node is in an open wave"),
        ({"phase": "RolledBack"}, ", because revision 4 was rolled back"),
        ({"objects": []}, " until the latest change is in a revision"),
        (
            {"objects": [ENTRY | {"observed": "old", "revisions": [3]}]},
            " until the latest change is in a revision",
        ),
    ],
)
def test_a_hold_says_what_ends_it(status, hold):
    assert rollout(**status).object_on_node("till", KEY, PRICES).hold == f"held at revision 3{hold}"


def test_only_a_node_whose_revision_differs_from_the_cluster_is_held():
    assert rollout().held_nodes() == {"till"}
    assert rollout().object_on_node("canary", KEY, PRICES).held == ()
    assert rollout(objects=[ENTRY | {"revisions": [3, 4]}]).held_nodes() == set()


def test_a_node_that_a_cut_status_leaves_out_has_no_known_revision():
    assert (
        rollout(truncated=True).on_node("other").as_text() == "an unknown revision of EdgeRollout shop/tills"
    )


def test_an_object_belongs_to_the_rollout_that_lists_it_and_else_to_one_that_selects_it():
    selecting, listing = rollout("a", objects=[]), rollout("b")
    assert owner_of(KEY, PRICES, [selecting, listing]) is listing
    assert owner_of(KEY, PRICES, [selecting]) is selecting
    assert owner_of(KEY, None, [selecting]) is None


@pytest.mark.parametrize(
    "behind",
    [{"observedGeneration": 0}, {"request": "undo 1f"}, {"history": [{}]}, {"nodeRevisions": {"x": []}}],
)
def test_a_status_that_is_behind_the_manifest_or_malformed_is_not_done(behind):
    assert reported_progress(rollout(condition="Ready", phase="Complete")).state is WaitState.DONE
    assert reported_progress(rollout(condition="Ready", phase="Complete", **behind)) is NOT_OBSERVED


@pytest.mark.parametrize(
    ("reason", "failures"), [("Progressing", (("canary", "not ready"),)), ("Collecting", ())]
)
def test_a_wait_after_an_edit_does_not_show_the_failures_of_the_last_revision(reason, failures):
    conditions = [{"type": "Reconciling", "status": "True", "reason": reason}]
    one = rollout(states=("Failed", "Waiting"), causes={"canary": "not ready"}, conditions=conditions)
    assert reported_progress(one).failures == failures


def test_the_status_tells_failures_from_waits():
    one = rollout(states=("Failed", "Waiting"), causes={"canary": "not ready", "till": "the window"})
    text = "\n".join(status_lines(one, reported_progress(one)))
    assert text.endswith("Failures:\n  canary: not ready\n\nWaiting for:\n  till: the window")


def test_the_holder_is_found_in_a_policys_message():
    hold = StagedObject(NodeRevisions("EdgeRollout shop/tills.v2"), {}).hold_on("till")
    found = find_hold(f"0 of 1 nodes are in sync; {KEY} on till: {hold.message}; more")
    assert found.group(0, "namespace", "name") == (f"{KEY} on till: {hold.message}", "shop", "tills.v2")
