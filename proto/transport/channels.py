"""Numbered channels inside the session.

Messages are cut into chunks, so a small one can overtake a large one. CONTROL goes first. The other channels share
the link equally by bytes, except that the two of streams use only what SYNC leaves of its share.

A sender whose state can change faster than the link drains does not queue messages. It offers a source, which is
asked for its next message only when that can be sent.
"""

import math
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from proto.codec import TAG_BYTES, encode
from proto.errors import ProtocolError
from proto.limits import MAX_MESSAGE_BYTES, MIB
from proto.messages import Channel, Message, Source

_CHUNK = struct.Struct("!HI")  # channel, length
_MORE = 1 << 31  # in the length: the message goes on in a later chunk
_MAX_QUEUED_BYTES = 4 * MAX_MESSAGE_BYTES
_MAX_CHUNK_BYTES = MIB
_MAX_UNFINISHED = 16  # one on each channel
_SHARE_OF: dict[int, int] = {Channel.INTERACTIVE: Channel.SYNC, Channel.BULK: Channel.SYNC}


class Multiplexer:
    def __init__(self, max_per_channel: float = math.inf) -> None:
        self._max_per_channel = max_per_channel
        self._queues: dict[int, deque[memoryview]] = {}
        self._sources: dict[int, dict[Source, None]] = {}
        # Fair queuing, on a clock that counts bytes: when each share may send next, and when the last one began.
        self._turns: dict[int, int] = {}
        self._turn = 0
        self.queued_bytes = 0
        self.has_waiting = False  # a queued message, or a source

    def queued_bytes_on(self, channel: int) -> int:
        return sum(map(len, self._queues.get(channel, ())))

    def offer(self, channel: int, source: Source) -> None:
        """The source is asked until it returns None. The sources of one channel take turns."""
        self._sources.setdefault(channel, {})[source] = None
        self.has_waiting = True

    def put(self, channel: int, message: bytes) -> None:
        size_bytes, queue = len(message), self._queues.get(channel)
        if size_bytes > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a message is larger than {MAX_MESSAGE_BYTES // MIB} MiB")
        if self.queued_bytes > _MAX_QUEUED_BYTES or (queue and len(queue) >= self._max_per_channel):
            raise ProtocolError("the send queue is full: the peer reads too slowly")
        if queue is None:
            queue = self._queues[channel] = deque()
        queue.append(memoryview(message))
        self.queued_bytes += size_bytes
        self.has_waiting = True

    def drop_all_except(self, channel: int) -> None:
        """Drops every source and queued message except that channel's first, which may be partly sent."""
        self._sources.clear()
        first = self._queues.get(channel)
        self._queues = {channel: deque([first[0]])} if first else {}
        self.queued_bytes = len(first[0]) if first else 0
        self.has_waiting = bool(first)

    def take(self, limit_bytes: int, now: float = 0, encode: Callable[[Message], bytes] = encode) -> bytes:
        parts: list[bytes | memoryview] = []
        while (self._queues or self._sources) and limit_bytes > _CHUNK.size:
            contended = len(self._queues) + len(self._sources) > 1
            channel = self._next_channel() if contended else next(iter(self._queues or self._sources))
            if channel not in self._queues:
                if (message := self._pull(channel, limit_bytes - _CHUNK.size, now)) is None:
                    continue
                self.put(channel, encode(message))
            limit_bytes -= _CHUNK.size
            queue = self._queues[channel]
            chunk = queue[0]
            if (size_bytes := len(chunk)) > limit_bytes:
                chunk, queue[0], size_bytes = chunk[:limit_bytes], chunk[limit_bytes:], limit_bytes
                parts += _CHUNK.pack(channel, size_bytes | _MORE), chunk
            else:
                parts += _CHUNK.pack(channel, size_bytes), queue.popleft()
                if not queue:
                    del self._queues[channel]
            limit_bytes -= size_bytes
            self.queued_bytes -= size_bytes
            if contended and channel != Channel.CONTROL:
                self._turn = self._turn_of(channel)
                self._turns[_SHARE_OF.get(channel, channel)] = self._turn + size_bytes
        self.has_waiting = bool(self._queues or self._sources)
        return b"".join(parts)

    def _next_channel(self) -> int:
        waiting = sorted(self._queues.keys() | self._sources.keys())
        return waiting[0] if waiting[0] == Channel.CONTROL else min(waiting, key=self._turn_of)

    def _turn_of(self, channel: int) -> int:
        return max(self._turns.get(_SHARE_OF.get(channel, channel), 0), self._turn)

    def _pull(self, channel: int, room_bytes: int, now: float) -> Message | None:
        sources = self._sources[channel]
        source = next(iter(sources))
        del sources[source]
        if not sources:
            del self._sources[channel]
        if (message := source(room_bytes, now)) is not None:
            self.offer(channel, source)
        return message


@dataclass(slots=True)
class _Partial:
    data: bytearray | None  # None for a message that is skipped
    size_bytes: int = 0


class Demultiplexer:
    def __init__(
        self, wants: Callable[[bytearray], bool] = lambda _: True, room_bytes: int = 2 * MAX_MESSAGE_BYTES
    ) -> None:
        """`wants` sees each unfinished message as it grows, and may skip it or raise ProtocolError.

        `room_bytes` is for all unfinished messages together.
        """
        self._wants = wants
        self._room_bytes = room_bytes
        self._unread = bytearray()
        self._partial: dict[int, _Partial] = {}
        self.has_chunk = False

    def put(self, data: bytes) -> None:
        self._unread += data
        self._find_chunk()

    def _find_chunk(self) -> None:
        if (room_bytes := len(self._unread) - _CHUNK.size) < 0:
            self.has_chunk = False
        else:
            length = _CHUNK.unpack_from(self._unread)[1] & ~_MORE
            self.has_chunk = length <= room_bytes or length > _MAX_CHUNK_BYTES

    def read(self) -> bytearray | None:
        """Takes one chunk, and returns the message that it completes. Call it only if `has_chunk`."""
        channel, length = _CHUNK.unpack_from(self._unread)
        more, length = length & _MORE, length & ~_MORE
        if not 0 < length <= _MAX_CHUNK_BYTES:
            raise ProtocolError("a chunk is empty or too large")
        if len(self._unread) == _CHUNK.size + length:  # the usual case needs no copy
            chunk, self._unread = self._unread, bytearray()
            del chunk[: _CHUNK.size]
        else:
            chunk = self._unread[_CHUNK.size : _CHUNK.size + length]
            del self._unread[: _CHUNK.size + length]
        self._find_chunk()
        if not more and channel not in self._partial:
            return chunk
        self._append(self._partial.setdefault(channel, _Partial(bytearray())), chunk)
        return None if more else self._partial.pop(channel).data

    def feed(self, data: bytes) -> list[bytearray]:
        """Returns the messages that are now whole."""
        self.put(data)
        messages = []
        while self.has_chunk:
            if message := self.read():
                messages.append(message)
        return messages

    def _append(self, partial: _Partial, chunk: bytearray) -> None:
        partial.size_bytes += len(chunk)
        if partial.size_bytes > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a message is larger than {MAX_MESSAGE_BYTES // MIB} MiB")
        if partial.data is not None:
            partial.data += chunk
            if len(partial.data) >= TAG_BYTES and not self._wants(partial.data):
                partial.data = None
        kept_bytes = sum(len(one.data or b"") for one in self._partial.values())
        if len(self._partial) > _MAX_UNFINISHED or kept_bytes > self._room_bytes:
            raise ProtocolError("the unfinished messages are too many or too large")
