"""What the commands, receipts, pins and policies say during one rollout, with `canary` first and `till` second."""

import json
from contextlib import contextmanager

import pytest

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, read_vitals
from cloudcore.kube.api import connect
from cloudcore.kube.node_metadata import KUBELET_ANNOTATION
from cloudcore.kube.resources import PODS
from cloudcore.summaries.wait_status import WaitState
from lab.manifests import condition, config_map, edge_rollout, pin, secret, sync_policy, template
from lab.waiting import until, until_equal
from support.cluster_checks import daemon_set
from support.commands import BackgroundWait, why
from support.edge_nodes import wait_allowed
from support.ha_checks import FAR
from support.rollouts import CANARY, LONG_SOAK, create_rollout, edit_spec, status_of, wait_rollout
from support.signer import controller_manager
from support.sync_checks import object_sync_name, rule, wait_acked, wait_holds, wait_status

pytestmark = pytest.mark.staged

STAGED = {"app": "tills"}
SYNCED = {"sync": "yes"}
HELD = "held at revision 1 until wave 2"
CHANGE = "test_wait_ignores_the_previous_revision"
UNDO = "test_undo_ends_the_waits_for_the_rollout_and_its_policy"
OFFLINE = "test_wait_ignores_an_earlier_rollback_and_counts_an_offline_node"

CAUGHT_UP = "test_once_all_nodes_have_the_revision_the_policy_is_done_and_the_pins_go"


@pytest.fixture(scope="module")
def site(module_site):
    module_site.add_edges("canary", "till")
    module_site.api.patch("Node", "canary", {"metadata": {"labels": {"ring": "canary"}}})
    return module_site


@pytest.fixture(scope="module", autouse=True)
def first(site):
    """The objects of revision 1, by name. A policy sends all but `notes`, which is pinned."""
    objects = [config_map(name, {"tea": "1"}, STAGED | SYNCED) for name in ("prices", "offers")]
    objects.append(template("retired", {"shop": "{{ node.name }}"}, STAGED | SYNCED))
    objects += [config_map("notes", {}, STAGED), secret("key", {}, STAGED)]
    first = {obj["metadata"]["name"]: site.api.create(obj) for obj in objects}
    site.api.create(sync_policy("tills", rule("ConfigMap", selector={"matchLabels": SYNCED})))
    for node in site.edges:
        site.api.create(pin(node, first["notes"]))
        wait_acked(site, node, first["notes"])
        wait_acked(site, node, first["prices"])
    rules = [rule("ConfigMap", selector={"matchLabels": STAGED}), rule("Secret", names=["key"])]
    create_rollout(site.api, "tills", *rules, waves=[CANARY], soakSeconds=LONG_SOAK)
    return first


def command(site, *arguments):
    return site.cloudcore(*arguments, "-n", site.namespace, check=False)


@contextmanager
def stopped(process):
    process.pause()
    try:
        yield
    finally:
        process.resume()


async def wait_end(api, site, kind="edgerollout", name="tills", timeout_seconds=60):
    return await BackgroundWait(api, site, kind, name, timeout_seconds).end


def wait_condition(site, kind, name, which, reason):
    def read():
        found = condition(site.api.get(kind, name), which)
        return found if (found["status"], found["reason"]) == ("True", reason) else None

    return until(read, f"the {kind} to be {which} with {reason}")


async def hold_of(api, site, name, node="till"):
    return (await why(api, site, name, node=node)).rollout.hold


def test_a_complete_rollout_is_done_and_refuses_a_revision_that_it_lacks(site):
    status = command(site, "rollout", "status", "edgerollout/tills", "-ojson")
    assert (status.returncode, json.loads(status.stdout)["stableRevision"]) == (0, 1)
    refused = command(site, "rollout", "undo", "tills", "--to-revision=7")
    assert refused.returncode == 3 and "tills refused: only a revision that was complete" in refused.stderr


def test_a_missing_rollout_is_one_line(site):
    said = command(site, "rollout", "pause", "absent")
    assert said.returncode == 1 and "there is no EdgeRollout 'absent'" in said.stderr


async def test_wait_ignores_the_previous_revision(api, site):
    assert (await wait_end(api, site)).state is WaitState.DONE
    with stopped(site.cloud):
        site.api.create(config_map("menu", {}, STAGED | SYNCED))
        assert (await wait_end(api, site, timeout_seconds=0.5)).state is WaitState.TIMED_OUT
        site.api.patch("ConfigMap", "prices", {"data": {"tea": "2"}})
        site.api.patch("ConfigMap", "retired", {"metadata": {"labels": {"sync": "no"}}})
        site.api.delete("ConfigMap", "offers")
        site.api.delete("ConfigMap", "notes")
        assert (
            await hold_of(api, site, "prices")
            == "held at revision 1 until the latest change is in a revision"
        )
    wait_rollout(site.api, "tills", revision=2, updated=1, healthy=1)
    wait_holds(site.edges["canary"], ["prices", "menu"])


