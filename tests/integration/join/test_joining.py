"""Joining over real HTTPS, with cloudcore's routes in this process and a real API server behind them."""

import asyncio
import base64
import dataclasses
import json
import socket
import stat
from datetime import timedelta

import aiohttp
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from cloudcore.kube.api import connect
from cloudcore.kube.node_metadata import (
    AUTHORITY_ANNOTATION,
    DEFAULT_LABELS,
    DEFAULTS_ANNOTATION,
    EDGE_LABEL,
    KEY_ANNOTATION,
    NO_KUBELET_TAINT,
)
from cloudcore.trust.authority import Authority, fingerprint
from cloudcore.trust.tokens import create_token
from cloudcore.web.join import join_routes
from edgecore.identity.files import load_identity
from edgecore.identity.keys import certificate_request, ensure_key
from kubetether.errors import UserError
from proto.names import node_id
from support.join_server import BROKERS, lose_reply, serving


@pytest.mark.parametrize(
    "name", ["till-1", "till.shop.example", "a" * 62 + "." + "b-c." * 47 + "dd"], ids=len
)
async def test_a_device_becomes_a_node(cloud, cluster, tmp_path, name):
    folder = tmp_path / "new" / "data"
    await cloud.join(name, folder)

    identity = load_identity(folder)
    assert (identity.node, identity.brokers, identity.topic_prefix) == (name, BROKERS, "prefix")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}

    certificate = x509.load_pem_x509_certificate(identity.credentials.certificate)
    certificate.verify_directly_issued_by(cloud.authority.certificate)
    assert certificate.subject.rfc4514_string() == f"CN={node_id(name)}"
    uses = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    assert list(uses) == [ExtendedKeyUsageOID.CLIENT_AUTH]

    node = cluster.api.get("Node", name)
    assert node["metadata"]["annotations"] == {
        KEY_ANNOTATION: fingerprint(certificate.public_bytes(Encoding.DER)),
        AUTHORITY_ANNOTATION: cloud.authority.pin,
        DEFAULTS_ANNOTATION: "true",
    }
    assert node["metadata"]["labels"].keys() == {EDGE_LABEL, *DEFAULT_LABELS} | {
        f"kubernetes.io/{key}" for key in ("hostname", "os", "arch")
    }
    assert NO_KUBELET_TAINT in node["spec"]["taints"]


async def test_the_name_is_the_hostname_and_survives_a_new_hostname(cloud, tmp_path, monkeypatch):
    for hostname in ("Till-7", "renamed"):
        monkeypatch.setattr(socket, "gethostname", lambda hostname=hostname: hostname)
        assert (await cloud.join(None, tmp_path / "a")).node == "till-7"


async def test_a_join_whose_reply_was_lost_can_be_repeated(cloud, cluster, tmp_path):
    async with serving(cloud.routes, cloud.authority, [lose_reply]) as url:
        with pytest.raises(UserError, match="try again"):
            await cloud.join("till", tmp_path / "a", url=url)
    node = cluster.api.get("Node", "till")
    await cloud.join("till", tmp_path / "a")
    assert load_identity(tmp_path / "a").node == "till" and cluster.api.get("Node", "till") == node


async def test_one_device_wins_a_name_and_the_rest_can_choose_again(cloud, tmp_path):
    folders = [tmp_path / letter for letter in "abc"]
    outcomes = await asyncio.gather(*(cloud.join("till", f) for f in folders), return_exceptions=True)
    losers = [f for f, outcome in zip(folders, outcomes, strict=True) if "another key" in str(outcome)]
    assert len(losers) == 2
    assert (await cloud.join("till-2", losers[0])).node == "till-2"


async def test_somebody_elses_node_is_not_taken_over(cloud, cluster, tmp_path):
    node = cluster.api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}})
    with pytest.raises(UserError, match="did not join through kubetether"):
        await cloud.join("worker", tmp_path / "a")
    assert cluster.api.get("Node", "worker") == node


async def test_a_deleted_node_joins_again_from_its_folder_or_a_new_one(cloud, cluster, tmp_path):
    keys = []
    for folder in "aab":
        await cloud.join("till", tmp_path / folder)
        keys.append(cluster.api.get("Node", "till")["metadata"]["annotations"][KEY_ANNOTATION])
        cluster.api.delete("Node", "till")
    assert keys[0] == keys[1] != keys[2]


async def test_a_folder_keeps_its_name_and_its_cluster(cloud, tmp_path):
    identity = await cloud.join("till", tmp_path / "a")
    with pytest.raises(UserError, match=r"already joined as till.*--data-dir"):
        await cloud.join("other", tmp_path / "a")
    with pytest.raises(UserError, match=r"another cluster.*--data-dir"):
        await cloud.join("till", tmp_path / "a", dataclasses.replace(cloud.token, pin="00" * 32))
    assert load_identity(tmp_path / "a") == identity


