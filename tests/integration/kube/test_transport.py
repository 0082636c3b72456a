"""How requests are sent, against a mock that gives the answers which a real API server rarely gives."""

import json
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from cloudcore.kube.api import connect
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import CONFIG_MAPS
from support.kubeconfigs import write_kubeconfig


class MockServer:
    """Gives the queued `answers` in turn, and then `{}`."""

    def __init__(self):
        self.answers = []
        self.requests = []
        self.bodies = []
        self.client_ports = []

    async def handle(self, request):
        self.requests.append(request)
        self.bodies.append(await request.read())
        self.client_ports.append(request.transport.get_extra_info("peername")[1])
        return self.answers.pop(0) if self.answers else web.json_response({})


@pytest.fixture
def server():
    return MockServer()


@pytest.fixture
async def api(server, tmp_path):
    runner = web.ServerRunner(web.Server(server.handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with connect(
        write_kubeconfig(tmp_path, f"http://127.0.0.1:{runner.addresses[0][1]}/prefix")
    ) as api:
        yield api
    await runner.cleanup()


async def test_a_redirect_is_not_followed(api, server):
    server.answers = [web.Response(status=307, headers={"Location": "/elsewhere"})]
    with pytest.raises(ApiError) as error:
        await api.get("/api")
    assert (error.value.status, len(server.requests)) == (307, 1)


async def test_a_path_is_sent_as_it_was_encoded(api, server):
    await api.get(CONFIG_MAPS.path("..", "a/b"))
    assert server.requests[0].raw_path == "/prefix/api/v1/namespaces/%2E%2E/configmaps/a%2Fb"


async def test_a_body_is_compact_utf8_with_its_own_content_type(api, server):
    await api.patch("/api", {"data": {"a": "é"}})
    assert server.bodies == ['{"data":{"a":"é"}}'.encode()]
    assert server.requests[0].headers.getall("Content-Type") == ["application/merge-patch+json"]
    assert server.requests[0].headers["User-Agent"].startswith("kubetether/")


@pytest.mark.parametrize("refusals", [3, 4])
async def test_a_429_is_retried_three_times(api, server, refusals):
    server.answers = [web.Response(status=429, headers={"Retry-After": "0"}) for _ in range(refusals)]
    if refusals == 3:
        assert await api.create("/api", {}) == {}
    else:
        with pytest.raises(ApiError, match="429"):
            await api.create("/api", {})
    assert server.bodies == [b"{}"] * 4


async def test_calls_share_a_connection_and_each_list_has_its_own(api, server):
    for _ in range(2):
        await api.get("/api")
        assert [part async for part in api.list_page("/api", {})]
    call, listing, next_call, next_listing = server.client_ports
    assert call == next_call and len({call, listing, next_listing}) == 3


async def test_a_watch_event_may_be_larger_than_any_read_buffer(api, server):
    event = {"type": "ADDED", "object": {"data": "x" * (8 << 20)}}
    server.answers = [web.Response(text=f"{json.dumps(event)}\n" * 2)]
    async with api.watch("/api", {}, 30) as events:
        assert [received async for received in events] == [event, event]


async def test_the_server_clock_follows_the_date_header(api, server):
    server.answers = [web.json_response({}, headers={"Date": formatdate(time.time() - 3600, usegmt=True)})]
    await api.get("/api")
    assert api.clock.seconds_behind(time.time()) == pytest.approx(3600, abs=30)
