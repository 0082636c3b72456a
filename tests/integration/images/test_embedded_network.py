"""The embedded back end against the quirks of registries and links. A proxy before a real registry adds each."""

import asyncio
import base64
import contextlib
import datetime
import json
import socket
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from bus.registry import destinations
from bus.registry.errors import ImageError
from edgecore.images.embedded import EmbeddedBackend
from lab.images import NATIVE_PLATFORM
from lab.servers.proxy import HttpProxy
from lab.servers.registry import Registry
from proto.work.image_names import parse_reference
from proto.work.prepull import RegistryLogin
from support.registry_front import (
    answering,
    asked_for,
    challenge,
    fronts_of,
    redirect,
    send_only,
    serving_tls,
)

LOGIN = RegistryLogin("user", "sesame")
BASIC = "Basic " + base64.b64encode(b"user:sesame").decode()
LAYER_BYTES = 3_000_000


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        name = registry.push(
            "shop/app:1", [bytes(range(250)) * (LAYER_BYTES // 250)], platforms=[NATIVE_PLATFORM]
        )
        registry.layer = registry.images[name].layers[0]
        yield registry


@pytest.fixture(autouse=True)
def every_name_is_loopback(monkeypatch):
    """So that `far.test` is remote to the back end, yet is a front of this test."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", aiohttp.ThreadedResolver)
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more))
    monkeypatch.setattr("bus.registry.blobs.FIRST_RETRY_SECONDS", 0)


@pytest.fixture
async def front(registry):
    async with fronts_of(registry) as front:
        yield front


@pytest.fixture
def pull(tmp_path):
    async def pull(server, login=None, host="127.0.0.1", listed=(), version=":1", proxy=None):
        store = EmbeddedBackend(tmp_path / "images", plain_http=frozenset(listed), proxy=proxy)
        reference = parse_reference(f"{host}:{server.port}/shop/app{version}")
        try:
            await store.pull(reference, login)
        except ImageError:
            assert not await store.has(reference)
            raise
        assert await store.has(reference)

    return pull


@pytest.mark.parametrize(
    ("login", "accepted"),
    [
        (LOGIN, True),
        (None, True),
        (RegistryLogin(identity_token="identity"), True),
        (RegistryLogin(registry_token="lasting"), True),
        (RegistryLogin("user", "wrong"), False),
        (RegistryLogin(identity_token="wrong"), False),
        (RegistryLogin(registry_token="wrong"), False),
    ],
)
async def test_bearer_tokens_are_fetched_and_renewed(front, pull, login, accepted):
    unused = set()

    async def issue(request):
        asked = {**request.query, **await request.post()}
        assert (asked["service"], asked["scope"]) == ("a, b", "repository:shop/app:pull")
        proof = asked.get("refresh_token") or request.headers.get("Authorization")
        if proof not in ((BASIC, "identity") if login else (None,)):
            return web.Response(status=400 if request.method == "POST" else 401)
        unused.add(token := f"token-{len(issuer.seen)}")
        return web.json_response({"access_token" if request.method == "POST" else "token": token})

    async def guard(request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token != "lasting" and token not in unused:
            return challenge(f'Bearer realm="http://127.0.0.1:{issuer.port}/token",service="a, b"')
        unused.discard(token)
        return None

    issuer = await front(issue)
    with contextlib.nullcontext() if accepted else pytest.raises(ImageError, match="refused the login"):
        await pull(await front(guard), login)


async def test_a_redirect_keeps_its_signature_and_loses_the_credential(front, pull):
    storage = await front()

    async def quirk(request):
        if request.headers.get("Authorization") != BASIC:
            return challenge('Basic realm="lab"')
        if "/blobs/" not in request.path:
            return None
        return redirect(
            f"http://127.0.0.1:{storage.port}{request.path}?s=%2F%7e" if request.query else "?near=1"
        )

    await pull(await front(quirk), LOGIN)
    assert [request.raw_path.partition("?")[2] for request in storage.seen] == ["s=%2F%7e"] * 2
    assert not any("Authorization" in request.headers for request in storage.seen)


async def test_a_challenge_from_behind_a_redirect_is_not_answered(front, pull):
    other = await front(
        answering("/", lambda request: challenge(f'Bearer realm="http://{request.host}/token"'))
    )
    server = await front(answering("/blobs/", lambda _: redirect(f"http://127.0.0.1:{other.port}/blob")))
    with pytest.raises(ImageError, match="HTTP 401"):
        await pull(server, LOGIN)
    assert [request.path for request in other.seen] == ["/blob"]


async def test_an_identity_token_does_not_follow_a_redirect(front, pull):
    other = await front()
    issuer = await front(answering("/", lambda _: redirect(f"http://127.0.0.1:{other.port}/token")))
    server = await front(
        answering("/", lambda _: challenge(f'Bearer realm="http://127.0.0.1:{issuer.port}/"'))
    )
    with pytest.raises(ImageError, match="redirects the login"):
        await pull(server, RegistryLogin(identity_token="identity"))
    assert not other.seen


@pytest.mark.parametrize("pointer", [redirect, lambda url: challenge(f'Bearer realm="{url}"')])
async def test_a_registry_cannot_point_to_plain_http_elsewhere(front, pull, pointer):
    other = await front()
    server = await front(answering("/manifests/", lambda _: pointer(f"http://far.test:{other.port}/")))
    with pytest.raises(ImageError, match=r"far\.test:\d+ over plain HTTP"):
        await pull(server, LOGIN)
    assert not other.seen


@pytest.fixture
def remote_pull(front, pull, monkeypatch):
    """Pulls from a front at a second loopback address, which the back end takes for a remote one."""
    address, scope_of = "127.0.0.2", destinations.scope_of
    monkeypatch.setattr(
        destinations,
        "scope_of",
        lambda host: destinations.Scope.REMOTE if host == address else scope_of(host),
    )
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, port, *rest, **more: (
            [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port))]
            if host == "remote.test"
            else resolve(host, port, *rest, **more)
        ),
    )

    async def remote_pull(quirk, listed=()):
        server = await front(quirk, address=address)
        await pull(server, LOGIN, "remote.test", [f"remote.test:{server.port}", *listed])

    return remote_pull


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "near.test", "[::ffff:127.0.0.1]"])
@pytest.mark.parametrize(
    ("part", "pointer"),
    [
        ("/manifests/", redirect),
        ("/blobs/", redirect),
        ("/manifests/", lambda url: challenge(f'Bearer realm="{url}"')),
    ],
)
async def test_a_remote_registry_cannot_point_to_loopback(front, remote_pull, host, part, pointer):
    local = await front()
    place = f"{host}:{local.port}"
    with pytest.raises(ImageError, match="this machine's loopback"):
        await remote_pull(answering(part, lambda request: pointer(f"http://{place}{request.path}")), [place])
    assert not local.seen


async def test_a_blobs_own_urls_are_never_fetched(front, remote_pull, registry):
    local = await front()
    async with aiohttp.request(
        "GET", f"http://{registry.address}/v2/shop/app/manifests/1", headers={"Accept": "*/*"}
    ) as response:
        manifest = json.loads(await response.read())
    for blob in manifest.get("manifests") or manifest["layers"]:
        blob["urls"] = [f"http://127.0.0.1:{local.port}/blob"]
    await remote_pull(answering("/manifests/1", lambda _: web.json_response(manifest)))
    assert not local.seen


@pytest.mark.parametrize("host", ["127.0.0.1", "near.test"])
async def test_a_proxy_on_loopback_is_no_way_to_loopback(front, pull, host, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "unused.test")
    local = await front()
    place = f"{host}:{local.port}"
    server = await front(answering("/blobs/", lambda request: redirect(f"http://{place}{request.path}")))
    with HttpProxy() as proxy, pytest.raises(ImageError, match="this machine's loopback"):
        await pull(server, host="far.test", listed=[f"far.test:{server.port}", place], proxy=proxy.url)
    assert not local.seen


async def test_a_registry_whose_name_is_on_loopback_may_point_there(front, pull):
    storage = await front()
    server = await front(
        answering("/blobs/", lambda request: redirect(f"http://127.0.0.1:{storage.port}{request.path}"))
    )
    await pull(server, host="near.test", listed=[f"near.test:{server.port}"])
    assert storage.seen


async def test_a_remote_registry_is_plain_only_if_listed(front, pull):
    server = await front()
    with pytest.raises(ImageError, match="must be listed"):
        await pull(server, host="far.test", listed=["far.test"])
    assert not [request for request in server.seen if request.path.startswith("/v2")]
    await pull(server, host="far.test", listed=[f"far.test:{server.port}"])


async def test_https_needs_a_trusted_certificate(front, pull, tmp_path, monkeypatch):
    with pytest.raises(ImageError, match=r"certificate of .* is refused") as refusal:
        await pull(await front(tls=serving_tls(tmp_path)))
    assert "clock" not in str(refusal.value)
    await pull(await front(tls=serving_tls(tmp_path, monkeypatch)))


@pytest.mark.parametrize("year", [2000, 2200])
async def test_a_certificate_out_of_its_dates_points_at_the_clock(front, pull, tmp_path, monkeypatch, year):
    then = SimpleNamespace(now=lambda zone: datetime.datetime(year, 1, 1, tzinfo=zone))
    monkeypatch.setattr(
        "lab.servers.certificates.datetime", SimpleNamespace(**vars(datetime) | {"datetime": then})
    )
    with pytest.raises(ImageError, match="this machine's clock says"):
        await pull(await front(tls=serving_tls(tmp_path, monkeypatch)))


@pytest.mark.parametrize("ranges", ["honoured", "ignored", "refused"])
async def test_a_cut_layer_is_continued(front, pull, registry, ranges):
    layer = registry.layer

    async def quirk(request):
        if layer.digest not in request.path:
            return None
        if len(asked_for(server, layer)) == 1:
            response = await send_only(request, layer.content, 0, LAYER_BYTES * 2 // 3)
            request.transport.close()
            return response
        if ranges == "refused" and "Range" in request.headers:
            return web.Response(status=416)
        return web.Response(body=layer.content) if ranges == "ignored" else None

    await pull(server := await front(quirk))
    requests = asked_for(server, layer)
    assert len(requests) == (3 if ranges == "refused" else 2)
    assert requests[1].http_range.start > LAYER_BYTES // 3


async def test_a_silent_registry_times_out(front, pull, registry, monkeypatch):
    async def quirk(request):
        if registry.layer.digest in request.path:
            await send_only(request, registry.layer.content, 0, 1000)
            await asyncio.Event().wait()

    monkeypatch.setattr("bus.registry.transport.STALL_SECONDS", 0.5)
    monkeypatch.setattr("bus.registry.blobs.MAX_RETRIES", 0)
    with pytest.raises(ImageError, match="sent nothing for"):
        await pull(await front(quirk))


async def test_concurrent_pulls_fetch_a_blob_once(front, pull, registry):
    server = await front()
    await asyncio.gather(*(pull(server) for _ in range(4)))
    assert len(asked_for(server, registry.layer)) == 1


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda body: body[::-1], "does not match"),
        (lambda body: body + b"x", "sent more"),
        (lambda body: body[:-1], "sent less"),
    ],
)
async def test_a_wrong_blob_is_refused_and_a_later_pull_succeeds(front, pull, registry, spoil, cause):
    layer = registry.layer
    with pytest.raises(ImageError, match=cause):
        await pull(await front(answering(layer.digest, lambda _: web.Response(body=spoil(layer.content)))))
    await pull(await front())


def manifest(digest):
    return json.dumps({"schemaVersion": 2, "config": {"digest": digest, "size": 1}}).encode()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (manifest("sha256:../../../escaped"), "cannot be read"),
        (manifest("sha256:" + "0" * 64 + "\n"), "cannot be read"),
        (b"<html>Log in to this network</html>", "cannot be read"),
        (b'{"schemaVersion": 1}', "schema 2"),
        (b'{"schemaVersion": 2}', "neither"),
        (b" " * 5_000_000, "larger than"),
    ],
    ids=["path", "newline", "portal", "schema1", "empty", "huge"],
)
async def test_a_bad_manifest_is_refused_before_anything_is_written(front, pull, tmp_path, body, cause):
    with pytest.raises(ImageError, match=cause):
        await pull(await front(answering("/manifests/", lambda _: web.Response(body=body))))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [":1", "@sha256:" + "1" * 64])
async def test_a_manifest_must_match_the_digest_asked_for(front, pull, version):
    quirk = answering("/manifests/sha256", lambda _: web.Response(body=manifest("sha256:" + "0" * 64)))
    with pytest.raises(ImageError, match="does not match its digest"):
        await pull(await front(quirk), version=version)


@pytest.mark.parametrize(
    ("place", "cause"), [("1", "more than 10 times"), ("", "not a usable"), ("other:thing", "not HTTP")]
)
async def test_a_bad_redirect_is_refused(front, pull, place, cause):
    with pytest.raises(ImageError, match=cause):
        await pull(await front(answering("/manifests/", lambda _: redirect(place))))


@pytest.fixture
def waits(monkeypatch):
    """The waits of half a second or more, which are recorded instead of slept."""
    seconds, sleep = [], asyncio.sleep

    async def record(delay, *rest):
        if delay >= 0.5:
            seconds.append(delay)
        return await sleep(0 if delay >= 0.5 else delay, *rest)

    monkeypatch.setattr(asyncio, "sleep", record)
    return seconds


def busy(part, status, headers, times=1):
    """With a token service whose tokens run out during any wait."""
    left, tokens = [times], set()

    async def quirk(request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.path != "/token" and token not in tokens:
            return challenge(f'Bearer realm="http://{request.host}/token"')
        if part in request.path and left[0]:
            left[0] -= 1
            tokens.clear()
            return web.Response(status=status, headers=headers)
        if request.path == "/token":
            tokens.add(token := f"token-{left[0]}")
            return web.json_response({"token": token})
        return None

    return quirk


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("part", ["/token", "/manifests/", "/blobs/"])
async def test_a_busy_registry_is_waited_for_as_told(front, pull, waits, part, status):
    await pull(await front(busy(part, status, {"Retry-After": "40"}, times=7)))
    assert len(waits) == 7 and all(40 <= seconds <= 44 for seconds in waits)


@pytest.mark.parametrize("year", [1994, 2094])
@pytest.mark.parametrize("form", ["Sun, 06 Nov {} 08:51:00 GMT", "Sun Nov  6 08:51:00 {}"])
async def test_a_date_to_retry_at_counts_from_the_registrys_clock(front, pull, waits, year, form):
    headers = {"Date": f"Sun, 06 Nov {year} 08:49:00 GMT", "Retry-After": form.format(year)}
    await pull(await front(busy("/manifests/", 429, headers)))
    assert len(waits) == 1 and 120 <= waits[0] <= 132


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Retry-After": "soon"},
        {"Retry-After": "-5"},
        {"Retry-After": "Sun, 06 Nov 99999999999 08:51:00 GMT"},
        {"Retry-After": "Sun, 06 Nov 2094 08:51:00 GMT", "Date": ""},
    ],
)
async def test_without_a_usable_time_a_busy_registry_gets_a_few_more_tries(front, pull, waits, headers):
    with pytest.raises(ImageError, match="HTTP 503"):
        await pull(await front(busy("/blobs/", 503, headers, times=100)))
    assert len(waits) == 5 and waits == sorted(waits) and sum(waits) < 35


@pytest.mark.parametrize(("told", "expected_waits"), [("3600", 0), ("9" * 5000, 0), ("250", 2)], ids=range(3))
async def test_the_wait_for_a_busy_registry_is_bounded(front, pull, waits, told, expected_waits):
    with pytest.raises(ImageError, match=r"too many requests \(HTTP 429\).* at most 600 s"):
        await pull(await front(busy("/manifests/", 429, {"Retry-After": told}, times=100)))
    assert len(waits) == expected_waits
