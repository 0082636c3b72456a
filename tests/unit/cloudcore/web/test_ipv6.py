"""`--listen [::]:PORT`, which the Helm chart passes."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web

from cloudcore.trust.authority import Authority
from cloudcore.web.address import own_url
from cloudcore.web.server import serve_https
from proto.names import CLOUD_NAME


def serving_everywhere():
    return serve_https(web.Application(), ("::", 0), Authority.generate().issue_cloud(CLOUD_NAME))


async def connect(host, port):
    _, writer = await asyncio.open_connection(host, port)
    writer.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_both_families_connect(host):
    async with serving_everywhere() as (_, port):
        await connect(host, port)


async def test_a_host_without_ipv6_listens_on_ipv4(monkeypatch):
    monkeypatch.setattr(socket, "has_ipv6", False)
    async with serving_everywhere() as (host, port):
        assert host == "0.0.0.0"
        await connect("127.0.0.1", port)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
async def test_a_replicas_address_has_the_family_of_the_api_server(host):
    api = SimpleNamespace(server=f"https://{host}:6443")
    assert await own_url(api, "::", 8443) == f"https://{host}:8443"
