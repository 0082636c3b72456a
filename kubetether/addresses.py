"""Addresses as people type them."""

import re

from kubetether.errors import UserError

_LISTEN = re.compile(r"(?:\[(?P<v6>[0-9A-Za-z:.%]+)\]|(?P<host>[A-Za-z0-9._-]*)):(?P<port>[0-9]{1,5})")


def parse_listen(text: str) -> tuple[str, int]:
    """Split HOST:PORT or [IPv6]:PORT. No host means every IPv4 address; port 0 picks a free one."""
    match = _LISTEN.fullmatch(text.strip())
    if match is None or int(match["port"]) > 65535:
        raise UserError(
            f"{text!r} is not an address to listen on",
            "give --listen as HOST:PORT with a port up to 65535, such as 127.0.0.1:8443 or [::1]:8443",
        )
    return match["v6"] or match["host"] or "0.0.0.0", int(match["port"])


def format_address(host: str, port: int) -> str:
    """HOST:PORT as it stands in a URL."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
