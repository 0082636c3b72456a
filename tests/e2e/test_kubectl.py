"""Stock kubectl on a device behind NAT, through two replicas, with the API server's default address preference."""

import asyncio
import base64
import hashlib
import json
import os
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise

import aiohttp
import pytest
import yaml

from lab.manifests import condition
from lab.ports import LOOPBACK
from lab.process import run
from lab.waiting import until, until_equal
from lab.world.device import DeviceSpec
from lab.world.shop import Shop
from lab.world.world import INTERNAL_IP_FIRST, KUBELET_CLIENT
from support.ha_checks import FAR, NEAR, wait_sessions
from support.kubectl_shop import Kubectl, call, connect, device_addresses, endpoint_of

pytestmark = pytest.mark.isolated
after = pytest.mark.after

SERVES = "trap exit TERM; httpd -f -p 8080 -h /www & wait"
STABLE_ADDRESS = "127.0.0.9"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "SPDY/3.1", "X-Stream-Protocol-Version": "v4.channel.k8s.io"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop"), replicas=2) as shop:
        shop.add_devices(NEAR, DeviceSpec(FAR, relay=True))
        wait_sessions([shop.site.cloud, *shop.site.replicas], [1, 1])
        web = shop.pod("web", FAR, f"echo one; echo two; echo three; {SERVES}")
        web["spec"]["containers"][0]["env"] = [
            {"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}
        ]
        echo = shop.pod("echo", FAR, 'while read -r line; do echo "got $line"; done')
        echo["spec"]["containers"][0]["stdin"] = True
        once = shop.pod(
            "once", FAR, f"if [ -e /d/ran ]; then echo again; {SERVES}; fi; touch /d/ran; echo first"
        )
        once["spec"]["volumes"] = [{"name": "d", "emptyDir": {}}]
        once["spec"]["containers"][0]["volumeMounts"] = [{"name": "d", "mountPath": "/d"}]
        for pod in (web, echo, once):
            shop.api.create(pod)
        template = {
            "metadata": {"labels": {"app": "kiosk"}},
            "spec": shop.pod("", NEAR, f"hostname; {SERVES}")["spec"],
        }
        spec = {"replicas": 2, "selector": {"matchLabels": {"app": "kiosk"}}, "template": template}
        shop.api.create(
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "kiosk"}, "spec": spec}
        )
        for name in ("web", "echo"):
            shop.wait_pod_ready(name)
        until(lambda: shop.api.get("Deployment", "kiosk")["status"]["readyReplicas"] == 2, "the kiosks")
        yield shop


@pytest.fixture
def kubectl(shop):
    return Kubectl(shop)


@pytest.fixture(params=["WebSockets", "SPDY"])
def either(shop, request):
    return Kubectl(shop, websockets=request.param == "WebSockets")


def endpoint(shop, node):
    return endpoint_of(shop.api.get("Node", node))


def api_servers_certificate(shop):
    return shop.world.kubelet_client_certificate, shop.world.kubelet_client_key


def certificate_of(shop, user, groups=()):
    [entry] = yaml.safe_load(shop.world.cluster.kubeconfig_for(user, groups=groups).read_text())["users"]
    path = shop.folder / f"{user}.pem"
    path.write_bytes(b"".join(map(base64.b64decode, entry["user"].values())))
    return (path,)


def test_the_node_names_cloudcore_and_the_pod_has_the_devices_address(shop, kubectl):
    device, node = shop.devices[FAR], shop.api.get("Node", FAR)
    own = {"InternalIP": device.machine.address, "Hostname": FAR}
    assert endpoint_of(node)[0] == LOOPBACK and endpoint_of(node) != endpoint(shop, NEAR)
    assert device_addresses(node) == own
    assert {one["type"]: one["address"] for one in device.api.get("Node", FAR)["status"]["addresses"]} == own
    assert shop.api.get("Pod", "web")["status"]["hostIP"] == device.machine.address
    assert kubectl("exec", "web", "--", "sh", "-c", "echo $HOST_IP").stdout == f"{device.machine.address}\n"


