"""`deviceStatus`: a node writes the status of its objects locally, and it goes up."""

import itertools
import json
import secrets
import subprocess
import sys

import pytest

from lab.manifests import chiller, chiller_rule, condition, pin, sync_policy
from lab.servers.cluster import kubectl
from lab.waiting import until, until_equal
from support.device_status import OWNER, quick_rule, refusal, wait_acceptance, wait_owns, wait_reading, write
from support.sync_checks import object_sync_name, rule, wait_acked, wait_event, wait_status

JSON_PATCH = "application/json-patch+json"
PYTHON_CLIENT = """
import asyncio, sys
from kubernetes_asyncio import client, config

async def main(kubeconfig, namespace, name):
    await config.load_kube_config(kubeconfig)
    async with client.ApiClient() as connection:
        api, where = client.CustomObjectsApi(connection), ("lab.example", "v1", namespace, "chillers", name)
        obj = await api.get_namespaced_custom_object_status(*where)
        await api.replace_namespaced_custom_object_status(*where, obj | {"status": {"celsius": 1}})
        merge = "application/merge-patch+json"
        await api.patch_namespaced_custom_object_status(*where, {"status": {"door": "open"}}, _content_type=merge)
        await api.patch_namespaced_custom_object_status(*where, [{"op": "add", "path": "/status/readAt", "value": "x"}])

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def site(module_site):
    module_site.add_edges("north", "south", relay=True)
    selector = {"matchExpressions": [{"key": "own-policy", "operator": "DoesNotExist"}]}
    module_site.api.create(sync_policy("chillers", quick_rule(selector=selector)))
    module_site.api.create(chiller("steady", "south"))
    return module_site


@pytest.fixture
def north(site):
    return site.edges["north"]


@pytest.fixture
def name(site, north):
    """Of a new Chiller that `north` owns."""
    name = f"chiller-{secrets.token_hex(3)}"
    site.api.create(chiller(name, "north"))
    wait_owns(north, name)
    yield name
    site.api.delete("Chiller", name)


def version_of(obj):
    return obj["metadata"]["resourceVersion"]


def wait_for_a_later_status(site, edge):
    """Statuses travel in order, so whatever the node had to send before this one has been handled."""
    name = f"later-{secrets.token_hex(3)}"
    site.api.create(chiller(name, edge.name))
    wait_owns(edge, name)
    for celsius in (1, 2):  # the second waits for the interval
        write(edge.api, name, celsius=celsius)
        wait_reading(site.api, name, celsius=celsius)
    site.api.delete("Chiller", name)


def test_a_write_is_seen_by_local_watchers_and_goes_up_and_the_spec_stays_the_clouds(site, north, name):
    before = north.api.get("Chiller", name)
    events = north.api.watch(f"{north.api.path('Chiller')}?watch=1&resourceVersion={version_of(before)}")
    changes = {
        "spec": {"nodeName": "south"},
        "metadata": {"labels": {"a": "b"}},
        "status": {"celsius": -18.5},
    }
    written = north.api.patch("Chiller", name, changes, subresource="status")
    assert (written["spec"], written["status"]) == (before["spec"], {"celsius": -18.5})
    assert next(events) == {"type": "MODIFIED", "object": written}
    events.close()
    wait_reading(site.api, name, celsius=-18.5)
    in_cloud = site.api.get("Chiller", name)
    assert in_cloud["spec"] == before["spec"] and not {"labels", "annotations"} & in_cloud["metadata"].keys()
    assert refusal(lambda: north.api.patch("Chiller", name, changes)).status == 405
    assert version_of(write(north.api, name, celsius=-18.5)) == version_of(written)


def test_kubectl_and_the_python_client_can_write(site, north, name):
    command = [sys.executable, "-c", PYTHON_CLIENT, north.kubeconfig, site.namespace, name]
    subprocess.run(command, check=True, timeout=60)
    patch = ("patch", "chiller", name, "-n", site.namespace, "--subresource=status")
    north.kubectl(*patch, "--type=merge", "-p", '{"status": {"celsius": 2}}')
    north.kubectl(*patch, "--type=json", "-p", '[{"op": "remove", "path": "/status/door"}]')
    wait_reading(site.api, name, celsius=2, readAt="x")


def test_a_write_is_refused_for_a_stale_version_another_uid_or_a_bad_status(north, name):
    stale, path = north.api.get("Chiller", name), f"{north.api.path('Chiller', name)}/status"
    write(north.api, name, celsius=1)
    deep = json.loads('{"a":' * 40 + "1" + "}" * 40)
    failed_test = [{"op": "test", "path": "/status/celsius", "value": 2}]
    for status, call in (
        (409, lambda: north.api.request("PUT", path, stale | {"status": {"celsius": 2}})),
        (409, lambda: north.api.patch("Chiller", name, {"metadata": {"uid": "other"}}, subresource="status")),
        (413, lambda: write(north.api, name, door="x" * 33_000)),
        (422, lambda: write(north.api, name, details=deep)),
        (422, lambda: north.api.request("PATCH", path, failed_test, JSON_PATCH)),
        (400, lambda: north.api.patch("Chiller", name, {"status": "text"}, subresource="status")),
        (404, lambda: write(north.api, "absent", celsius=2)),
    ):
        assert refusal(call).status == status
    assert north.api.get("Chiller", name)["status"] == {"celsius": 1}


def test_each_type_of_patch_is_answered_as_by_the_api_server(site, north, name):
    def code(api, patch, content_type):
        return refusal(lambda: api.request("PATCH", path, patch, content_type)).status

    path, as_object = f"{site.api.path('Chiller', name)}/status", {"status": {"celsius": 1}}
    for case in (
        (as_object, "application/strategic-merge-patch+json"),
        (as_object, "application/json"),
        (as_object, JSON_PATCH),
        ([{"op": "add", "path": "/status", "value": {}}], "application/merge-patch+json"),
        ([{"op": "add", "path": "/status/celsius", "value": 1}], JSON_PATCH),
    ):
        assert code(north.api, *case) == code(site.api, *case), case


def test_an_offline_write_survives_a_kill_right_after_its_answer(site, north, name):
    north.link.refuse()
    try:
        write(north.api, name, celsius=1, door="open")
        north.kill()
        north.start()
        assert write(north.api, name, celsius=2)["status"] == {"celsius": 2, "door": "open"}
        assert "status" not in site.api.get("Chiller", name)
    finally:
        north.link.restore()
    wait_reading(site.api, name, celsius=2, door="open")


def test_the_first_status_goes_at_once_and_later_ones_wait_for_the_interval(site, north):
    slow = chiller("slow", "north")
    slow["metadata"]["labels"] = {"own-policy": "yes"}
    site.api.create(slow)
    site.api.create(sync_policy("slow", chiller_rule(names=["slow"], statusIntervalSeconds=3600)))
    wait_owns(north, "slow")
    write(north.api, "slow", celsius=1)
    wait_reading(site.api, "slow", celsius=1)
    write(north.api, "slow", celsius=2)
    wait_for_a_later_status(site, north)
    assert site.api.get("Chiller", "slow")["status"] == {"celsius": 1}
    site.api.patch("SyncPolicy", "slow", {"spec": {"resources": [quick_rule(names=["slow"])]}})
    wait_reading(site.api, "slow", celsius=2)


def test_a_status_causes_no_echo_and_no_write_to_the_receipt_or_the_policy(site, north, name):
    receipt = wait_acked(site, "north", site.api.get("Chiller", name))
    site.cloudcore("wait", "syncpolicy/chillers", "-n", site.namespace)
    wait_status(site, "chillers", status="True")
    policy = site.api.get("SyncPolicy", "chillers")
    for celsius in range(3):
        local = write(north.api, name, celsius=celsius, unknown="the API server prunes this")
        wait_reading(site.api, name, celsius=celsius)
    site.cloudcore("wait", "syncpolicy/chillers", "-n", site.namespace)
    assert north.api.get("Chiller", name) == local
    assert site.api.get("ObjectSync", receipt["metadata"]["name"]) == receipt
    assert site.api.get("SyncPolicy", "chillers") == policy

    site.api.patch("Chiller", name, {"spec": {"target": -20}})
    until(lambda: north.api.get("Chiller", name)["spec"]["target"], "the new spec")
    assert north.api.get("Chiller", name)["status"] == local["status"]


def test_a_pin_of_an_owned_object_stays_ready(site, north):
    pinned = chiller("pinned", None)
    pinned = site.api.create(pinned)
    site.api.create(pin("north", pinned))
    site.api.patch("Chiller", "pinned", {"spec": {"nodeName": "north"}})
    wait_owns(north, "pinned")
    write(north.api, "pinned", celsius=1)
    wait_reading(site.api, "pinned", celsius=1)
    record = wait_acked(site, "north", site.api.get("Chiller", "pinned"))
    assert record["metadata"]["name"] == object_sync_name("north", pinned)
    assert condition(record, "Ready")["status"] == "True"


def test_the_node_puts_right_what_another_writer_sets_in_the_cloud(site, north, name):
    write(site.api, name, door="set by hand")
    wait_reading(north.api, name, door="set by hand")
    write(north.api, name, celsius=1, door=None)
    wait_reading(site.api, name, celsius=1)
    write(site.api, name, celsius=40)
    wait_reading(site.api, name, celsius=1)


def test_a_node_with_a_copy_sees_the_status_but_cannot_write_it(site, north, name):
    south = site.edges["south"]
    site.api.create(sync_policy(name, rule("Chiller", "lab.example/v1", names=[name])))
    write(north.api, name, celsius=1)
    wait_reading(south.api, name, celsius=1)
    error = refusal(lambda: write(south.api, name, celsius=2))
    assert error.status == 403 and "does not own the status" in error.message


def test_an_annotation_in_the_cloud_makes_no_node_an_owner(site, north):
    forged = chiller("forged", None)
    forged["metadata"]["annotations"] = {OWNER: '{"node":"north","intervalSeconds":1}'}
    site.api.create(pin("north", site.api.create(forged)))
    until(lambda: north.api.get("Chiller", "forged"), "the pinned object")
    assert refusal(lambda: write(north.api, "forged", celsius=1)).status == 403


def test_a_move_drops_the_old_nodes_unsent_status_even_if_it_keeps_a_copy(site, north, name):
    south = site.edges["south"]
    site.api.create(sync_policy(name, rule("Chiller", "lab.example/v1", names=[name])))
    north.link.refuse()
    try:
        write(north.api, name, door="from north")
        site.api.patch("Chiller", name, {"spec": {"nodeName": "south"}})
        wait_owns(south, name)
    finally:
        north.link.restore()
    wait_reading(north.api, name)
    wait_for_a_later_status(site, north)
    assert "status" not in site.api.get("Chiller", name)
    site.api.patch("Chiller", name, {"spec": {"nodeName": "north"}})
    wait_owns(north, name)
    assert "status" not in north.api.get("Chiller", name)


def test_cloudcore_refuses_a_node_that_has_not_learned_of_a_move(site, north, name):
    site.cloudcore("pause")
    try:
        site.api.patch("Chiller", name, {"spec": {"nodeName": "south"}})
        wait_status(site, "chillers", laggingNodes=["north", "south"])
        write(north.api, name, celsius=1)
        north.wait_for_log(f"{name}: the node does not own the status")
        assert "status" not in site.api.get("Chiller", name)
    finally:
        site.cloudcore("resume")


def test_an_object_that_is_created_again_never_gets_the_old_status(site, north, name):
    north.link.refuse()
    try:
        write(north.api, name, door="of the old one")
        site.api.delete("Chiller", name)
        uid = site.api.create(chiller(name, "north"))["metadata"]["uid"]
    finally:
        north.link.restore()
    until_equal(lambda: north.api.get("Chiller", name)["metadata"]["uid"], uid, "the new object")
    wait_for_a_later_status(site, north)
    assert "status" not in site.api.get("Chiller", name) | north.api.get("Chiller", name)


def test_a_status_that_the_schema_refuses_is_reported_to_both_sides_until_a_valid_one(site, north, name):
    def warning_of_a_write(celsius):
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": {"celsius": celsius}}))
        return kubectl(north.kubeconfig, "patch", "chiller", name, "-n", site.namespace, *patch).stderr

    def rejections():
        return site.cloud.metric("kubetether_api_errors_total", status="422")

    before, cause = rejections(), "should be less than or equal to 50"
    write(north.api, name, celsius=99)
    assert cause in wait_event(site, site.api.get("Chiller", name), "StatusRefused")
    assert cause in wait_acceptance(site, "chillers", "False")["message"]
    assert cause in warning_of_a_write(99)
    assert cause in north.edgecore("status").stdout
    assert cause in north.edgecore("doctor", check=False).stdout
    assert cause in site.cloudcore("why", f"chiller/{name}", "--node=north", "-n", site.namespace).stdout
    wait_for_a_later_status(site, north)
    assert rejections() == before + 1
    wait_status(site, "chillers", status="True")

    write(north.api, name, celsius=4)
    wait_reading(site.api, name, celsius=4)
    wait_acceptance(site, "chillers", "True")
    assert warning_of_a_write(4) == ""
    assert cause not in north.edgecore("status").stdout


def test_a_refusal_is_still_shown_after_an_offline_restart(site, north, name):
    def is_shown():
        return f"{name}: " in north.edgecore("status", check=False).stdout

    write(north.api, name, celsius=99)
    until(is_shown, "the refusal")
    write(north.api, name, celsius=98)  # its commit follows that of the refusal
    north.link.refuse()
    try:
        north.kill()
        north.start()
        assert is_shown()
        write(north.api, name, celsius=4)
    finally:
        north.link.restore()
    wait_reading(site.api, name, celsius=4)
    assert not is_shown()


def test_policies_that_name_different_owners_leave_the_status_to_neither(site, north, name):
    site.api.patch("Chiller", name, {"spec": {"other": "south"}})
    site.api.create(sync_policy(name, quick_rule(names=[name], nodeField="spec.other")))
    for policy in ("chillers", name):
        assert "no node owns the status" in wait_status(site, policy, reason="InvalidDeviceStatus")["message"]
    until(lambda: "annotations" not in north.api.get("Chiller", name)["metadata"], "north to lose it")
    site.api.delete("SyncPolicy", name)
    wait_owns(north, name)
    wait_status(site, "chillers", status="True")


def test_a_policy_that_is_replaced_loses_no_status(site, north, name):
    policy = site.api.get("SyncPolicy", "chillers")
    site.api.delete("SyncPolicy", "chillers")
    readings = itertools.count()

    def is_refused():
        write(north.api, name, readAt=str(next(readings)))
        return f"{name}: the node does not own the status" in north.log()

    until(is_refused, "cloudcore to refuse the status")
    write(north.api, name, celsius=1, readAt=None)
    site.api.create(policy | {"metadata": {"name": "chillers"}})
    wait_reading(site.api, name, celsius=1)
    assert name not in north.edgecore("status").stdout


def test_a_wiped_device_starts_from_the_clouds_status(site, north, name):
    write(north.api, name, celsius=1)
    wait_reading(site.api, name, celsius=1)
    north.kill()
    for file in north.data_dir.glob("store.db*"):
        file.unlink()
    north.start()
    wait_owns(north, name)
    write(north.api, name, door="shut")
    wait_reading(site.api, name, celsius=1, door="shut")


def test_why_does_not_take_the_older_receipt_of_an_owned_object_for_a_lag(site):
    def explain():
        command = ("why", "chiller/steady", "--node=south", "-n", site.namespace, "-o", "json")
        found = json.loads(site.cloudcore(*command).stdout)
        assert found["current"] is not False, found
        return found["current"] and found

    south = site.edges["south"]
    wait_acked(site, "south", site.api.get("Chiller", "steady"))
    write(south.api, "steady", celsius=1)
    wait_reading(site.api, "steady", celsius=1)
    assert "the node owns its status" in until(explain, "the vitals to confirm it")["delivery"]


def test_objects_and_statuses_go_on_past_the_nodes_budget(site, north):
    def set_budget(text):
        site.api.patch("Node", "north", {"metadata": {"annotations": {"kubetether.io/budget": text}}})

    set_budget("0/day")
    until(lambda: condition(site.api.get("Node", "north"), "BudgetExhausted"), "the condition")
    wait_for_a_later_status(site, north)
    assert condition(site.api.get("Node", "north"), "BudgetExhausted")["reason"] == "BudgetUsed"
    set_budget(None)
