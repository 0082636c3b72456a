"""One end of one stream.

Each direction has credit, which the receiver renews only for bytes that were read. So a slow reader stops the
writer, and the memory on both sides stays within the window.

An end has ended once it has sent a close or a reset, and a reset is answered by one. The stream keeps its place in
the table until both ends have ended, so that abandoned streams cannot pile up on a slow link.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import StrEnum

from proto.limits import KIB, MAX_STREAM_CAUSE_CHARS
from proto.messages import StreamClose, StreamCredit, StreamData, StreamMessage, StreamOpen, StreamReset

IDLE_SECONDS = 300.0

_DATA_HEADER_BYTES = 12  # at most; a larger allowance would leave room for the start of another message
_MIN_DATA_BYTES = KIB


class ResetReason(StrEnum):
    CANCELLED = "cancelled"  # the other end has left
    FAILED = "failed"  # the service could not do what was asked
    UNKNOWN_SERVICE = "unknown-service"
    BUSY = "busy"
    IDLE = "idle"
    BAD_PROTOCOL = "bad-protocol"
    # These two are never sent.
    OFFLINE = "offline"
    UNSUPPORTED = "unsupported"


class StreamError(Exception):
    """`cause` may be the peer's text, so make it printable before it is shown."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause

    def copy(self) -> "StreamError":
        """To raise one that is kept. Its traceback would otherwise keep the callers' data, in a cycle."""
        return StreamError(self.reason, self.cause)


def _nothing() -> None:
    pass


