"""A relay to the API server that delays, refuses or misdirects chosen requests, while all others go on."""

import asyncio
import re
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

from lab.ports import LOOPBACK
from lab.servers.relay import Relay
from support.kubeconfigs import write_kubeconfig

_NO_REQUEST = "$^"


class ApiRelay(Relay):
    """It takes plain HTTP, and logs in as the administrator. A pattern is searched for in the request line."""

    def __init__(self, cluster):
        super().__init__(cluster.port)
        self.requests = []
        self._tls = cluster.api._tls
        self._delayed = self._forbidden = _NO_REQUEST
        self._hidden = b""

    def kubeconfig(self, folder):
        return write_kubeconfig(folder, f"http://{LOOPBACK}:{self.port}")

    def has_seen(self, pattern):
        return any(re.search(pattern, line) for line in list(self.requests))

    @contextmanager
    def delaying(self, pattern):
        """The answers wait until the block ends, also those of watches that are open."""
        self._delayed = pattern
        try:
            yield
        finally:
            self._delayed = _NO_REQUEST

    @contextmanager
    def forbidding(self, pattern):
        """New requests are made as a user without rights, so the API server itself answers 403."""
        self._forbidden = pattern
        try:
            yield
        finally:
            self._forbidden = _NO_REQUEST

    @contextmanager
    def hiding(self, plural):
        """Requests for the kind and for its CRD get another name, so the API server answers that it has neither."""
        self._hidden = plural.encode()
        try:
            yield
        finally:
            self._hidden = b""

    async def _connect(self):
        return await asyncio.open_connection(LOOPBACK, self.target_port, ssl=self._tls)

    @asynccontextmanager
    async def _shape(self, up, down):
        line = "none yet"

        async def read_request(size):
            nonlocal line
            data = await up.read(size)
            if found := re.match(rb"[A-Z]+ /\S*", data):
                line = found[0].decode()
                self.requests.append(line)
                if re.search(self._forbidden, line):
                    return data.replace(b"\r\n", b"\r\nImpersonate-User: nobody\r\n", 1)
                if self._hidden and self._hidden in found[0]:
                    return data.replace(self._hidden, b"nothings", 1)
            return data

        async def read_answer(size):
            data = await down.read(size)
            while re.search(self._delayed, line):
                await asyncio.sleep(0.02)
            return data

        yield SimpleNamespace(read=read_request), SimpleNamespace(read=read_answer)
