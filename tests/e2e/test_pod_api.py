"""Stock clients in a device's pod reach the real API server with their in-cluster configuration."""

import json
import re
import shlex
import socket
import sys
from contextlib import ExitStack

import pytest

from edgecore.podapi.in_cluster import POD_API_PORT
from lab.bench.estimates import Estimates
from lab.manifests import config_map
from lab.waiting import until, until_equal
from lab.world.device import POD_ADDRESS
from lab.world.shop import Shop
from support.doctor_checks import finding
from support.pod_clients import ACCOUNT_FOLDER, client_pod, create_account, in_pod

pytestmark = pytest.mark.isolated

RULES = [
    {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]},
    {"apiGroups": [""], "resources": ["pods", "pods/log", "pods/exec"], "verbs": ["get", "create"]},
]
PYTHON_CLIENT = """
import asyncio
from kubernetes_asyncio import client, config, watch

async def main():
    config.load_incluster_config()
    async with client.ApiClient() as api:
        core = client.CoreV1Api(api)
        # A watch without a version gets a 504 while the API server's cache is behind etcd.
        version = (await core.list_namespaced_config_map("default")).metadata.resource_version
        await core.create_namespaced_config_map("default", {"metadata": {"name": "from-python"}})
        options = {"field_selector": "metadata.name=from-python", "resource_version": version}
        async with watch.Watch().stream(core.list_namespaced_config_map, "default", **options) as events:
            async for event in events:
                print(event["type"], event["object"].metadata.name)
                if event["type"] == "DELETED":
                    return
                await core.delete_namespaced_config_map("from-python", "default")

asyncio.run(main())
"""
# Unlike kubectl, it does not wait for Retry-After.
ONE_REQUEST = f"""
import http.client, os, ssl

tls = ssl.create_default_context(cafile="{ACCOUNT_FOLDER}/ca.crt")
tls.verify_flags |= ssl.VERIFY_X509_STRICT
connection = http.client.HTTPSConnection(os.environ["KUBERNETES_SERVICE_HOST"], context=tls)
connection.request("GET", "/version", headers={{"Authorization": "Bearer " + open("{ACCOUNT_FOLDER}/token").read()}})
response = connection.getresponse()
print(response.status, *([response.headers["Retry-After"], response.read()] if response.status == 429 else []))
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("pod-api")) as shop:
        shop.add_devices("till")
        create_account(shop.api, "app", RULES)
        shop.api.create(config_map("prices", {"tea": "2"}))
        shop.api.create(client_pod(shop, "app", "till", "app"))
        shop.wait_pod_ready("app")
        until_equal(lambda: price(shop), "2", "the pod to reach the API server")
        yield shop


def sh(shop, script, **options):
    return in_pod(shop.devices["till"], "app", script, **options)


def price(shop, flags=""):
    """Or else kubectl's error."""
    result = sh(shop, f"kubectl get --raw /api/v1/namespaces/default/configmaps/prices {flags}", check=False)
    return json.loads(result.stdout)["data"]["tea"] if result.returncode == 0 else result.stderr


def test_a_request_has_the_pods_own_identity_and_rights(shop):
    user = json.loads(sh(shop, "kubectl auth whoami -o json").stdout)["status"]["userInfo"]
    assert user["username"] == "system:serviceaccount:default:app"
    assert user["extra"]["authentication.kubernetes.io/pod-name"] == ["app"]
    # cloudcore may do both.
    for command in ("get secrets", f"get --raw /api/v1/nodes --as=system:node:till {explicit()}"):
        refusal = sh(shop, f"kubectl {command}", check=False).stderr
        assert 'User "system:serviceaccount:default:app" cannot' in refusal


def explicit(server="$KUBERNETES_SERVICE_HOST", token=f"$(cat {ACCOUNT_FOLDER}/token)"):
    """With any flag of its kind, kubectl no longer uses the in-cluster configuration."""
    return f"--server=https://{server} --certificate-authority={ACCOUNT_FOLDER}/ca.crt --token={token}"


def test_client_go_sends_and_receives_protobuf(shop):
    log = sh(shop, "kubectl create configmap typed --from-literal=a=b --v=8").stderr
    assert log.count("Content-Type: application/vnd.kubernetes.protobuf") == 2
    assert shop.api.get("ConfigMap", "typed")["data"] == {"a": "b"}


def test_a_large_object_goes_up_and_comes_back_whole(shop):
    script = """head -c 700000 /dev/urandom > /large; kubectl create configmap large --from-file=/large
        kubectl get configmap large -o jsonpath={.binaryData.large} | base64 -d | cmp - /large && echo same"""
    assert sh(shop, script).stdout.split()[-1] == "same"
    shop.api.delete("ConfigMap", "large")


def test_a_watch_delivers_each_change(shop):
    sh(shop, "kubectl get configmap prices -w -o jsonpath='{.data.milk},' > /seen 2>&1 < /dev/null &")
    until_equal(lambda: sh(shop, "cat /seen").stdout, ",", "the watch to start")
    for value in "345":
        shop.api.patch("ConfigMap", "prices", {"data": {"milk": value}})
    until_equal(lambda: sh(shop, "cat /seen").stdout, ",3,4,5,", "the changes")


def test_a_watch_that_resumes_at_a_local_version_is_told_to_list_again(shop):
    version = shop.devices["till"].api.get("ConfigMap", "kube-root-ca.crt")["metadata"]["resourceVersion"]
    path = f"/api/v1/namespaces/default/configmaps?watch=1&timeoutSeconds=1&resourceVersion={version}"
    assert "(Expired)" in sh(shop, f"kubectl get --raw '{path}'", check=False).stderr


