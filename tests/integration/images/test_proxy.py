"""The embedded image back end behind a proxy."""

import ssl

import pytest
from aiohttp import web
from yarl import URL

from bus.registry.errors import ImageError
from bus.registry.transport import RegistryTransport
from bus.tls import load_certificate
from cloudcore.trust.certificates import Authority
from edgecore.images.choice import choose_backend, image_options
from lab.ports import LOOPBACK, reserved_port
from lab.servers.proxy import HttpProxy
from lab.servers.registry import Registry
from proto.work.image_names import parse_reference


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    with HttpProxy(("ann", "sesame")) as proxy:
        yield proxy


async def test_a_pull_goes_through_the_proxy(tmp_path, proxy):
    with Registry(tmp_path / "registry") as registry:
        address = f"registry.test:{registry.port}"
        reference = parse_reference(registry.push("app:1").replace(registry.address, address))

        def backend(url):
            return choose_backend(image_options(tmp_path, "none", [address], None, proxy=url))

        with pytest.raises(ImageError, match="refused the login") as error:
            await backend(proxy.url.replace("sesame", "hunter2")).pull(reference, None)
        assert "hunter2" not in str(error.value)
        await backend(proxy.url).pull(reference, None)
        assert await backend(proxy.url).has(reference)
    assert set(proxy.requests) == {f"GET {address}"}


async def test_https_is_tunnelled_and_the_registry_never_sees_the_login(tmp_path, proxy, monkeypatch):
    bundle, certificate, key = Authority.generate().issue_broker(["registry.test"])
    (tmp_path / "ca.crt").write_bytes(bundle)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(tls, certificate, key)

    async def header_names(request):
        return web.json_response(list(request.headers))

    async def get(chosen):
        url = URL(f"https://registry.test:{port}/")
        async with (
            RegistryTransport(frozenset(), chosen) as transport,
            transport.request(url, {}) as response,
        ):
            return await response.json()

    runner = web.ServerRunner(web.Server(header_names))
    await runner.setup()
    with reserved_port() as port, reserved_port() as closed:
        try:
            await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start()
            assert "Proxy-Authorization" not in await get(None)
            assert proxy.requests == [f"CONNECT registry.test:{port}"]
            with pytest.raises(ImageError, match="wants a login"):
                await get(f"{LOOPBACK}:{proxy.port}")
            with pytest.raises(ImageError, match="cannot reach the proxy"):
                await get(f"{LOOPBACK}:{closed}")
        finally:
            await runner.cleanup()
