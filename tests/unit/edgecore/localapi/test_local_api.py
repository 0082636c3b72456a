import errno
import json

import pytest
from cryptography import x509

from edgecore.localapi import watches
from edgecore.localapi.credentials import load_credentials
from edgecore.localapi.server import serve_local_api
from kubetether.errors import UserError
from proto.sync.changes import Changes
from support.edge_objects import SYNCED, WIDGETS, config_map, item, put, remove, widget
from support.local_edge import MAPS, event, events, serve_local_edge

A, B = config_map("a", labels={"app": "till"}), config_map("b")


@pytest.fixture
async def edge(tmp_path, caplog):
    async with serve_local_edge(tmp_path) as edge:
        await edge.commit(Changes((WIDGETS,), (A, B, widget("w")), unloaded=frozenset()))
        yield edge
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


async def test_not_loaded_is_never_empty(tmp_path):
    async with serve_local_edge(tmp_path) as edge:
        for path in ("/readyz", MAPS, f"{MAPS}/a", "/apis/example.com/v1/widgets"):
            await edge.get(path, 503)
        await edge.get(MAPS, 503, watch="1")
        assert (await edge.http.get("/healthz")).status == 200
        await edge.commit(Changes(unloaded=frozenset({"v1/Secret", "apps/v1", WIDGETS.kind})))
        assert (await edge.http.get("/readyz")).status == 200
        assert await edge.names() == []
        for path in ("/api/v1/secrets", "/apis/apps/v1/deployments", "/apis/example.com/v1/widgets"):
            await edge.get(path, 503)
        await edge.get("/api/v1/nonsense", 404)


async def test_refusals_name_their_cause(edge):
    for credential in ("", "Bearer wrong", "Bearer é"):
        assert (await edge.get(MAPS, 401, {"Authorization": credential}))["reason"] == "Unauthorized"
    rotating = {"Authorization": "", "User-Agent": "kubelet/v1.34.0"}
    assert "rotateCertificates: false" in (await edge.get(MAPS, 401, rotating))["message"]
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        assert (await edge.http.request(method, f"{MAPS}/a")).status == 405
    protobuf = "application/vnd.kubernetes.protobuf"
    assert "contentType" in (await edge.get(MAPS, 406, {"Accept": protobuf}))["message"]
    await edge.get(MAPS, 200, {"Accept": f"{protobuf}, application/json"})
    assert (await edge.get(f"{MAPS}/gone", 404))["message"] == 'configmaps "gone" not found'
    for path in ("/api/v1/configmaps/a", "/api/v1/namespaces/shop/nodes", f"{MAPS}/a/log", "/", "/%0a"):
        await edge.get(path, 404)
    for name in ("labelSelector", "fieldSelector", "limit", "continue", "resourceVersion"):
        await edge.get(MAPS, 400, **{name: "a b"})
    await edge.get(MAPS, 400, fieldSelector="metadata.nmae=a")


async def test_selectors(edge):
    pod = item("v1/Pod", "p", spec={"nodeName": "till-1"})
    await edge.commit(put(config_map("a", namespace="other"), pod, item("v1/Pod", "q")))
    assert await edge.names(labelSelector="app notin (till)") == ["b"]
    assert await edge.names("/api/v1/configmaps", fieldSelector="metadata.name=a") == ["a", "a"]
    assert await edge.names(fieldSelector="metadata.namespace=other") == []
    assert await edge.names("/api/v1/pods", fieldSelector="spec.nodeName=till-1,status.phase!=Failed") == [
        "p"
    ]
    assert await edge.names("/api/v1/pods", fieldSelector="spec.nodeName=") == ["q"]


