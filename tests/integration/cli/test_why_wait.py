"""`cloudcore why` and `cloudcore wait`, on one site with the node `till`."""

import asyncio
import json

import pytest

from cloudcore.kube.api import connect
from cloudcore.kube.resources import CONFIG_MAPS, NODES, SECRETS
from cloudcore.summaries.wait_status import WaitState
from kubetether.errors import UserError
from lab.manifests import config_map, edge_machine, pin, pipeline, prepull_job, secret, sync_policy
from lab.servers.relay import Relay
from lab.waiting import until, until_equal
from support.commands import BackgroundWait, why

SUCCEEDING = [{"module": {"name": "command", "args": ["true"]}}]


def add_policy(site, name, node_labels, *config_maps):
    """A policy without receipts, and the ConfigMaps that it selects by the label `app`."""
    for config_map_name in config_maps:
        site.api.create(config_map(config_map_name, {"tea": "1"}, {"app": name}))
    rule = {"apiVersion": "v1", "kind": "ConfigMap", "selector": {"matchLabels": {"app": name}}}
    policy = sync_policy(name, rule, node_labels=node_labels)
    policy["spec"]["receipts"] = False
    site.api.create(policy)


def add_pin(site, name):
    """Returns once the node has acked the ConfigMap."""
    obj = site.api.create(config_map(name, {}))
    record = site.api.create(pin("till", obj))["metadata"]["name"]
    until_equal(
        lambda: site.api.get("ObjectSync", record)["status"]["objectResourceVersion"],
        obj["metadata"]["resourceVersion"],
        "the ack",
    )


@pytest.fixture(scope="module")
def site(module_site):
    site = module_site
    site.add_edge("till", labels={"region": "south"}, flags=["--allow-tasks"])
    add_policy(site, "northern", {"region": "north"}, "fares")
    add_policy(site, "tills", {"region": "south"}, "prices")
    site.api.create(sync_policy("wrong", {"apiVersion": "v1", "kind": "Node"}))
    failing = [{"name": "boom", "module": {"name": "command", "args": ["sh", "-c", "echo oh >&2; exit 7"]}}]
    site.api.create(pipeline("boom", failing, nodeNames=["till"]))
    return site


@pytest.fixture
def till(site):
    """The test may pause it."""
    yield site.edges["till"]
    site.edges["till"].resume()


async def near_misses(api, site, name, resource=CONFIG_MAPS):
    explanation = await why(api, site, name, resource)
    assert explanation.reasons == []
    return "\n".join(f"{miss.source}: {miss.cause}" for miss in explanation.near_misses)


async def test_why_names_the_policy_that_selects_an_object(api, site):
    assert (await why(api, site, "prices")).reasons == [f"SyncPolicy {site.namespace}/tills"]


async def test_why_names_the_label_that_a_node_lacks_and_a_policys_own_problem(api, site):
    said = await near_misses(api, site, "fares")
    assert "northern: it selects the object but not the node: the label region is 'south', not north" in said
    assert "wrong: Node is cluster-scoped" in said


async def test_why_compares_a_pins_version_and_names_the_label_that_an_object_lacks(api, site):
    add_pin(site, "menu")
    menu = await why(api, site, "menu")
    assert menu.current is True
    causes = dict(menu.near_misses)
    assert (
        "node but not the object: the label app=tills is missing"
        in causes[f"SyncPolicy {site.namespace}/tills"]
    )


async def test_why_names_a_pin_of_an_earlier_object(api, site):
    earlier = site.api.create(secret("key", {}))
    earlier["metadata"]["uid"] = "earlier"
    site.cloud.pause()  # cloudcore would delete this pin
    try:
        site.api.create(pin("till", earlier))
        assert "pins an earlier object of this name" in await near_misses(api, site, "key", SECRETS)
    finally:
        site.cloud.resume()


async def test_why_names_a_pod_whose_node_has_no_kubelet(api, site):
    site.api.create(secret("app-key", {}))
    container = {"name": "app", "image": "app", "envFrom": [{"secretRef": {"name": "app-key"}}]}
    spec = {"nodeName": "till", "containers": [container]}
    site.api.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})
    site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": spec})
    assert f"Pod {site.namespace}/app: no kubelet has run" in await near_misses(api, site, "app-key", SECRETS)


async def test_why_knows_that_a_node_stores_its_own_node(api, site):
    assert (await why(api, site, "till", NODES, namespace="")).reasons == ["its own Node"]


async def test_why_names_a_missing_node_and_a_withheld_secret(api, site):
    assert (await why(api, site, "prices", node="nobody")).obstacles == ["there is no Node nobody"]
    withheld = await why(api, site, "kubetether-ca", SECRETS, namespace="kubetether")
    assert "never sync" in withheld.obstacles[0]


def test_the_why_command_says_that_a_node_is_out_of_date(site, till):
    add_pin(site, "offers")
    till.pause()
    site.api.patch("ConfigMap", "offers", {"data": {"tea": "3"}})
    said = site.cloudcore("why", "cm/offers", "--node=till", "-n", site.namespace)
    assert f"is assigned to till because:\n  ObjectSync {site.namespace}/till." in said.stdout
    assert "Out of date: the ObjectSync shows that the node has version" in said.stdout