@pytest.mark.after(CHANGE)
def test_why_says_held_at_a_revision_until_a_wave(site):
    said = command(site, "why", "cm/prices", "--node=till")
    assert said.returncode == 0 and f"The change is {HELD}\n" in said.stdout
    assert f"revision 1 of EdgeRollout {site.namespace}/tills, wave 2, Waiting" in said.stdout
    assert "Held: the ObjectSync shows" in said.stdout


@pytest.mark.after(CHANGE)
async def test_why_knows_a_staged_creation_and_deletion(api, site):
    created, deleted = await why(api, site, "menu"), await why(api, site, "offers")
    assert (created.rollout.hold, created.held_change, created.current) == (HELD, "creation", False)
    assert (deleted.rollout.hold, deleted.held_change, deleted.reasons) == (HELD, "deletion", [])
    assert [await hold_of(api, site, name, "canary") for name in ("prices", "menu", "offers")] == [""] * 3


@pytest.mark.after(CHANGE)
def test_describe_and_status_say_that_a_node_is_held(site):
    described = until(
        lambda: "held: in sync only" in (text := site.cloudcore("describe", "till").stdout) and text, "held"
    )
    assert f"ConfigMap prices, ConfigMap retired: {HELD}" in described
    (canary,) = json.loads(site.cloudcore("describe", "canary", "-ojson").stdout)["rollouts"]
    assert (canary["revision"], canary["wave"], canary["state"], canary["held"]) == (2, 1, "Healthy", [])
    assert "tills holds a change back from till: " in site.cloudcore("status").stderr


@pytest.mark.after(CHANGE)
def test_receipts_have_the_version_of_each_nodes_revision(site, first):
    prices, menu = site.api.get("ConfigMap", "prices"), site.api.get("ConfigMap", "menu")
    for node, obj in [
        ("canary", prices),
        ("canary", menu),
        ("till", first["prices"]),
        ("till", first["offers"]),
    ]:
        wait_acked(site, node, obj)
    absent = {object_sync_name("till", menu), object_sync_name("canary", first["offers"])}
    until(lambda: absent.isdisjoint(site.api.names("ObjectSync")), "no receipt of what a node lacks")


@pytest.mark.after(CHANGE)
def test_a_pin_and_a_policy_are_not_ready_while_held(site, first):
    assert (
        "on till: held at revision 1"
        in wait_status(site, "tills", laggingNodes=["till"], objects=4)["message"]
    )
    wait_condition(site, "SyncPolicy", "tills", "Reconciling", "NodesLagging")
    wait_condition(site, "ObjectSync", object_sync_name("till", first["notes"]), "Reconciling", "Held")


@pytest.mark.after(CHANGE)
async def test_a_wait_for_a_policy_names_the_hold_while_a_deletion_is_staged(api, site):
    """The later policy selects all its objects at once, as every policy does in a replica that starts."""
    site.api.create(sync_policy("later", rule("ConfigMap", names=["offers"])))
    for name in ("later", "tills"):
        wait = BackgroundWait(api, site, "syncpolicy", name)
        await wait.shows(f"on till: held at revision 1 by EdgeRollout {site.namespace}/tills")
        assert wait.end.cancel()
    site.api.delete("SyncPolicy", "later")


@pytest.mark.after(CHANGE)
@pytest.mark.parametrize("flags", [[], ["--current"]])
async def test_pause_and_resume_wait_for_cloudcore(api, site, flags):
    assert "revision 2 is paused in wave 1" in command(site, "rollout", "pause", "tills").stdout
    assert await hold_of(api, site, "prices") == f"{HELD}; the rollout is paused"
    status = command(site, "rollout", "status", "tills")
    assert status.returncode == 4 and "1 Healthy (canary)" in status.stdout
    assert (
        json.loads(command(site, "rollout", "resume", "tills", "-ojson", *flags).stdout)["accepted"] is True
    )
    assert status_of(site.api, "tills")["phase"] == "Progressing"


