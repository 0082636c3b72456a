"""Opens the TCP connection to a broker."""

import asyncio
import os
import socket

_DIAL_SECONDS = 4.0  # after three SYNs the kernel's own waits grow longer than starting afresh


def reason_of(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return f"the name does not resolve ({error.strerror})"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or "timed out"


async def dial(host: str, port: int) -> socket.socket:
    """A connected, blocking socket. Raises OSError."""
    loop = asyncio.get_running_loop()
    failure: OSError = TimeoutError()
    for family, kind, protocol, _, target in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            sock = socket.socket(family, kind, protocol)
        except OSError as error:
            failure = error
            continue
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(_DIAL_SECONDS):
                await loop.sock_connect(sock, target)
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            sock.setblocking(True)
            return sock
    raise failure