def test_logs_and_their_flags(shop, kubectl):
    def logs(*flags):
        return kubectl("logs", "web", *flags).stdout.splitlines()

    until(lambda: len(logs()) == 3, "the pod's three lines")
    assert logs() == ["one", "two", "three"]
    assert logs("--tail=1") == ["three"]
    assert logs("--tail=1", "--limit-bytes=3") == ["thr"]
    [stamped] = logs("--tail=1", "--timestamps")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{9}Z three", stamped)
    assert logs("--since=1h") == logs("--since-time=2001-01-01T00:00:00Z") == logs()
    until_equal(lambda: logs("--since=1s"), [], "the lines to be a second old")
    assert shop.site.cloudcore("logs", "web").stdout.splitlines() == logs()


def test_logs_by_label_and_of_a_deployment(shop, kubectl):
    kiosks = {name for name in shop.api.names("Pod") if name.startswith("kiosk-")}
    until_equal(lambda: set(kubectl("logs", "-l", "app=kiosk").stdout.split()), kiosks, "both pods' logs")
    assert len(kiosks) == 2 and kubectl("logs", "deploy/kiosk").stdout.strip() in kiosks


def test_the_previous_log_and_the_kubelets_own_errors(kubectl):
    until_equal(lambda: kubectl("logs", "once", check=False).stdout, "again\n", "the second run")
    assert kubectl("logs", "once", "-p").stdout == "first\n"
    assert 'previous terminated container "main" in pod "web" not found' in kubectl.error("logs", "web", "-p")


def test_attach_writes_to_a_container_whose_log_is_followed(kubectl, either):
    word = os.urandom(4).hex()
    with (
        kubectl.in_background("logs", "-f", "echo") as logs,
        either.on_terminal("attach", "-i", "echo") as user,
    ):
        user.type(f"{word}\n")
        user.wait_for_log(f"got {word}")
        logs.wait_for_log(f"got {word}")


def test_exec_has_stdin_both_outputs_and_the_exit_code(either):
    script = "tr a-z A-Z; echo trouble >&2; exit 7"
    result = either("exec", "-i", "web", "--", "sh", "-c", script, stdin="prices\n", check=False)
    assert (result.returncode, result.stdout) == (7, "PRICES\n")
    assert result.stderr == "trouble\ncommand terminated with exit code 7\n"
    assert "not found" in either.error("exec", "web", "--", "no-such-program")


def test_exec_and_logs_go_on_past_the_nodes_budget(shop, kubectl):
    def set_budget(text):
        shop.api.patch("Node", FAR, {"metadata": {"annotations": {"kubetether.io/budget": text}}})

    def is_exhausted():
        return condition(shop.api.get("Node", FAR), "BudgetExhausted").get("status")

    set_budget("0/day")
    try:
        until_equal(is_exhausted, "True", "the condition")
        assert kubectl("exec", "web", "--", "hostname").stdout == "web\n"
        assert kubectl("logs", "web").stdout.startswith("one\n")
    finally:
        set_budget(None)
    until_equal(is_exhausted, "False", "the condition")


def test_exec_takes_a_long_command(kubectl):
    word = "é" * 20_000
    assert kubectl("exec", "web", "--", "echo", word).stdout == f"{word}\n"


def test_a_shell_on_a_terminal_follows_its_size(either):
    with either.on_terminal("exec", "-it", "web", "--", "sh") as shell:
        shell.wait_for_log("# ")
        shell.type("while sleep 0.1; do stty size; done\n")
        shell.wait_for_log("^24 80")
        shell.resize(50, 132)
        shell.wait_for_log("^50 132")
        shell.type("\x03")
        shell.wait_for_log(r"\^C[\s\S]*# ")
        shell.type("exit 3\n")
        assert shell.wait_for_exit() == 3