async def test_metadata_alone_is_served_as_client_go_asks_for_it(edge):
    def accept(form):
        types = ("application/vnd.kubernetes.protobuf", "application/json")
        return {
            "Accept": "".join(f"{one};as={form};g=meta.k8s.io;v=v1," for one in types) + "application/json"
        }

    head, one = (
        {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1"},
        accept("PartialObjectMetadata"),
    )
    whole = await edge.get(MAPS)
    partial = [head | {"metadata": obj["metadata"]} for obj in whole["items"]]
    assert await edge.get(f"{MAPS}/a", headers=one) == partial[0]
    assert await edge.get(MAPS, headers=accept("PartialObjectMetadataList")) == head | {
        "kind": "PartialObjectMetadataList",
        "metadata": whole["metadata"],
        "items": partial,
    }
    query = {"watch": "true", "sendInitialEvents": "true", "allowWatchBookmarks": "true"}
    async with edge.http.get(MAPS, params=query, headers=one) as watch:
        assert [await event(watch), await event(watch)] == [("ADDED", obj) for obj in partial]
        await edge.commit(remove(A))
        for expected in ("BOOKMARK", "DELETED"):
            kind, obj = await event(watch)
            assert (kind, obj) == (expected, head | {"metadata": obj["metadata"]})


async def test_pages_are_of_one_version(edge):
    many = [config_map(f"c-{number:04}", "x" * 500) for number in range(1200)]
    await edge.commit(put(*many))
    whole = await edge.get(MAPS)
    assert len(whole["items"]) == 1202
    page = await edge.get(MAPS, limit=601)
    await edge.commit(put(config_map("c-0700", "edited"), config_map("c-0800", uid="new"), config_map("z")))
    await edge.commit(remove(many[900], many[-1], A))
    rest = await edge.get(MAPS, limit=601, **{"continue": page["metadata"]["continue"]})
    assert page["items"] + rest["items"] == whole["items"]
    assert rest["metadata"] == whole["metadata"]
    await edge.store.recover()
    await edge.commit(SYNCED)
    await edge.get(MAPS, 410, **{"continue": page["metadata"]["continue"]})


async def test_a_watch_follows_its_selector_and_resumes_anywhere(edge):
    till = {"app": "till"}
    async with await edge.watch(labelSelector="app=till", resourceVersion=await edge.version()) as watch:
        await edge.commit(
            put(config_map("b", labels=till), config_map("c"), config_map("a", "two", labels=till))
        )
        await edge.commit(put(config_map("b"), config_map("a", labels=till, uid="second")))
        assert await events(watch, 3) == ["ADDED b", "MODIFIED a", "DELETED b"]
        kind, obj = await event(watch)
        assert (kind, obj["metadata"]["uid"]) == ("DELETED", "uid-a")
    async with await edge.watch(resourceVersion=obj["metadata"]["resourceVersion"]) as watch:
        kind, obj = await event(watch)
        assert (kind, obj["metadata"]["uid"]) == ("ADDED", "second")


async def test_initial_events_bookmarks_and_the_timeout(edge, monkeypatch):
    monkeypatch.setattr(watches, "BOOKMARK_SECONDS", 0.05)
    async with await edge.watch(sendInitialEvents="true", allowWatchBookmarks="true") as watch:
        assert await events(watch, 2) == ["ADDED a", "ADDED b"]
        assert (await event(watch))[1]["metadata"] == {
            "resourceVersion": await edge.version(),
            "annotations": {"k8s.io/initial-events-end": "true"},
        }
        assert await events(watch, 1) == ["BOOKMARK"]
    async with await edge.watch(timeoutSeconds=1, resourceVersion=await edge.version()) as watch:
        assert await watch.read() == b""


async def test_a_version_that_cannot_be_resumed_gets_410(edge):
    version = await edge.version()
    async with await edge.watch(resourceVersion=version) as watch:
        await edge.store.recover()
        assert await events(watch, 1) == ["ERROR 410"]
    await edge.commit(SYNCED)
    for stale in (version, "7", int(await edge.version()) + 1):
        async with await edge.watch(resourceVersion=stale) as watch:
            assert await events(watch, 1) == ["ERROR 410"]
    assert await edge.names(resourceVersion=version) == []


async def test_a_watcher_that_falls_behind_gets_410_and_no_gap(edge):
    async with await edge.watch(resourceVersion=await edge.version()) as watch:
        for number in range(40):
            await edge.commit(put(config_map("big", f"{number} " + "x" * 2**20)))
        *changes, last = (json.loads(line)["object"] for line in (await watch.read()).splitlines())
    assert [int(obj["data"]["key"].split()[0]) for obj in changes] == list(range(len(changes)))
    assert last["code"] == 410


async def test_clients_keep_working_after_a_restart_and_a_wiped_store(tmp_path):
    async with serve_local_edge(tmp_path, shared_certificate=False) as edge:
        await edge.commit(SYNCED)
        version, kubeconfig = await edge.version(), (tmp_path / "kubeconfig").read_text()
    async with serve_local_edge(tmp_path, port=edge.port) as edge:
        await edge.commit(put(A))
        async with await edge.watch(resourceVersion=version) as watch:
            assert await events(watch, 1) == ["ADDED a"]
    (tmp_path / "store.db").unlink()
    async with serve_local_edge(tmp_path, port=edge.port):
        assert (tmp_path / "kubeconfig").read_text() == kubeconfig
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    certificate = x509.load_pem_x509_certificate((tmp_path / "local-api.pem").read_bytes())
    assert (certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year) == (1970, 9999)


async def test_damaged_credentials_are_replaced(tmp_path, caplog):
    for name in ("local-api.pem", "local-api.token"):
        (tmp_path / name).write_bytes(b"")
    async with serve_local_edge(tmp_path) as edge:
        await edge.get("/version")
        await edge.get("/version", 401, {"Authorization": "Bearer "})
    assert caplog.text.count("is damaged") == 2


async def test_an_upgraded_device_keeps_its_credentials_and_starts_on_a_full_disk(
    tmp_path, monkeypatch, caplog
):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with serve_local_edge(tmp_path):
        (client := tmp_path / "kubelet-client.pem").unlink()
    before = await load_credentials(tmp_path)
    client.unlink()
    monkeypatch.setattr("edgecore.localapi.credentials.write_private", no_room)
    assert (await load_credentials(tmp_path))[1:] == before[1:]
    assert "cannot write kubelet-client.pem" in caplog.text


async def test_a_taken_port_is_explained(edge):
    with pytest.raises(UserError, match="already in use"):
        async with serve_local_api(edge.store, edge.folder, ("127.0.0.1", edge.port), "till-1"):
            pass
