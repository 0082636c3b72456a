"""The guard's decisions. Every lookup is answered from a table, and nothing is dialled."""

import socket

import aiohttp
import pytest

from bus.proxy import Proxy
from bus.registry.destinations import DestinationGuard, Scope, scope_of
from bus.registry.errors import ImageError

REMOTE, LOOPBACK, LINK_LOCAL = "192.0.2.1", "127.0.0.1", "169.254.7.7"
SPELLINGS = {
    Scope.LOOPBACK: "127.0.0.1 127.255.0.9 127.1 2130706433 0x7f.1 0177.0.0.1 127.0.0.1. %31%32%37.0.0.1 0.0.0.0 0 "
    ":: ::1 0:0:0:0:0:0:0:1 ::1%25lo ::ffff:127.0.0.1 ::ffff:7f00:1 ::ffff:0.0.0.0 localhost LocalHost. a.localhost",
    Scope.LINK_LOCAL: "169.254.7.7 0xa9fe0707 ::ffff:169.254.7.7 fe80::7 FE80::7%25eth0 fe80::7%2",
    Scope.REMOTE: "192.0.2.1 10.0.0.1 128.0.0.1 2001:db8::1 ::ffff:192.0.2.1",
    None: "registry.test 127.0.0.1.test localhost.test notlocalhost",
}


@pytest.mark.parametrize("scope", SPELLINGS)
def test_every_spelling_of_an_address_has_its_scope(scope):
    hosts = SPELLINGS[scope].split()
    assert {host: scope_of(host) for host in hosts} == dict.fromkeys(hosts, scope)


@pytest.fixture
def dns(monkeypatch):
    table = {}

    async def resolve(self, host, port, family):
        if host not in table:
            raise socket.gaierror
        return [{"host": address} for address in table[host]]

    monkeypatch.setattr(aiohttp.ThreadedResolver, "resolve", resolve)
    return table


async def dialled(guard, host):
    await guard.check(host, None)
    return [host] if scope_of(host) else [answer["host"] for answer in await guard.resolve(host)]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("target", [REMOTE, LOOPBACK, LINK_LOCAL])
@pytest.mark.parametrize("registry", [REMOTE, LOOPBACK, LINK_LOCAL])
async def test_a_registry_may_point_only_to_its_own_scope_or_a_remote_one(dns, registry, target, by_name):
    dns.update({"registry.test": [registry], "target.test": [target]})
    guard = DestinationGuard()
    assert await dialled(guard, "registry.test" if by_name else registry) == [registry]
    if target in (registry, REMOTE):
        assert await dialled(guard, "target.test" if by_name else target) == [target]
    else:
        with pytest.raises(ImageError, match="the registry points to"):
            await dialled(guard, "target.test" if by_name else target)


async def test_a_name_with_a_remote_address_is_dialled_only_there(dns):
    dns["registry.test"] = dns["target.test"] = [LOOPBACK, REMOTE, LINK_LOCAL]
    guard = DestinationGuard()
    assert await dialled(guard, "registry.test") == await dialled(guard, "target.test") == [REMOTE]


@pytest.mark.parametrize(("first", "later"), [(REMOTE, LOOPBACK), (LOOPBACK, REMOTE)])
async def test_a_registrys_name_cannot_change_its_scope_during_a_pull(dns, first, later):
    guard, dns["registry.test"] = DestinationGuard(), [first]
    await dialled(guard, "registry.test")
    dns["registry.test"] = [later]
    with pytest.raises(ImageError, match="the registry points to"):
        await dialled(guard, "registry.test")


async def test_a_name_is_looked_up_for_a_proxy_only_if_that_is_on_the_device(dns):
    dns.update({"target.test": [LOOPBACK], "near.test": [LOOPBACK], "far.test": [REMOTE]})
    guard, near = DestinationGuard(), Proxy("near.test", 3128)
    await guard.check("registry.test", near)
    await guard.check("unknown-to-the-device.test", near)
    await guard.check("target.test", Proxy("far.test", 3128))
    with pytest.raises(ImageError, match="loopback"):
        await guard.check("target.test", near)