def test_cp_both_ways(either, tmp_path):
    data = os.urandom(8_000_000)
    (tmp_path / "out").write_bytes(data)
    either("cp", tmp_path / "out", "web:/data")
    assert (
        either("exec", "web", "--", "sha256sum", "/data").stdout.split()[0]
        == hashlib.sha256(data).hexdigest()
    )
    either("cp", "web:/data", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data


def test_port_forward_has_several_connections_at_once(either):
    with either.in_background("port-forward", f"--address={LOOPBACK}", "web", ":8080") as forward:
        port = int(forward.wait_for_log(r"Forwarding from [\d.]+:(\d+)")[1])
        with ExitStack() as stack:
            clients = [stack.enter_context(socket.create_connection((LOOPBACK, port), 60)) for _ in range(8)]
            for client in reversed(clients):
                client.sendall(b"GET / HTTP/1.0\r\n\r\n")
                with client.makefile("rb") as page:
                    assert page.read().endswith(b"\r\n\r\nweb\n")


def test_debug_attaches_to_an_ephemeral_container(shop, either):
    kiosk = min(name for name in shop.api.names("Pod") if name.startswith("kiosk-"))
    flags = f"--image={shop.world.busybox_image}", "--target=main", "--profile=baseline"
    with either.on_terminal("debug", "-it", kiosk, *flags, "--", "sh") as shell:
        shell.wait_for_log("command prompt")
        shell.type("ps; exit 4\n")
        shell.wait_for_log("httpd -f")
        shell.wait_for_exit()


def test_many_commands_at_once_on_both_nodes(kubectl):
    targets = ["web", "deploy/kiosk"] * 6
    with ThreadPoolExecutor(len(targets)) as threads:
        names = threads.map(lambda target: kubectl("exec", target, "--", "hostname").stdout, targets)
        assert [name[:3] for name in names] == ["web", "kio"] * 6


def exec_over_websocket(shop, protocol, script, between=lambda: None):
    """The API server passes these protocols on as they are, so the kubelet speaks WebSockets too."""

    async def talk():
        cluster = shop.world.cluster
        tls = ssl.create_default_context(cafile=cluster.folder / "ca.crt")
        tls.load_cert_chain(*certificate_of(shop, "root", ["system:masters"]))
        url = f"wss://{LOOPBACK}:{cluster.port}/api/v1/namespaces/default/pods/web/exec"
        query = [("stdout", "1"), *(("command", word) for word in ("sh", "-c", script))]
        channels = {}
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(url, params=query, ssl=tls, protocols=[protocol], autoping=False) as connection,
        ):
            await connection.ping(b"hello")
            async for message in connection:
                data = message.data
                if message.type is aiohttp.WSMsgType.PONG:
                    channels["pong"] = data
                    await asyncio.to_thread(between)
                elif isinstance(data, str):
                    channels[int(data[0])] = channels.get(int(data[0]), b"") + base64.b64decode(data[1:])
                else:
                    channels[data[0]] = channels.get(data[0], b"") + data[1:]
        return channels

    return asyncio.run(asyncio.wait_for(talk(), 60))


@pytest.mark.parametrize("protocol", ["v4.channel.k8s.io", "v4.base64.channel.k8s.io"])
def test_a_websocket_reaches_the_kubelet(shop, protocol):
    script = "until rm /pinged; do sleep 0.1; done; hostname"
    channels = exec_over_websocket(
        shop, protocol, script, lambda: shop.kubectl("exec", "web", "--", "touch", "/pinged")
    )
    assert (channels["pong"], channels[1], json.loads(channels[3])["status"]) == (
        b"hello",
        b"web\n",
        "Success",
    )


def test_pings_do_not_cross_the_link(shop):
    link, pings = shop.devices[FAR].link, 5000
    with closing(connect(endpoint(shop, FAR), api_servers_certificate(shop))) as connection:
        connection.request("POST", "/exec/default/web/main?command=true&output=1", headers=UPGRADE)
        client = connection.sock
        assert client.recv(4096).startswith(b"HTTP/1.1 101 ")
        before = link.bytes_total
        for number in range(pings):
            client.sendall(ping := bytes.fromhex("8003000600000004") + (2 * number + 1).to_bytes(4))
            assert client.recv(len(ping)) == ping
        assert link.bytes_total - before < pings * len(ping) / 2  # other pods' statuses may pass meanwhile


def test_clients_that_left_with_unread_input_do_not_use_up_the_nodes_streams(shop):
    replica, flood = shop.site.replicas[0], ["sh", "-c", 'exec "$@" < /dev/zero', "sh"]

    def abandon(kubectl, count):
        with ExitStack() as stack:
            commands = [
                kubectl.in_background("exec", "-i", "web", "--", "sh", "-c", "echo on; sleep 77")
                for _ in range(count)
            ]
            for command in commands:
                command.command[:0] = flood
                stack.enter_context(command)
            for command in commands:
                command.wait_for_log("on")
            return stack.pop_all()

    with abandon(Kubectl(shop, websockets=False), 1):
        pass
    replica.wait_for_log(r"ended \(the client left\).*sleep 77")
    with abandon(Kubectl(shop), 17):
        replica.wait_for_log(r"ended \(its input was not being read, nor that of 16 later")


