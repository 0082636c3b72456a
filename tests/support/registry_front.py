"""A server before a real registry, which records each request and can add a quirk."""

import contextlib
import ssl
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from lab.servers.certificates import LabAuthority


@contextlib.asynccontextmanager
async def fronts_of(registry):
    """Yields `front`. `await front(quirk)` is a server that passes on whatever `quirk(request)` does not answer."""
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())

        async def start(quirk=None, tls=None, address="127.0.0.1"):
            async def handle(request):
                seen.append(request)
                if quirk and (answer := await quirk(request)) is not None:
                    return answer
                headers = {
                    name: request.headers[name] for name in ("Accept", "Range") if name in request.headers
                }
                async with session.get(f"http://{registry.address}{request.path}", headers=headers) as real:
                    return web.Response(status=real.status, headers=real.headers, body=await real.read())

            seen = []
            runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, address, 0, ssl_context=tls).start()
            return SimpleNamespace(port=runner.addresses[0][1], seen=seen)

        yield start


def challenge(text):
    return web.Response(status=401, headers={"WWW-Authenticate": text})


def redirect(url):
    return web.Response(status=307, headers={"Location": url})


def answering(part, make_answer):
    async def quirk(request):
        return make_answer(request) if part in request.path else None

    return quirk


def asked_for(server, blob):
    return [request for request in server.seen if blob.digest in request.path]


async def send_only(request, body, start, end):
    headers = {"Content-Length": str(len(body) - start), "Content-Range": f"bytes {start}-{len(body) - 1}/*"}
    response = web.StreamResponse(status=206 if start else 200, headers=headers)
    await response.prepare(request)
    await response.write(body[start:end])
    return response


def serving_tls(tmp_path, monkeypatch=None):
    """With `monkeypatch`, its CA stands in for the system's."""
    authority = LabAuthority()
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    (tmp_path / "server.pem").write_bytes(b"".join(authority.issue("registry")))
    if monkeypatch:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    return context
