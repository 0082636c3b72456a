"""Broker URLs."""

from typing import NamedTuple
from urllib.parse import urlsplit

from kubetether.errors import UserError

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_REMEDY = "write it as mqtt://HOST:PORT, mqtts://HOST:PORT, ws://HOST:PORT/PATH or wss://HOST:PORT/PATH"


class BrokerAddress(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str

    @property
    def tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def websocket(self) -> bool:
        return self.scheme in ("ws", "wss")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def parse_broker(url: str) -> BrokerAddress:
    if "@" in url:
        raise UserError("the broker URL holds a login, which would end up in logs", _REMEDY)
    try:
        parts = urlsplit(url.strip())
        port, host = parts.port, parts.hostname or ""
        host.encode("idna")
    except ValueError as error:
        raise UserError(f"the broker URL {url!r} is malformed ({error})", _REMEDY) from None
    if parts.scheme not in _PORTS or not host or port == 0 or " " in host:
        raise UserError(f"{url!r} is not a broker URL", _REMEDY)
    address = BrokerAddress(parts.scheme, host, port or _PORTS[parts.scheme], "")
    if address.websocket:
        return address._replace(path=(parts.path or "/mqtt") + (f"?{parts.query}" if parts.query else ""))
    if parts.path.strip("/") or parts.query:
        raise UserError(f"the broker URL {url!r} has a path, which only WebSockets take", _REMEDY)
    return address