def test_a_command_fails_when_the_kubelet_restarts(shop, kubectl):
    with kubectl.in_background(
        "exec", "deploy/kiosk", "--", "sh", "-c", "echo started; sleep 300"
    ) as command:
        command.wait_for_log("started")
        shop.devices[NEAR].machine.kubelet.restart()
        assert command.wait_for_exit() == 1 and "ended before the command did" in command.log()
    until(lambda: kubectl("exec", "deploy/kiosk", "--", "true", check=False).returncode == 0, "the kubelet")


def test_each_command_is_logged(shop, kubectl):
    kubectl("exec", "web", "--", "echo", "a b\x1b[2J")
    with kubectl.on_terminal("attach", "-i", "echo"), kubectl.in_background("port-forward", "web", ":8080"):
        where = f"on node {FAR} by {KUBELET_CLIENT}"
        for line in (
            f"started: exec in pod default/web {where}, container main, command echo 'a b\\x1b[2J'",
            f"ended (its status was sent): exec in pod default/web {where}, container main, command echo",
            f"started: attach in pod default/echo {where}",
            f"started: port-forward in pod default/web {where}",
        ):
            shop.site.replicas[0].wait_for_log(re.escape(line))


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/containerLogs/default/web/main", {}),
        ("/containerLogs/default/missing/main", {}),
        ("/exec/default/web/main?command=true&output=1", UPGRADE),
        ("/attach/default/web/main?output=1", UPGRADE),
        ("/portForward/default/web", UPGRADE),
        (f"/nodes/{FAR}/metrics/resource", {}),
        ("/pods", {}),
    ],
)
def test_a_caller_without_the_right_is_refused(shop, path, headers):
    def status(**credential):
        return call(endpoint(shop, FAR), path, **{"headers": headers} | credential)[0]

    own = shop.devices[FAR].data_dir
    device = shop.folder / "device.crt", own / "node.key"
    device[0].write_text(json.loads((own / "identity.json").read_text())["certificate"])
    token = shop.kubectl("create", "token", "default").stdout.strip()
    assert status() == status(certificate=device) == 401
    assert status(headers=headers | {"Authorization": "Bearer wrong"}) == 401
    assert status(certificate=certificate_of(shop, "system:node:worker", ["system:nodes"])) == 403
    assert status(certificate=certificate_of(shop, "visitor")) == 403
    assert status(headers=headers | {"Authorization": f"Bearer {token}"}) == 403


def test_the_right_is_to_one_node_and_a_command_needs_create(shop):
    rule = {"apiGroups": [""], "resources": ["nodes/proxy"], "verbs": ["get"], "resourceNames": [FAR]}
    shop.world.cluster.grant("reader", [rule])
    kiosk = next(name for name in shop.api.names("Pod") if name.startswith("kiosk-"))

    def get(path, **more):
        return call(endpoint(shop, FAR), path, certificate=certificate_of(shop, "reader"), **more)

    until_equal(lambda: get("/containerLogs/default/web/main?tailLines=1"), (200, "three\n"), "the grant")
    assert get(f"/containerLogs/default/{kiosk}/main")[0] == 403
    status, text = get("/exec/default/web/main?command=true&output=1", headers=UPGRADE)
    assert status == 403 and "may not create nodes/proxy" in text


def test_only_a_replica_may_forward(shop):
    path = f"/v1/kubelet/{FAR}/-/containerLogs/default/web/main"
    for certificate in ((), api_servers_certificate(shop)):
        assert call((LOOPBACK, shop.site.replicas[0].port), path, certificate=certificate)[0] == 403


def test_a_request_through_one_nodes_proxy_reads_no_log_of_another(shop):
    def get(node):
        headers = {"X-Forwarded-Uri": f"/api/v1/nodes/{node}/proxy/containerLogs/default/web/main"}
        path, certificate = "/containerLogs/default/web/main?tailLines=1", api_servers_certificate(shop)
        return call(endpoint(shop, FAR), path, certificate=certificate, headers=headers)[1]

    assert (get(FAR), get(NEAR)) == ("three\n", f"that is not on node {NEAR}; name its own node")