class Stream:
    def __init__(
        self,
        opening: StreamOpen,
        window_bytes: int,
        wake: Callable[["Stream"], None],
        now: float,
        *,
        own: bool,
    ) -> None:
        """`own` is set if this end opens it. `wake` is called when it may have a message to send."""
        self.number = opening.stream
        self.service = opening.service
        self.request = opening.request
        self.interactive = opening.interactive
        self.own = own
        self.window_bytes = window_bytes
        self.idle_seconds = IDLE_SECONDS
        self.accepted = False
        self.error: StreamError | None = None
        self.unsent_bytes = 0
        self.sent_end = False
        self.received_end = False
        self.on_change: Callable[[], None] = _nothing
        self.on_data: Callable[[int], None] | None = (
            None  # gets the size of all that comes, even after a reset
        )
        self._wake = wake
        self._unsent_opening = opening if own else None
        self._unsent: deque[memoryview] = deque()
        self._unsent_reset: StreamReset | None = None
        self._closing = False
        self._peer_closed = False
        self._credit_bytes = 0 if own else opening.credit_bytes
        self._unread: list[bytes | bytearray] = []
        self._peer_credit_bytes = opening.credit_bytes if own else 0
        self._used_window_bytes = opening.credit_bytes if own else window_bytes
        self._has_granted = own
        self._owed_bytes = 0
        self._active_at = now

    @property
    def has_ended(self) -> bool:
        return self.sent_end and self.received_end and self._unsent_reset is None

    @property
    def idle_at(self) -> float:
        return math.inf if self.error or self.has_ended else self._active_at + self.idle_seconds

    def accept(self) -> None:
        """Lets the opener write. Writing or closing accepts the stream too."""
        if not (self.own or self.accepted or self.error):
            self.accepted, self._owed_bytes = True, self.window_bytes
            self._wake(self)

    def widen(self, window_bytes: int) -> None:
        """For a stream that was opened with less credit than its window. It never narrows, nor passes the window."""
        if (more_bytes := min(window_bytes, self.window_bytes) - self._used_window_bytes) > 0:
            self._used_window_bytes += more_bytes
            self._owed_bytes += more_bytes
            self._wake(self)

    def read(self) -> bytes | None:
        """None if nothing has come, and empty at the end. After a reset, what came before it is read first."""
        if self._unread:
            data, self._unread = b"".join(self._unread), []
            self._owed_bytes += len(data)
            self._wake(self)
            return data
        if self._peer_closed:
            return b""
        if self.error:
            raise self.error.copy()
        return None

    def write(self, data: bytes) -> None:
        """Queues all of it. The caller waits while `unsent_bytes` is high."""
        if self.error:
            raise self.error.copy()
        if self._closing:
            raise ValueError("the stream is closed for writing")
        self.accept()
        if data:
            self._unsent.append(memoryview(data))
            self.unsent_bytes += len(data)
            self._wake(self)

    def close_write(self) -> None:
        """The peer reads the end after the queued data, and may go on writing."""
        self.accept()
        self._closing = True
        self._wake(self)

    def reset(self, reason: str, cause: str) -> None:
        """Ends both directions, and drops the unsent data. It does nothing to a stream that has ended."""
        if self.error or self.has_ended:
            return
        if self._unsent_opening:  # the peer knows nothing of it
            self.abort(StreamError(reason, cause))
        else:
            self._unsent_reset = StreamReset(self.number, reason, cause[:MAX_STREAM_CAUSE_CHARS])
            self._fail(StreamError(reason, cause))

    def abort(self, error: StreamError) -> None:
        """Ends it without a word to the peer."""
        self._unsent_opening = self._unsent_reset = None
        self.sent_end = self.received_end = True
        self._fail(error)

    def forbid_writing(self) -> None:
        """For a stream that has no direction from this end."""
        self._closing = self.sent_end = True

    def receive(self, message: StreamMessage, now: float) -> None:
        self._active_at = now
        if self.on_data and isinstance(message, StreamData):
            self.on_data(len(message.data))
        if isinstance(message, StreamReset):
            self.received_end = True
            if not (self.sent_end or self._unsent_reset):
                self._unsent_reset = StreamReset(self.number, ResetReason.CANCELLED)
            self._fail(StreamError(message.reason, message.cause))
            return
        if isinstance(message, StreamClose):
            self.received_end, self._peer_closed = True, self._peer_closed or self.error is None
        if self.error is None:
            self.accepted |= self.own
            if isinstance(message, StreamCredit):
                self._credit_bytes += message.credit_bytes
            elif isinstance(message, StreamData):
                self._receive_data(message.data)
        self._wake(self)
        self.on_change()

    @property
    def has_control(self) -> bool:
        """Whether `take_control` has a message."""
        if self._unsent_opening or self._unsent_reset:
            return True
        # The first credit accepts the stream, so it is sent even if the opener has nothing to write.
        is_wanted = not self._peer_closed or not self._has_granted
        return self._owed_bytes >= self._used_window_bytes // 4 and is_wanted and self.error is None

    def take_control(self) -> StreamMessage:
        message: StreamMessage
        if self._unsent_opening:
            message, self._unsent_opening = self._unsent_opening, None
        elif self._unsent_reset:
            message, self._unsent_reset, self.sent_end = self._unsent_reset, None, True
        else:
            message = StreamCredit(self.number, self._owed_bytes)
            self._peer_credit_bytes, self._owed_bytes = self._peer_credit_bytes + self._owed_bytes, 0
            self._has_granted = True
        return message

    @property
    def has_data(self) -> bool:
        """Whether `take_data` has a message. Nothing is sent before the peer accepts, or it could overtake the open."""
        if self.error or self.sent_end or not self.accepted:
            return False
        return self._credit_bytes > 0 if self._unsent else self._closing

    def take_data(self, room_bytes: int, now: float) -> StreamMessage:
        self._active_at = now
        message: StreamMessage
        if self._unsent:
            room_bytes = min(max(room_bytes - _DATA_HEADER_BYTES, _MIN_DATA_BYTES), self._credit_bytes)
            message = StreamData(self.number, self._take_unsent(room_bytes))
        else:
            message, self.sent_end = StreamClose(self.number), True
        self.on_change()
        return message

    def _take_unsent(self, room_bytes: int) -> bytes:
        views = []
        while self._unsent and room_bytes:
            view = self._unsent.popleft()
            if len(view) > room_bytes:
                self._unsent.appendleft(view[room_bytes:])
            views.append(view[:room_bytes])
            room_bytes -= len(views[-1])
        data = b"".join(views)
        self.unsent_bytes -= len(data)
        self._credit_bytes -= len(data)
        return data

    def _receive_data(self, data: bytes) -> None:
        if self._peer_closed:
            self.reset(ResetReason.BAD_PROTOCOL, "it sent data after it had closed the stream")
        elif len(data) > self._peer_credit_bytes:
            self.reset(ResetReason.BAD_PROTOCOL, "it sent more than it was given credit for")
        else:
            self._peer_credit_bytes -= len(data)
            self._keep_unread(data)

    def _keep_unread(self, data: bytes) -> None:
        """Large data is kept without a copy. Small data is joined, or its objects would outgrow the window."""
        if len(data) >= _MIN_DATA_BYTES:
            self._unread.append(data)
        elif self._unread and isinstance(last := self._unread[-1], bytearray):
            last += data
        elif data:
            self._unread.append(bytearray(data))

    def _fail(self, error: StreamError) -> None:
        self.error = self.error or error
        self._unsent.clear()
        self.unsent_bytes = 0
        self._wake(self)
        self.on_change()