@pytest.mark.after(CHANGE)
async def test_undo_ends_the_waits_for_the_rollout_and_its_policy(api, site):
    with stopped(site.cloud):
        said = command(site, "rollout", "undo", "tills", "--timeout=1s")
    assert said.returncode == 4 and "cloudcore has not answered" in said.stderr
    assert (await wait_end(api, site)).state is WaitState.FAILED
    of_policy = await wait_end(api, site, "syncpolicy")
    assert of_policy.state is WaitState.FAILED and "held at revision 1 by EdgeRollout" in of_policy.message
    assert "because revision 2 was rolled back" in await hold_of(api, site, "prices", "canary")


@pytest.mark.after(CHANGE, UNDO)
def test_resume_ends_a_pause_without_trying_the_undone_revision_again(site):
    command(site, "rollout", "pause", "tills")
    said = command(site, "rollout", "resume", "tills")
    assert said.returncode == 0 and "revision 2 stays rolled back" in said.stdout
    status = json.loads(command(site, "rollout", "status", "tills", "-ojson").stdout)
    assert (status["phase"], status["paused"]) == ("RolledBack", False)


@pytest.mark.after(CHANGE, UNDO)
def test_a_pin_and_a_policy_are_stalled_after_a_rollback(site, first):
    for kind, name in [("SyncPolicy", "tills"), ("ObjectSync", object_sync_name("till", first["notes"]))]:
        stalled = wait_condition(site, kind, name, "Stalled", "RolloutFailed")
        assert stalled["message"].endswith("/tills, whose revision 2 was rolled back")


@pytest.mark.after(CHANGE, UNDO)
def test_a_rolled_back_deletion_returns_to_a_node_that_pins_the_object(site, first):
    wait_holds(site.edges["canary"], ["prices", "offers", "retired", "notes"])
    wait_acked(site, "canary", first["prices"])


@pytest.mark.after(CHANGE, UNDO)
async def test_a_wait_for_a_policy_needs_no_right_to_its_rollout(site):
    resources = ["syncpolicies", "configmaps", "nodes"]
    site.cluster.grant(
        "deployer", [{"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "watch"]}]
    )
    wait_allowed(site.cluster, "deployer", "list", "nodes")
    async with connect(site.cluster.kubeconfig_for("deployer")) as limited:
        wait = BackgroundWait(limited, site, "syncpolicy", "tills")
        await wait.shows("held at revision 1")  # which follows the refused read of the rollout
        assert wait.end.cancel()


@pytest.mark.after(CHANGE, UNDO)
async def test_wait_ignores_an_earlier_rollback_and_counts_an_offline_node(api, site):
    site.edges["till"].stop()
    edit_spec(site.api, "tills", soakSeconds=0)
    assert (await wait_end(api, site)).state is WaitState.FAILED
    site.api.patch("ConfigMap", "prices", {"data": {"tea": "3"}})
    end = await wait_end(api, site)
    assert end.state is WaitState.DONE
    assert end.as_text() == "revision 3 is stable: 1 of 2 nodes are healthy, 1 offline"
    assert site.edges["canary"].api.get("ConfigMap", "prices")["data"] == {"tea": "3"}
    until(lambda: not read_vitals(site.api.get("Lease", "till", LEASE_NAMESPACE)).connected, "till's vitals")
    offline = await why(api, site, "prices")
    assert (offline.current, offline.rollout.state) == (False, "Offline")
    assert offline.delivery.endswith("the node is offline")
    wait_condition(site, "SyncPolicy", "tills", "Reconciling", "NodesLagging")


@pytest.mark.after(CHANGE, UNDO, OFFLINE)
async def test_once_all_nodes_have_the_revision_the_policy_is_done_and_the_pins_go(api, site, first):
    site.edges["till"].start()
    assert (await wait_end(api, site, "syncpolicy")).state is WaitState.DONE
    assert site.edges["till"].api.names("ConfigMap") == {"prices", "menu"}
    pins = {object_sync_name(node, first["notes"]) for node in site.edges}
    until(lambda: pins.isdisjoint(site.api.names("ObjectSync")), "the pins of the deleted object to go")
    rows = command(site, "rollout", "history", "tills").stdout.splitlines()[1:]
    assert (
        "RolledBack" in rows[1] and rows[2].startswith("3 (stable)") and "ConfigMap prices changed" in rows[2]
    )


@pytest.fixture
def follower(site):
    """A second replica, which serves a third node."""
    follower = site.add_replica()
    far = site.add_edge(FAR, labels={"far": "yes"})
    follower.wait_for_log(f"{FAR} is connected")
    yield
    far.stop()
    del site.edges[FAR]
    site.api.delete("Node", FAR)
    follower.stop()


@pytest.mark.after(CHANGE, UNDO, OFFLINE, CAUGHT_UP)
async def test_undo_to_a_revision_reaches_a_followers_node_and_the_commands_say_so(
    api, site, first, follower
):
    site.api.create(sync_policy("far", rule("ConfigMap", names=["prices"]), node_labels={"far": "yes"}))
    wait_rollout(site.api, "tills", phase="Complete", healthy=3)
    said = command(site, "rollout", "undo", "tills", "--to-revision=1")
    assert said.returncode == 0 and "revision 1" in said.stdout
    for node in site.edges:
        wait_acked(site, node, first["prices"])
    assert json.loads(command(site, "rollout", "history", "tills", "-ojson").stdout)["stableRevision"] == 1
    assert "because revision 3 was rolled back" in await hold_of(api, site, "prices", FAR)
    assert (
        f"on {FAR}: held" in wait_condition(site, "SyncPolicy", "far", "Stalled", "RolloutFailed")["message"]
    )
    assert (await wait_end(api, site, "syncpolicy", "far")).state is WaitState.FAILED


@pytest.fixture
def daemon_sets(site, tmp_path):
    """The DaemonSet controller runs, and the nodes take pods. No kubelet runs, so no pod becomes ready."""
    site.api.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})
    for node in site.edges:
        site.api.patch("Node", node, {"metadata": {"annotations": {KUBELET_ANNOTATION: "true"}}})
    with controller_manager(site.cluster, tmp_path, "daemonset"):
        yield