def test_on_the_device_only_edgecore_may_call_the_kubelet(shop):
    device = shop.devices[FAR]
    with device.machine.link.inside():
        assert (
            call((LOOPBACK, 10250), "/pods", certificate=[device.data_dir / "kubelet-client.pem"])[0] == 200
        )
        assert call((LOOPBACK, 10250), "/pods")[0] == 401
        assert call((LOOPBACK, 10250), "/pods", certificate=[device.data_dir / "local-api.pem"])[0] == 401
        with pytest.raises(ConnectionRefusedError):
            call((device.machine.address, 10250), "/pods")


def test_an_edit_of_the_nodes_address_is_undone(shop):
    before = endpoint(shop, FAR)
    addresses = [{"type": "Hostname", "address": "localhost"}]
    shop.kubectl(
        "patch",
        "node",
        FAR,
        "--subresource=status",
        "--type=merge",
        "-p",
        json.dumps({"status": {"addresses": addresses}}),
    )
    until(lambda: shop.api.get("Node", FAR)["status"]["addresses"] != addresses, "the address to be put back")
    assert endpoint(shop, FAR) == before


def test_a_command_that_loses_its_node_fails_and_so_does_the_next(shop, kubectl):
    device, script = shop.devices[FAR], "echo started; sleep 300"
    with ExitStack() as stack:
        commands = [
            stack.enter_context(
                Kubectl(shop, websockets=on).in_background("exec", "web", "--", "sh", "-c", script)
            )
            for on in (True, False)
        ]
        for command in commands:
            command.wait_for_log("started")
        status = json.loads(exec_over_websocket(shop, "v4.channel.k8s.io", script, device.stop)[3])
        assert status["status"] == "Failure" and "ended before the command did" in status["message"]
        for command in commands:
            assert command.wait_for_exit() == 1
            assert f"the connection to node {FAR} ended before the command did" in command.log()

    until(lambda: condition(shop.api.get("Node", FAR), "Ready")["status"] != "True", "the node to be offline")
    for on in (True, False):
        for arguments in (
            ["logs", "web"],
            ["exec", "web", "--", "true"],
            ["attach", "web"],
            ["port-forward", "web", ":80"],
        ):
            assert f"node {FAR} is offline; check its power and its link" in Kubectl(
                shop, websockets=on
            ).error(*arguments)
    device.start()
    device.wait_schedulable()
    assert kubectl("exec", "web", "--", "hostname").stdout == "web\n"


def test_a_handover_changes_the_address_once_and_sends_the_device_nothing(shop, kubectl):
    device, follower = shop.devices[FAR], shop.site.replicas[0]
    watch = kubectl.in_background(
        "get", "node", FAR, "-w", "-o=jsonpath={.status.addresses}{.status.daemonEndpoints}{'\\n'}"
    )
    with watch, kubectl.in_background("exec", "web", "--", "sh", "-c", "echo started; sleep 300") as command:
        watch.wait_for_log("Port")
        command.wait_for_log("started")
        copy = device.api.get("Node", FAR)
        assert follower.stop() == 0
        assert command.wait_for_exit() == 1 and "ended before the command did" in command.log()

        until_equal(lambda: endpoint(shop, FAR), endpoint(shop, NEAR), "the other replica's address")
        assert kubectl("exec", "web", "--", "hostname").stdout == "web\n"
        shop.api.create(shop.pod("marker", FAR))
        until(lambda: device.api.get("Pod", "marker"), "the device to be in sync again")
        assert device.api.get("Node", FAR) == copy
        watch.wait_for_log(str(endpoint(shop, NEAR)[1]))
        shown = watch.log().splitlines()
        assert sum(old != new for old, new in pairwise(shown)) == 1


@after("test_a_handover_changes_the_address_once_and_sends_the_device_nothing")
def test_wait_and_why_know_that_the_devices_copy_is_current(shop):
    spec = {"nodeSelector": {}, "resources": [{"apiVersion": "v1", "kind": "Node", "names": [FAR]}]}
    head = {"apiVersion": "kubetether.io/v1alpha1", "kind": "ClusterSyncPolicy", "metadata": {"name": "far"}}
    shop.api.create(head | {"spec": spec})
    shop.site.cloudcore("wait", "clustersyncpolicy/far", "--timeout=60s")
    shop.site.cloudcore("pin", f"node/{FAR}", f"--node={NEAR}")
    why = "why", f"node/{FAR}", f"--node={NEAR}", "--output=json"
    until(lambda: json.loads(shop.site.cloudcore(*why, check=False).stdout)["current"], "the pin's receipt")


