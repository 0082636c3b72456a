"""What cloudcore passes to the API server for an untrusted device. Its own login is an admin's certificate."""

import base64
import json
import zlib

import pytest
import yaml

from cloudcore.kube.api import connect
from cloudcore.kube.errors import ApiError
from cloudcore.kube.pod_requests import send_as_pod
from lab import manifests
from lab.servers.proxy import HttpProxy
from lab.waiting import until_equal
from proto.messages import KubeletHealth
from proto.streams.api import DEFLATE_WINDOW_BITS, ApiRequest
from support.device_status import chiller_kind
from support.untrusted_device import connected, create_pod, own_pod

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
JSON = ["content-type", "application/json"]


@pytest.fixture(scope="module")
def site(module_site):
    module_site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "app"}})
    yield module_site
    module_site.api.delete_all("Pod", module_site.namespace)


@pytest.fixture
def device(site):
    with connected(site, "till", KubeletHealth.ALIVE) as device:
        yield device


def token_of(site, pod=None):
    spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}} if pod else {}
    path = f"{site.api.path('ServiceAccount', 'app')}/token"
    return site.api.request("POST", path, {"spec": spec})["status"]["token"]


@pytest.fixture
def token(site, device):
    if not site.api.find("Pod", "own"):
        own_pod(site, device, "own")
    return token_of(site, "own")


def ask(device, token, target=WHO_AM_I, headers=(), method="POST", body=None):
    """The status, and cloudcore's refusal or the API server's document."""
    opening = json.dumps([method, target, token, [JSON, *headers]]) + "\n" + json.dumps(body or {})
    head, _, body = device.read_stream("api", opening.encode()).partition(b"\n")
    status, _, refusal, _ = json.loads(head)
    return status, refusal or json.loads(zlib.decompressobj(DEFLATE_WINDOW_BITS).decompress(body))


def test_a_request_is_made_as_the_pod_whatever_its_headers_say(site, device, token):
    headers = ["authorization", "Basic eDp5"], ["x-remote-user", "admin"], ["content-length", "0"]
    status, review = ask(device, token, headers=headers)
    assert (status, review["status"]["userInfo"]["username"]) == (
        201,
        f"system:serviceaccount:{site.namespace}:app",
    )


def test_a_token_with_a_wrong_signature_does_not_become_cloudcores_login(device, token):
    status, document = ask(device, token.rpartition(".")[0] + ".AAAA")
    assert (status, document["kind"]) == (401, "Status")


def test_only_the_token_of_a_pod_on_that_node_is_passed_on(site, device, token):
    create_pod(site.api, "elsewhere", "another-node")
    own_pod(site, device, "later")
    nested = base64.urlsafe_b64encode(b"[" * 9000).decode()
    for other in (token_of(site, "elsewhere"), token_of(site), "a-users-token", f"a.{nested}.c"):
        assert ask(device, other) == (401, "the token is not that of a pod on till")


def test_another_token_is_not_passed_on_as_a_websocket_protocol(site, device, token):
    """The API server tries that one if the token in the Authorization header fails."""
    other = base64.urlsafe_b64encode(token_of(site).encode()).decode().rstrip("=")
    protocols = "sec-websocket-protocol", f"v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.{other}"
    invalid = token.rpartition(".")[0] + ".AAAA"
    assert ask(device, invalid, "/api", [("upgrade", "websocket"), protocols], "GET")[0] == 401


@pytest.mark.parametrize(
    "fields",
    [
        {"token": ""},
        {"target": "@127.0.0.1:1/version"},
        {"target": "/api/%2e%2e/version"},
        {"target": "/version HTTP/1.1\r\n"},
        {"method": "CONNECT"},
        {"headers": [["accept", "a\r\nx-remote-user: admin"]]},
    ],
)
def test_a_malformed_request_is_refused(device, token, fields):
    status, refusal = ask(device, **{"token": token} | fields)
    assert (status, type(refusal)) == (400, str)


def test_a_pod_with_the_right_cannot_write_a_status_that_another_node_owns(site, device, token):
    api = site.api

    def write(name, path="status"):
        body = api.get("Chiller", name) | {"status": {"celsius": 9}}
        return ask(device, token, f"{api.path('Chiller', name)}/{path}", method="PUT", body=body)[0]

    with chiller_kind(api):
        right = {"apiGroups": ["lab.example"], "resources": ["chillers/status"], "verbs": ["update"]}
        site.cluster.grant(f"system:serviceaccount:{site.namespace}:app", [right])
        site.add_edge("far", start=False)
        for node in ("far", "till"):
            api.create(manifests.chiller(node, node))
        until_equal(lambda: write("till"), 200, "the right to take effect")
        api.create(manifests.sync_policy("chillers", manifests.chiller_rule()))
        until_equal(lambda: write("far"), 403, "the policy to take effect")
        assert [write("far", path) for path in ("st%61tus", "status/", "/status")] == [403] * 3
        assert write("till") == 200
        api.delete("SyncPolicy", "chillers")


async def status_through(site, tmp_path, token, cluster=(), user=None):
    config = yaml.safe_load(site.cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"].update(cluster)
    if user is not None:
        config["users"][0]["user"] = user
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    request = ApiRequest("POST", WHO_AM_I, token, [tuple(JSON)])
    async with (
        connect(tmp_path / "kubeconfig") as api,
        send_as_pod(api.transport, request, b"{}") as response,
    ):
        return response.status


async def test_the_kubeconfigs_proxy_and_server_name_apply(site, tmp_path):
    with HttpProxy() as proxy:
        server = f"api.test:{site.cluster.port}"
        cluster = {"server": f"https://{server}", "tls-server-name": "localhost", "proxy-url": proxy.url}
        assert await status_through(site, tmp_path, token_of(site), cluster) == 201
        assert proxy.requests == [f"CONNECT {server}"]


async def test_nothing_is_sent_to_a_server_that_supplies_cloudcores_login_itself(site, tmp_path):
    with pytest.raises(ApiError, match="does not log in to the API server itself"):
        await status_through(site, tmp_path, token_of(site), user={})


def test_the_administrator_can_turn_it_off(site):
    site.cloud.command.append("--no-pod-api")
    site.cloud.restart()
    try:
        with connected(site, "till", KubeletHealth.ALIVE) as device:
            assert ask(device, "any") == (403, "cloudcore runs with --no-pod-api")
    finally:
        site.cloud.command.pop()
        site.cloud.restart()