async def test_wrong_tokens_are_refused_with_the_cause(cloud, cluster, tmp_path):
    for token, message in [
        (await create_token(cloud.api, "kubetether", cloud.token.pin, timedelta(0)), "expired at"),
        (dataclasses.replace(cloud.token, secret="a" * 32), "mistyped"),
        (dataclasses.replace(cloud.token, id="a" * 8), "mistyped"),
        (dataclasses.replace(cloud.token, pin="00" * 32), "CA that the token pins"),
    ]:
        with pytest.raises(UserError, match=message):
            await cloud.join("till", tmp_path / "a", token)
    assert cluster.api.names("Node") == set()


async def test_the_server_is_verified_only_with_the_pinned_ca(cloud, tmp_path):
    other = Authority.generate()
    both = dataclasses.replace(cloud.authority, bundle=other.bundle + cloud.authority.bundle)
    routes = join_routes(cloud.api, lambda: both, "kubetether", BROKERS, "prefix")
    methods = []

    @web.middleware
    async def record_method(request, handler):
        methods.append(request.method)
        return await handler(request)

    async with serving(routes, other, [record_method]) as url:
        with pytest.raises(UserError, match="the token was not sent"):
            await cloud.join("till", tmp_path / "a", url=url)
    assert methods == ["GET"]
    async with serving(routes, both) as url:
        assert (await cloud.join("till", tmp_path / "a", url=url)).credentials.bundle == both.bundle


async def test_the_wrong_port_is_recognised(cloud, broker, tmp_path):
    async with serving([], cloud.authority) as url:
        with pytest.raises(UserError, match=r"does not answer as cloudcore does \(HTTP 404\)"):
            await cloud.join("till", tmp_path / "a", url=url)
    with pytest.raises(UserError, match="address"):
        await cloud.join("till", tmp_path / "a", url=f"https://127.0.0.1:{broker.port}")


async def test_a_cloudcore_without_permission_says_so_once(cloud, cluster, tmp_path, caplog):
    async with connect(cluster.kubeconfig_for("nobody")) as api:
        routes = join_routes(api, lambda: cloud.authority, "kubetether", BROKERS, "prefix")
        async with serving(routes, cloud.authority) as url:
            for _ in range(2):
                with pytest.raises(UserError, match="cloudcore's log"):
                    await cloud.join("till", tmp_path / "a", url=url)
    assert caplog.text.count("cannot enrol devices") == 1 and cloud.token.secret not in caplog.text


async def test_malformed_requests_are_refused_and_unknown_fields_ignored(cloud, cluster, tmp_path):
    csr = certificate_request(ensure_key(tmp_path / "key"), tmp_path / "key", "till")
    der = x509.load_pem_x509_csr(csr.encode()).public_bytes(Encoding.DER)
    altered = base64.b64encode(der.replace(b"till", b"tilt")).decode()
    unsigned = f"-----BEGIN CERTIFICATE REQUEST-----\n{altered}\n-----END CERTIFICATE REQUEST-----\n"

    def body(**changes):
        usual = {"token": cloud.token.reveal(), "node": "till", "csr": csr, "os": "linux", "arch": "arm64"}
        return json.dumps(usual | changes)

    async with aiohttp.ClientSession(cloud.url) as session:
        for data, status in [
            (b"\xff", 400),
            ('{"x":' + "[" * 16000, 400),
            (body(node="../till"), 400),
            (body(os="linux\n"), 400),
            (body(csr="junk"), 400),
            (body(csr=unsigned), 400),
            (body(token="junk"), 401),
            (body(padding="x" * 20000), 413),
        ]:
            async with session.post("/v1/join", data=data, ssl=False) as response:
                assert (response.status, (await response.json()).keys()) == (
                    status,
                    {"code", "cause", "remedy"},
                )
        assert cluster.api.names("Node") == set()
        async with session.post("/v1/join", data=body(labels={"region": "north"}), ssl=False) as response:
            assert response.status == 200
    assert "region" not in cluster.api.get("Node", "till")["metadata"]["labels"]


async def test_a_damaged_identity_is_named_and_a_join_repairs_it(cloud, tmp_path):
    folder = tmp_path / "a"
    with pytest.raises(UserError, match=r"has not joined.*edgecore join"):
        load_identity(folder)
    await cloud.join("till", folder)
    path = folder / "identity.json"
    good = json.loads(path.read_text())
    for text in ("", *(json.dumps(good | {field: "Junk"}) for field in ("node", "bundle", "certificate"))):
        path.write_text(text)
        with pytest.raises(UserError, match=r"damaged.*edgecore join"):
            load_identity(folder)
        assert await cloud.join("till", folder) == load_identity(folder)

    (folder / "node.key").write_text("junk")
    with pytest.raises(UserError, match=r"node\.key is damaged"):
        await cloud.join("till", folder)
    path.write_text('{"format": 2}')
    with pytest.raises(UserError, match="upgrade edgecore"):
        await cloud.join("till", folder)


def test_the_commands_join_a_running_cloudcore_and_no_log_holds_the_token(make_site):
    with make_site(cloudcore_flags=["--log-level=debug"]) as site:
        done = site.add_edge("till", start=False).join()
        assert done.stdout.startswith("joined as till") and not done.stderr
        assert site.cloud.metric("kubetether_joins_total", outcome="Joined") == 2
        log = site.cloud.log()
    assert "node till joined" in log and site.installation.token.split(".")[2] not in log