def test_kubernetes_asyncio_writes_and_watches(shop):
    printed = sh(shop, shlex.join([sys.executable, "-c", PYTHON_CLIENT])).stdout
    assert printed == "ADDED from-python\nDELETED from-python\n"


@pytest.mark.parametrize("websockets", ["true", "false"])
def test_exec_from_a_pod_has_its_input_output_and_exit_code(shop, websockets):
    command = f"KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} kubectl exec -i app -- sh -c 'cat; exit 7'"
    result = sh(shop, f"echo hello | {command}", check=False)
    assert (result.stdout, result.returncode) == ("hello\n", 7)


def test_only_a_token_that_the_device_handed_out_is_taken(shop):
    bound = "--bound-object-kind=Pod", "--bound-object-name=app"
    for flags in ((), bound):
        token = shop.kubectl("create", "token", "app", *flags).stdout.strip()
        assert "You must be logged in" in price(shop, explicit(token=token))


def test_one_client_cannot_take_the_connections_of_the_pods(shop):
    with shop.devices["till"].machine.link.inside(), ExitStack() as stack:
        held = [
            stack.enter_context(socket.create_connection((POD_ADDRESS, POD_API_PORT), 30)) for _ in range(520)
        ]
        assert held[-1].recv(1) == b""
        assert price(shop) == "2"


def test_the_clusters_own_ca_stays_in_the_bundle_and_in_the_cloud(shop):
    cluster_ca = shop.api.get("ConfigMap", "kube-root-ca.crt")["data"]["ca.crt"]
    bundle = sh(shop, f"cat {ACCOUNT_FOLDER}/ca.crt").stdout
    assert bundle.startswith(cluster_ca)
    assert [text.count("BEGIN CERTIFICATE") for text in (cluster_ca, bundle)] == [1, 2]
    assert "PRIVATE" not in bundle


@pytest.mark.after("test_a_large_object_goes_up_and_comes_back_whole")
def test_the_bytes_are_counted_at_both_ends(shop):
    metrics = shop.devices["till"].api.request_text("GET", "/metrics")
    counted = re.search(r'pod_api_bytes_total\{account="app",namespace="default"\} (\S+)', metrics)
    assert float(counted[1]) > 1_400_000
    until(lambda: Estimates(shop.site).of("till")["api"] > 1_400_000, "cloudcore's count")


def test_past_the_nodes_budget_edgecore_refuses_requests_without_the_link(shop):
    def set_budget(text):
        shop.api.patch("Node", "till", {"metadata": {"annotations": {"kubetether.io/budget": text}}})

    def ask():
        return sh(shop, shlex.join([sys.executable, "-c", ONE_REQUEST])).stdout

    set_budget("1KB/month")
    until(lambda: ask().startswith("429"), "the budget")
    assert re.fullmatch(r"429 10 .*the budget of 1KB/month is used.*\n", ask())
    assert shop.site.cloud.metric("kubetether_pod_api_requests_total", status="429") == 1
    set_budget(None)
    until_equal(ask, "200\n", "requests to pass again")


def test_offline_a_pod_gets_503_also_after_a_restart_at_a_new_address(shop):
    machine = shop.devices["till"].machine
    machine.link.cut()
    assert "(ServiceUnavailable): cannot reach the API server" in price(shop)

    machine.power_off()
    machine.power_on(new_address=True)
    until(lambda: "there is no link to the cloud" in price(shop), "edgecore to answer the restarted pod", 90)

    machine.link.restore()
    until_equal(lambda: price(shop), "2", "the pod to reach the API server", 90)


def test_past_its_limit_an_account_gets_429(shop):
    till = shop.devices["till"]
    till.command.append("--pod-api-limit=5KB")
    till.restart()
    statuses = []

    def ask():
        statuses.append(sh(shop, shlex.join([sys.executable, "-c", ONE_REQUEST]), check=False).stdout)
        return statuses[-1].startswith("429")

    until(ask, "the limit")
    assert "200\n" in statuses
    assert re.fullmatch(r"429 \d+ .*default/app has used its 5,000 bytes an hour.*\n", statuses[-1])
    till.command.pop()


def annotate(shop, value):
    shop.api.patch("Pod", "app", {"metadata": {"annotations": {"kubetether.io/api": value}}})


def test_the_doctor_notices_that_kube_proxy_is_gone(shop):
    till = shop.devices["till"]
    until(lambda: finding(till, "kube-proxy").startswith("ok:"), "kube-proxy to watch")
    assert finding(till, "pod-api") == f"ok: pods reach it at {POD_ADDRESS}; "
    till.machine.proxy.kill()
    until(lambda: finding(till, "kube-proxy").startswith("warning: no kube-proxy"), "the warning")
    till.start_proxy()


def test_a_running_pod_follows_when_the_pod_address_is_turned_off_and_on(shop):
    till, flag = shop.devices["till"], f"--pod-address={POD_ADDRESS}"

    def authorities():
        return sh(shop, f"cat {ACCOUNT_FOLDER}/ca.crt").stdout.count("BEGIN CERTIFICATE")

    till.command.remove(flag)
    till.restart()
    annotate(shop, "local")
    until(lambda: finding(till, "pod-api").startswith("failed: pod default/app asks for local"), "the doctor")
    annotate(shop, None)
    until_equal(authorities, 1, "the kubelet to drop the device's CA")
    until(
        lambda: POD_ADDRESS not in till.machine.run(["iptables-save"]).stdout,
        "kube-proxy to drop the address",
    )
    till.command.append(flag)
    till.restart()
    until_equal(lambda: price(shop), "2", "the pod to reach the API server")