def test_the_why_command_exits_with_3_for_an_unassigned_object(site):
    said = site.cloudcore("why", "cm/absent", "--node=till", "-n", site.namespace, "-ojson", check=False)
    assert (said.returncode, json.loads(said.stdout)["wanted"]) == (3, False)


async def test_a_wait_for_a_policy_without_nodes_is_done(api, site):
    end = await BackgroundWait(api, site, "syncpolicy", "northern").end
    assert (end.state, end.total) == (WaitState.DONE, 0)


async def test_a_wait_sees_a_new_node_and_ends_though_an_object_keeps_changing(api, site, till):
    async def tick():
        for count in range(3000):
            await api.patch(CONFIG_MAPS.path(site.namespace, "ticker"), {"data": {"count": str(count)}})
            await asyncio.sleep(0.1)

    add_policy(site, "canaries", {"canary": "yes"}, "ticker", "steady")
    assert (await BackgroundWait(api, site, "syncpolicy", "canaries").end).total == 0
    ticking = asyncio.create_task(tick())
    site.api.patch("Node", "till", {"metadata": {"labels": {"canary": "yes"}}})
    end = await BackgroundWait(api, site, "syncpolicy", "canaries").end
    ticking.cancel()
    assert (end.state, end.done, end.total) == (WaitState.DONE, 1, 1)
    assert (end.message, end.as_text()) == ("objects in step: 2", "1 of 1 node in sync; 2 objects selected")
    assert till.api.get("ConfigMap", "steady")["data"] == {"tea": "1"}


async def test_a_wait_ignores_an_old_status_and_outlasts_an_outage(api, site, till):
    assert (await BackgroundWait(api, site, "syncpolicy", "tills").end).state is WaitState.DONE
    with Relay(site.cluster.port) as relay:
        kubeconfig = site.cluster.kubeconfig_for("waiter", groups=["system:masters"], port=relay.port)
        async with connect(kubeconfig) as relayed:
            # The status still says Synced when this wait begins.
            till.pause()
            site.api.patch("ConfigMap", "prices", {"data": {"tea": "2"}})
            wait = BackgroundWait(relayed, site, "syncpolicy", "tills")
            await wait.shows("waiting for till")
            relay.refuse()
            await wait.shows("trying again")
            relay.restore()
            assert not wait.end.done()
            till.resume()
            assert (await wait.end).state is WaitState.DONE
    assert till.api.get("ConfigMap", "prices")["data"] == {"tea": "2"}


async def test_a_wait_for_an_invalid_policy_fails(api, site):
    wrong = await BackgroundWait(api, site, "syncpolicies.kubetether.io", "wrong").end
    assert (wrong.state, wrong.failures[0].where) == (WaitState.FAILED, "WrongScope")


async def test_a_wait_ends_as_the_work_does(api, site):
    site.api.create(edge_machine("till", create=SUCCEEDING))
    assert (await BackgroundWait(api, site, "edgemachine", "till").end).state is WaitState.DONE
    assert (await BackgroundWait(api, site, "pipeline", "boom").end).state is WaitState.FAILED


def test_the_wait_command_names_the_task_that_failed(site):
    said = site.cloudcore("wait", "pipeline/boom", "-ojson", check=False)
    (failure,) = json.loads(said.stdout)["failures"]
    assert (said.returncode, failure["where"]) == (3, "till, task boom")
    assert "oh" in failure["cause"]
    last = site.cloudcore("wait", "pipeline/boom", check=False).stdout.splitlines()[-1]
    assert last == "pipeline/boom failed: 0 nodes succeeded, 1 failed (more than failureTolerate allows)"


def test_a_continuous_job_without_nodes_reports_its_generation(site):
    job = prepull_job("kept", ["127.0.0.1:1/none:1"], labelSelector={"matchLabels": {"no": "node"}})
    job["metadata"]["annotations"] = {"kubetether.io/keep": "true"}
    site.api.create(job)
    assert (
        until(lambda: site.api.get("ImagePrePullJob", "kept")["status"]["observedGeneration"], "a status")
        == 1
    )


async def test_a_wait_times_out_or_sees_a_deletion(api, site):
    site.api.create(edge_machine("absent", create=SUCCEEDING))
    patient, hasty = (BackgroundWait(api, site, "edgemachine", "absent", seconds) for seconds in (60, 0.3))
    await patient.shows("waiting for a device")
    assert (await hasty.end).state is WaitState.TIMED_OUT
    site.api.delete("EdgeMachine", "absent")
    assert (await patient.end).state is WaitState.DELETED


@pytest.mark.parametrize(
    ("kind", "cause"), [("cm", "not a kind to wait for"), ("pipeline", "there is no Pipeline")]
)
async def test_a_wait_for_a_wrong_target_is_refused(api, site, kind, cause):
    with pytest.RaisesGroup(pytest.RaisesExc(UserError, match=cause)):
        await BackgroundWait(api, site, kind, "prices").end
