"""Every TLS client that takes a user's CA accepts those that kubectl and containerd accept."""

import asyncio
import ssl

import pytest
from aiohttp import web

from bus.access import BrokerAccess
from bus.registry.errors import ImageError
from bus.tls import Credentials
from cloudcore.kube.kubeconfig import KubeconfigContext
from edgecore.images.embedded import EmbeddedBackend
from lab.servers.certificates import LabAuthority
from proto.work.image_names import parse_reference

AUTHORITIES = {
    "without key usage": lambda: LabAuthority(key_usage=False),
    "an intermediate": lambda: LabAuthority(parent=LabAuthority()),
}


@pytest.fixture(autouse=True)
def strict_as_in_python_3_13(monkeypatch):
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.fixture(params=AUTHORITIES)
def authority(request):
    return AUTHORITIES[request.param]()


@pytest.fixture
async def port(authority, tmp_path):
    """An HTTPS server under `authority` that has nothing."""

    async def answer(_):
        return web.Response(status=404)

    (tmp_path / "server.pem").write_bytes(b"".join(authority.issue("server")))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    yield runner.addresses[0][1]
    await runner.cleanup()


async def is_trusted(port, context):
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    except ssl.SSLCertVerificationError:
        return False
    writer.close()
    return True


async def test_for_a_registry(authority, port, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    for trusted, cause in ((authority, "was not found"), (LabAuthority(), "certificate of .* is refused")):
        (tmp_path / "ca.pem").write_bytes(trusted.certificate)
        with pytest.raises(ImageError, match=cause):
            await EmbeddedBackend(tmp_path / "images").pull(parse_reference(f"127.0.0.1:{port}/app:1"), None)


async def test_for_a_broker(authority, port):
    ours = LabAuthority()
    own = Credentials(ours.certificate, *ours.issue("till"))
    assert await is_trusted(port, BrokerAccess(ca=authority.certificate).tls_context(own))
    assert not await is_trusted(port, BrokerAccess(ca=LabAuthority().certificate).tls_context(own))


async def test_for_an_api_server(authority, port, tmp_path):
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "b"}}],
        "clusters": [{"name": "b", "cluster": cluster}],
    }
    for trusted in (authority, LabAuthority()):
        (tmp_path / "ca.pem").write_bytes(trusted.certificate)
        credential = await KubeconfigContext("the test", [(tmp_path / "config", config)]).credential()
        assert await is_trusted(port, credential.tls) == (trusted is authority)
