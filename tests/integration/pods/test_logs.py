"""`cloudcore logs`, on log files that the test writes as a runtime would."""

import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPSConnection, IncompleteRead
from itertools import repeat

import pytest
import yaml

from bus.tls import client_context
from edgecore.identity.files import load_identity
from lab import manifests
from lab.ports import LOOPBACK, reserved_port
from lab.process import Process
from lab.site import CLOUDCORE, Cloudcore
from lab.waiting import until
from proto.limits import MAX_LOGS
from support.container_logs import append, record

BIG_LINES = [b"%d %s" % (n, b"x" * 1000) for n in range(1000)]  # many windows of credit
READABLE_PODS = ["web", "odd", "sly", "far", "gone", "ending", "cut"]


class LogSite:
    """Two replicas and the node `till`. `token` belongs to a user who may read the logs of READABLE_PODS."""

    def __init__(self, site, folder):
        self.site, self.folder = site, folder
        self.standby = None  # the second replica, which forwards to the first
        self.edge = self.add_edge("till")
        self.identity = load_identity(self.edge.data_dir).credentials
        site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "reader"}})
        self.token = site.cluster.kubectl("create", "token", "reader", "-n", site.namespace).strip()

    def add_edge(self, name):
        return self.site.add_edge(name, flags=[f"--pod-logs-dir={self.folder / 'pods'}"])

    def add_pod(self, name, node, containers, annotations=None):
        """Returns the pod's log folder."""
        spec = {"nodeName": node, "containers": [{"name": c, "image": "none"} for c in containers]}
        metadata = {"name": name, "annotations": annotations}
        pod = self.site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        return self.folder / "pods" / f"{self.site.namespace}_{name}_{pod['metadata']['uid']}"

    def command(self, *arguments, kubeconfig=None):
        kubeconfig = kubeconfig or self.site.cluster.kubeconfig
        return [*CLOUDCORE, "logs", *arguments, "-n", self.site.namespace, f"--kubeconfig={kubeconfig}"]


