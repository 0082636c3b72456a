"""A pod's request between edgecore's listener and a stand-in for cloudcore's service."""

import asyncio
import gzip
import os
import ssl
import zlib
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from bus.streams import Service
from bus.tls import load_certificate
from edgecore.localapi.connections import serve_https
from edgecore.localapi.credentials import public_part
from edgecore.localapi.errors import StatusError
from edgecore.podapi import certificates
from edgecore.podapi.caller import Caller
from edgecore.podapi.limits import AccountLimits
from edgecore.podapi.pass_through import PassThrough
from lab.ports import LOOPBACK
from lab.waiting import eventually
from proto.streams.api import API_SERVICE, DEFLATE_WINDOW_BITS
from proto.streams.budget import SMALL_WINDOW_BYTES
from support.stream_pair import End

TILL = Caller("shop", "till-1", "uid-1", "till", False)
HEAD = b"[200]\n"


@pytest.fixture(scope="module")
def tls():
    pem = certificates.make_serving_certificate(certificates.make_authority(), "cluster.local").encode()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(context, public_part(pem), pem)
    return context


@asynccontextmanager
async def pod_client(tls, serve, bytes_per_hour=10**9):
    cloud, edge = End({API_SERVICE: Service(serve)}, cloud=True), End({}, cloud=False)
    cloud.other, edge.other = edge, cloud
    pass_through = PassThrough(edge.streams, AccountLimits(bytes_per_hour))

    async def handle(request):
        try:
            return await pass_through.handle(request, TILL, "token")
        except StatusError as error:
            return web.json_response(error.status, status=error.code, headers=error.headers)

    async with (
        serve_https(handle, (LOOPBACK, 0), tls, name="", remedy="", max_connections=9) as (_, port),
        aiohttp.ClientSession(
            f"https://{LOOPBACK}:{port}", connector=aiohttp.TCPConnector(ssl=False)
        ) as http,
    ):
        yield http


def deflated(data):
    deflate = zlib.compressobj(wbits=DEFLATE_WINDOW_BITS)
    return deflate.compress(data) + deflate.flush(zlib.Z_SYNC_FLUSH)


async def test_what_crosses_the_link_after_the_pod_has_left_is_counted(tls):
    asked, is_over = asyncio.Event(), asyncio.Event()

    async def refuse_at_length(stream):
        try:
            asked.set()
            await stream.write(b'[403, [], "no"]\n' + bytes(10 * SMALL_WINDOW_BYTES))
        finally:
            is_over.set()

    async with pod_client(tls, refuse_at_length, SMALL_WINDOW_BYTES // 2) as http:
        assert (await http.get("/api")).status == 403
        await is_over.wait()
        assert (await http.get("/api")).status == 429


async def test_a_short_response_that_passes_the_limit_is_not_held_back(tls):
    async def answer(stream):
        await stream.write(HEAD + deflated(b"tea"))

    async with pod_client(tls, answer, 1) as http, asyncio.timeout(10):
        assert await (await http.get("/api")).read() == b"tea"
        assert (await http.get("/api")).status == 429


async def test_past_the_limit_a_watch_stops_the_cloud_and_ends_there_when_its_reader_leaves(tls):
    written, has_ended = [], asyncio.Event()

    async def watch(stream):
        try:
            await stream.write(HEAD)
            while len(written) < 100:
                written.append(os.urandom(10_000))
                await stream.write(deflated(written[-1]))
        finally:
            has_ended.set()

    async with pod_client(tls, watch, 1000) as http:
        async with http.get("/api") as response:
            assert await response.content.readexactly(100) == written[0][:100]
            await eventually(lambda: len(written) > 3, "the window to fill")
        await has_ended.wait()
    assert len(written) < 10


async def test_a_compressed_body_is_not_unpacked_on_the_device(tls):
    async def echo(stream):
        await stream.write(HEAD + deflated(stream.request.partition(b"\n")[2]))

    body = gzip.compress(bytes(10_000_000))
    async with pod_client(tls, echo) as http:
        response = await http.post("/api", data=body, headers={"Content-Encoding": "gzip"})
        assert await response.read() == body


async def test_a_client_is_told_when_to_repeat_a_request_that_cloudcore_has_rationed(tls):
    async def refuse(stream):
        await stream.write(b'[429, [], "too many"]\n')

    async with pod_client(tls, refuse) as http:
        assert (await http.get("/api")).headers["Retry-After"] == "1"


async def test_past_the_budget_only_one_request_crosses_the_link_until_the_cloud_closes_its_stream(tls):
    asked, has_room = [], asyncio.Event()

    async def serve(stream):
        asked.append(stream)
        if has_room.is_set():
            await stream.write(HEAD)
        else:
            await stream.write(b'[429, [], "the budget is used", true]\n')
            await has_room.wait()

    async with pod_client(tls, serve) as http, asyncio.timeout(10):
        for _ in range(3):
            response = await http.get("/api")
            assert (response.status, response.headers["Retry-After"]) == (429, "10")
            assert (await response.json())["message"] == "the budget is used"
        assert len(asked) == 1
        has_room.set()
        while (await http.get("/api")).status != 200:
            assert len(asked) == 1
