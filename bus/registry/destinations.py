"""Keeps a registry from pointing a pull at this machine's loopback, or at a link-local address.

Services there trust their callers for being near. Only a registry that is itself at such an address may point to
another of the same scope.
"""

import asyncio
import contextlib
import ipaddress
import socket
from enum import StrEnum
from urllib.parse import unquote

import aiohttp
from aiohttp.abc import ResolveResult

from bus.proxy import Proxy
from bus.registry.errors import ImageError
from kubetether.logs import printable

_LOOKUP_SECONDS = 2.0  # behind a proxy, the machine may have no DNS that answers


class Scope(StrEnum):
    LOOPBACK = "this machine's loopback"
    LINK_LOCAL = "a link-local address"
    REMOTE = "a remote address"


def scope_of(host: str) -> Scope | None:
    """Reads an address in any spelling that the C library accepts. None for a name that needs a lookup."""
    host = unquote(host).partition("%")[0].lower().rstrip(".")
    if host.rpartition(".")[2] == "localhost":
        return Scope.LOOPBACK
    try:
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_unspecified:  # Linux connects 0.0.0.0 and :: to loopback
        return Scope.LOOPBACK
    return Scope.LINK_LOCAL if address.is_link_local else Scope.REMOTE


class DestinationGuard(aiohttp.ThreadedResolver):
    """Serves one pull, whose first request goes to the registry.

    As the resolver of direct connections it checks the very addresses that are dialled, so a name cannot pass the
    check and then change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._registry = ""
        self._registry_scope: Scope | None = None  # until the registry's name is resolved

    async def check(self, host: str, proxy: Proxy | None) -> None:
        """Call it before each request. It covers what `resolve` never sees: addresses, and names for a proxy."""
        scope = scope_of(host)
        if not self._registry:
            self._registry, self._registry_scope = host, scope or (Scope.REMOTE if proxy else None)
        elif scope:
            self._require_allowed(host, scope)
        elif proxy and host != self._registry and Scope.LOOPBACK in await self._look_up(proxy.host):
            for found in await self._look_up(host):
                self._require_allowed(host, found)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        answers = await super().resolve(host, port, family)
        scopes = [scope_of(answer["host"]) for answer in answers]
        if self._registry_scope is None:
            self._registry_scope = Scope.REMOTE if Scope.REMOTE in scopes else next(iter(scopes), None)
        # A registry that counts as local must stay so, or a remote server would inherit its trust.
        is_registry = host.rstrip(".") == self._registry.rstrip(".")
        allowed = {self._registry_scope} if is_registry else {self._registry_scope, Scope.REMOTE}
        kept = [answer for answer, scope in zip(answers, scopes, strict=True) if scope in allowed]
        if answers and not kept:
            raise _refusal(host, scopes[0])
        return kept

    async def _look_up(self, host: str) -> set[Scope | None]:
        if scope := scope_of(host):
            return {scope}
        with contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                return {
                    scope_of(answer["host"]) for answer in await super().resolve(host, 0, socket.AF_UNSPEC)
                }
        return set()

    def _require_allowed(self, host: str, scope: Scope | None) -> None:
        if scope not in (Scope.REMOTE, self._registry_scope):
            raise _refusal(host, scope)


def _refusal(host: str, scope: Scope | None) -> ImageError:
    return ImageError(
        f"the registry points to {printable(host)}, which is {scope}; only a registry that is there itself may do so"
    )