@pytest.fixture(scope="module")
def logs(module_site, tmp_path_factory):
    site, folder = module_site, tmp_path_factory.mktemp("logs")
    user = f"system:serviceaccount:{site.namespace}:reader"
    rule = {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"], "resourceNames": READABLE_PODS}
    site.cluster.grant(user, [rule])
    with ExitStack() as stack:
        for kind in ("ClusterRole", "ClusterRoleBinding"):
            stack.callback(site.api.delete, kind, f"lab-{user}")
        logs = LogSite(site, folder)
        synced = {"apiVersion": "v1", "kind": "Pod", "names": ["web", "odd", "sly", "ending", "cut"]}
        site.api.create(manifests.sync_policy("pods", synced))
        web = logs.add_pod("web", "till", ["big", "app"], {"kubectl.kubernetes.io/default-container": "app"})
        logs.add_pod("odd", "till", ["a", "b"])
        logs.add_pod("sly", "till", ["app"], {"kubernetes.io/config.mirror": f"x/../{web.name}"})
        logs.add_pod("far", "elsewhere", ["a"])
        append(web / "app/9.log", record(b"before"))
        append(web / "app/10.log", record(b"one"), record(b"\x1b[2J\xff", b"P"), record(b"two"))
        append(web / "big/0.log", *map(record, BIG_LINES))
        until(lambda: logs.edge.api.names("Pod") == {"web", "odd", "sly"}, "the pods to reach the node")
        port = stack.enter_context(reserved_port())
        logs.standby = stack.enter_context(
            Cloudcore(folder / "standby", port, site.cluster.kubeconfig, site.broker.url, [])
        )
        yield logs
    assert "Traceback" not in "".join([*site.logs().values(), logs.standby.log()])


@pytest.fixture
def ask(logs):
    """Requests a log over HTTPS, and returns the response unread."""

    def request(target, token=logs.token, standby=False, as_node=False, source=LOOPBACK):
        tls = client_context(logs.identity.bundle, logs.identity if as_node else None)
        port = (logs.standby if standby else logs.site.cloud).port
        connection = stack.enter_context(
            closing(HTTPSConnection(LOOPBACK, port, context=tls, timeout=60, source_address=(source, 0)))
        )
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("GET", f"/v1/logs/{logs.site.namespace}/{target}", headers=headers)
        response = connection.getresponse()
        response.disconnect = connection.close
        return response

    with ExitStack() as stack:
        yield request


def test_a_token_reads_a_log_and_a_terminal_gets_control_characters_escaped(logs, tmp_path):
    config = yaml.safe_load(logs.site.cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": logs.token}
    (by_token := tmp_path / "reader.kubeconfig").write_text(yaml.safe_dump(config))
    screen, terminal = pty.openpty()
    with open(screen, "rb"), open(terminal, "wb"):
        command = logs.command("web", "--tail=1", kubeconfig=by_token)
        assert subprocess.run(command, stdout=terminal, stderr=subprocess.PIPE, timeout=60).stderr == b""
        assert os.read(screen, 100) == b"\\x1b[2J\\xfftwo\r\n"


def test_a_user_without_the_right_is_refused(logs):
    command = logs.command("web", kubeconfig=logs.site.cluster.kubeconfig_for("stranger"))
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert b"user stranger may not get pods/log" in done.stderr
    assert (done.returncode, done.stdout) == (1, b"")


def test_the_log_of_the_previous_run(ask):
    assert ask("web?previous=true").read() == b"before\n"


def test_a_large_log_arrives_whole_through_another_replica(ask):
    assert ask("web?container=big", standby=True).read() == b"\n".join(BIG_LINES) + b"\n"


@pytest.mark.parametrize(
    ("target", "options", "status", "cause"),
    [
        ("web", {"token": None}, 401, "no token or client certificate"),
        ("web", {"token": "mistyped", "standby": True}, 401, "no token or client certificate"),
        ("web", {"token": None, "as_node": True}, 401, "no token or client certificate"),
        ("other", {}, 403, "may not get pods/log"),
        ("gone", {}, 404, "there is no pod gone"),
        ("odd", {}, 400, "choose one of a, b"),
        ("odd?container=a", {}, 409, "has no log"),
        ("web?container=../app", {}, 400, "has no container"),
        ("web?tail=some", {}, 400, "not a number"),
        ("web?container=big&previous=true", {"standby": True}, 409, "no previous run"),
        ("sly", {}, 409, "do not name a log folder"),
        ("far", {}, 409, "not an edge node"),
    ],
)
def test_a_refusal_names_its_cause(ask, target, options, status, cause):
    answer = ask(target, **options)
    assert (answer.status, cause in (body := answer.read().decode())) == (status, True), body


def test_a_caller_that_leaves_frees_its_stream_even_if_silent_and_forwarded(ask):
    followers = [ask("web?follow=true&tail=0", standby=True) for _ in range(MAX_LOGS)]
    assert [answer.status for answer in (*followers, ask("web"))] == [200] * MAX_LOGS + [429]
    for follower in followers:
        follower.disconnect()
    until(lambda: ask("web?tail=0").read() == b"", "the streams to be freed")


@pytest.mark.parametrize("standby", [False, True])
def test_a_user_who_holds_all_of_a_nodes_streams_yields_one_to_another(logs, ask, standby):
    def follow():
        answer = ask("web?follow=true&tail=0&user=forged", standby=standby)
        return answer.status == 200 and answer

    followers = [until(follow, "a free stream") for _ in range(MAX_LOGS)]
    server = f"--server={(logs.standby if standby else logs.site.cloud).url}"
    done = subprocess.run(logs.command("web", "--previous", server), capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"before\n", b"")
    with pytest.raises(IncompleteRead):
        followers[-1].read()
    assert [bool(until(follow, "the freed stream")), bool(follow())] == [True, False]


def test_invalid_tokens_are_limited_and_lock_out_no_valid_user(logs, ask):
    def status(token, source):
        return ask("gone", token=token, source=source).status

    flooding, other = "127.0.0.2", "127.0.0.3"
    new_token = logs.site.cluster.kubectl("create", "token", "reader", "-n", logs.site.namespace).strip()
    assert status(logs.token, other) == 404
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(status, map(str, range(100)), repeat(flooding))) == {401, 429}
    assert status(logs.token, flooding) == status(new_token, other) == 404


def test_following_survives_rotation_and_ends_with_the_container(logs, tmp_path):
    path = logs.add_pod("ending", "till", ["app"]) / "app/10.log"
    append(path, record(b"one"), record(b"\x1b[2J\xff", b"P"), record(b"two"))
    until(lambda: logs.edge.api.find("Pod", "ending"), "the pod to reach the node")
    with Process(
        logs.command("ending", "-f", f"--server={logs.standby.url}"), tmp_path / "follow.log"
    ) as following:
        following.wait_for_log("two")
        path.rename(path.with_name("10.log.20260102-030405"))
        append(path, record(b"three"))
        following.wait_for_log("three")
        append(path, record(b"last"))
        status = {"name": "app", "restartCount": 10, "state": {"terminated": {"exitCode": 0}}}
        logs.site.api.patch(
            "Pod", "ending", {"status": {"containerStatuses": [status]}}, subresource="status"
        )
        assert following.wait_for_exit() == 0
    assert following.log_path.read_bytes() == b"one\n\x1b[2J\xfftwo\nthree\nlast\n"


def test_a_node_that_goes_offline_cuts_the_log_short(logs, ask):
    edge = logs.add_edge("scale")
    append(logs.add_pod("cut", "scale", ["app"]) / "app/0.log", record(b"one"))
    until(lambda: edge.api.find("Pod", "cut"), "the pod to reach the node")
    cut = ask("cut?follow=true&tail=0", standby=True)
    assert cut.status == 200
    edge.stop()
    with pytest.raises(IncompleteRead):
        cut.read()
    until(lambda: b"node scale is offline" in ask("cut").read(), "the node to count as offline")
