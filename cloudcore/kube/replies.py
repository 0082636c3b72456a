"""Reads the API server's replies."""

import sys
import zlib
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from cloudcore.kube.errors import BAD_REPLY, counted_error
from kubetether.backoff import backoff_seconds
from kubetether.logs import printable
from proto.json_struct import Json

_CHUNK_BYTES = 256 << 10
_MAX_LINE_BYTES = 64 << 20
_MAX_RETRY_AFTER_SECONDS = 10
_MAX_SERVER_NESTING = 10_000

_decoder = msgspec.json.Decoder(Json)


async def body_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The body in small chunks. aiohttp would inflate each read at once, to as much as 1,000 times its size."""
    if response.headers.get("Content-Encoding", "").lower() != "gzip":
        async for chunk in response.content.iter_any():
            yield chunk
        return
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    async for compressed in response.content.iter_any():
        try:
            while chunk := inflater.decompress(compressed, _CHUNK_BYTES):
                compressed = inflater.unconsumed_tail
                yield chunk
        except zlib.error as error:
            raise counted_error(0, BAD_REPLY, f"cannot inflate the API server's reply: {error}") from error


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in body_chunks(response)])


async def body_lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp's own readline gives up long before the 6 MiB that a valid ConfigMap can take."""
    partial = bytearray()
    async for chunk in body_chunks(response):
        *lines, rest = chunk.split(b"\n")
        if lines and partial:
            lines[0] = bytes(partial + lines[0])
            partial.clear()
        partial += rest
        if len(partial) > _MAX_LINE_BYTES:
            raise counted_error(0, BAD_REPLY, f"a watch event is longer than {_MAX_LINE_BYTES >> 20} MiB")
        for line in filter(None, lines):
            yield line


def retry_delay_seconds(response: aiohttp.ClientResponse, failures: int) -> float:
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return min(int(retry_after), _MAX_RETRY_AFTER_SECONDS)
    return backoff_seconds(failures, 0.5, 2)


def decode_deep(data: bytes) -> Json:
    """The server accepts deeper nesting than Python does, and one such object must not hide a whole list."""
    try:
        return _decoder.decode(data)
    except RecursionError:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _MAX_SERVER_NESTING)
        try:
            return _decoder.decode(data)
        finally:
            sys.setrecursionlimit(limit)


def status_of(body: bytes) -> Json:
    try:
        return _decoder.decode(body)
    except (ValueError, RecursionError):
        return {"message": printable(body[:1000].decode(errors="replace").strip())}