@after("test_a_handover_changes_the_address_once_and_sends_the_device_nothing")
def test_replicas_behind_one_address_forward_to_each_other(shop, tmp_path):
    """As a Service would, the address leads to one replica. That one serves NEAR, and the other FAR."""
    shop.world.restart_apiserver(INTERNAL_IP_FIRST)
    first, second = shop.site.cloud, shop.site.replicas[0]
    assert first.stop() == 0
    for replica, address in ((first, "127.0.0.2"), (second, "127.0.0.3")):
        replica.command += [f"--kubelet-listen={address}:10250", f"--kubelet-address={STABLE_ADDRESS}"]
        replica.command.append("--kubelet-idle-timeout=7s")  # longer than the time between two pings
        replica.start()
    run(f"iptables -t nat -A OUTPUT -d {STABLE_ADDRESS} -j DNAT --to-destination 127.0.0.2".split())
    wait_sessions([first, second], [1, 1])
    second.wait_for_log(f"{FAR} is connected")
    for node in (NEAR, FAR):
        until_equal(lambda node=node: endpoint(shop, node), (STABLE_ADDRESS, 10250), "the stable address")

    for websockets in (True, False):
        kubectl = Kubectl(shop, websockets=websockets)
        test_exec_has_stdin_both_outputs_and_the_exit_code(kubectl)
        test_cp_both_ways(kubectl, tmp_path)
        test_port_forward_has_several_connections_at_once(kubectl)
        test_attach_writes_to_a_container_whose_log_is_followed(kubectl, kubectl)
    test_exec_takes_a_long_command(kubectl)
    test_the_previous_log_and_the_kubelets_own_errors(kubectl)
    first.wait_for_log(f"started: exec in pod default/web on node {FAR}")


@after("test_replicas_behind_one_address_forward_to_each_other")
def test_an_idle_shell_ends_and_a_slow_command_does_not(shop, kubectl):
    slow = "for n in 1 2 3 4 5; do sleep 2; echo $n; done"
    with ExitStack() as stack:
        command = stack.enter_context(kubectl.in_background("exec", "web", "--", "sh", "-c", slow))
        shells = [
            stack.enter_context(Kubectl(shop, websockets=on).on_terminal("exec", "-it", "web", "--", "sh"))
            for on in (True, False)
        ]
        for shell in shells:
            shell.wait_for_log("nothing was sent for 7 s, which is cloudcore's --kubelet-idle-timeout")
            assert shell.wait_for_exit() == 1
        assert (command.wait_for_exit(), command.log().split()) == (0, list("12345"))


@after("test_replicas_behind_one_address_forward_to_each_other")
def test_the_next_command_waits_for_the_handover_from_a_killed_replica(shop, kubectl):
    with kubectl.in_background("exec", "web", "--", "sh", "-c", "while echo on; do sleep 1; done") as command:
        command.wait_for_log("on")
        shop.site.replicas[0].kill()
        assert command.wait_for_exit() == 1 and "ended before the command did" in command.log()
    assert kubectl("exec", "web", "--", "hostname").stdout == "web\n"
    assert endpoint(shop, FAR) == (STABLE_ADDRESS, 10250)


@after("test_the_next_command_waits_for_the_handover_from_a_killed_replica")
def test_without_the_flag_the_node_shows_the_device_again(shop):
    cloud = shop.site.cloud
    assert cloud.stop() == 0
    cloud.command = [word for word in cloud.command if not str(word).startswith("--kubelet-")]
    cloud.start()
    own = {"type": "InternalIP", "address": shop.devices[FAR].machine.address}
    until(lambda: own in shop.api.get("Node", FAR)["status"]["addresses"], "the device's address")
    names = shop.api.get("Node", FAR)["metadata"]["annotations"]
    assert not [name for name in names if name.startswith(("kubetether.io/device-", "metrics.k8s.io/"))]