def add_daemon_set(site, name):
    """Binds its pods as the scheduler would, and returns their names by node."""
    containers = [{"name": "main", "image": "127.0.0.1:1/none:1"}]
    manifest = daemon_set(name, containers=containers, tolerations=[{"operator": "Exists"}])
    manifest["metadata"]["namespace"], manifest["spec"]["updateStrategy"] = (
        site.namespace,
        {"type": "OnDelete"},
    )
    site.api.create(manifest)
    until_equal(lambda: len(site.api.list("Pod", labels=f"app={name}")), 2, "a pod for each node")
    names = {}
    for pod in site.api.list("Pod", labels=f"app={name}"):
        required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        (node,) = required["nodeSelectorTerms"][0]["matchFields"][0]["values"]
        names[node] = pod["metadata"]["name"]
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": names[node]},
            "target": {"name": node},
        }
        site.api.request("POST", f"{site.api.path('Pod', names[node])}/binding", binding)
    return names


async def test_a_failure_a_withheld_pod_and_a_held_template_have_their_causes(api, site, daemon_sets):
    loggers = add_daemon_set(site, "logger")
    rules = [rule("DaemonSet", "apps/v1")]
    create_rollout(site.api, "agents", *rules, waves=[CANARY], timeoutSeconds=1, onFailure="Pause")
    site.api.patch("DaemonSet", "logger", {"spec": {"template": {"metadata": {"labels": {"new": "yes"}}}}})
    pods = add_daemon_set(site, "agent")

    end = await wait_end(api, site, name="agents")
    ((node, cause),) = end.failures
    assert (end.state, node) == (WaitState.FAILED, "canary")
    status = command(site, "rollout", "status", "agents")
    assert status.returncode == 3 and f"Failures:\n  canary: {cause}" in status.stdout

    withheld = await why(api, site, pods["till"], PODS)
    assert withheld.reasons == [] and pods["till"] not in site.edges["till"].api.names("Pod")
    said = dict(withheld.near_misses)[f"Pod {site.namespace}/{pods['till']}"]
    assert said.startswith("it is withheld") and f"the DaemonSet agent is {HELD}" in said
    (warning,) = (await why(api, site, loggers["till"], PODS)).warnings
    assert "the template of its own revision" in warning and f"the DaemonSet logger is {HELD}" in warning
    said = command(site, "why", "daemonset/logger", "--node=till").stdout
    assert "a node needs only a DaemonSet's pod" in said and f"The change is {HELD}" in said


async def test_a_rollout_without_its_object_fails_unless_the_other_is_deleted_meanwhile(api, site):
    site.api.create(edge_rollout("second", rule("Secret", names=["key"])))
    wait_rollout(site.api, "second", reason="Conflict")
    assert command(site, "rollout", "status", "second").returncode == 3
    wait = BackgroundWait(api, site, "edgerollout", "second")
    await wait.shows("tills")
    site.api.delete("EdgeRollout", "tills")
    assert (await wait.end).state is WaitState.DONE
