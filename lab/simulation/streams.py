"""One end's users of streams: it echoes what the other end writes, and checks the echoes of what it writes itself."""

import math
import random
from collections import Counter
from dataclasses import dataclass

from lab.simulation.fakes import InvariantViolation
from proto.capabilities import Capability
from proto.messages import OpenLog, StreamClose, StreamMessage, StreamOpen, StreamReset
from proto.streams.logs import LOGS_SERVICE, LogRequest, read_log_request
from proto.streams.stream import ResetReason, Stream, StreamError
from proto.streams.table import StreamTable
from proto.transport.session import Session

ECHO_SERVICE = "echo"


@dataclass(slots=True)
class Exchange:
    """A stream that this end has opened."""

    stream: Stream
    expected: bytes
    read_bytes: int = 0
    completed_at: float = math.inf


def _log_of(size_bytes: int) -> bytes:
    return random.Random(size_bytes).randbytes(size_bytes)


class SimulatedStreams:
    def __init__(self, rng: random.Random, *, cloud: bool) -> None:
        self.outcomes: Counter[str] = Counter()  # of the streams that it opened: "complete", or a ResetReason
        self._rng = rng
        self._cloud = cloud
        self._table: StreamTable | None = None
        self._has_streams = False
        self._opened: list[Exchange] = []
        self._served: list[Stream] = []

    @property
    def is_quiet(self) -> bool:
        return not (self._opened or self._served or self._table)

    @property
    def deadline(self) -> float:
        return self._table.deadline if self._table else math.inf

    def on_session(self, session: Session | None) -> None:
        if self._table is not None:
            self._table.end()
            self.step(0)
        self._table = (
            None if session is None else StreamTable(session.terms, session.offer, cloud=self._cloud)
        )
        self._has_streams = session is not None and session.terms.has(Capability.STREAMS)

    def open_echo(
        self, size_bytes: int, now: float, *, interactive: bool, stays_open: bool = False
    ) -> Exchange | None:
        data = self._rng.randbytes(size_bytes)
        if exchange := self._open(ECHO_SERVICE, b"", data, now, interactive):
            if not self._has_streams:
                raise InvariantViolation("a stream was opened to a released peer")
            exchange.stream.write(data)
            if not stays_open:
                exchange.stream.close_write()
        return exchange

    def write(self, exchange: Exchange, data: bytes) -> None:
        exchange.expected += data
        exchange.stream.write(data)

    def open_log(self, size_bytes: int, now: float) -> Exchange | None:
        request = LogRequest("a", "pod", "uid", "app", tail=size_bytes).encode()
        if exchange := self._open(LOGS_SERVICE, request, _log_of(size_bytes), now, False):
            exchange.stream.close_write()
        return exchange

    def reset_one(self) -> None:
        if streams := [*(exchange.stream for exchange in self._opened), *self._served]:
            self._rng.choice(streams).reset(ResetReason.FAILED, "a fault")

    def receive(self, message: StreamMessage, now: float) -> None:
        is_new_type = isinstance(message, StreamOpen | StreamClose | StreamReset)
        if isinstance(message, OpenLog) if self._has_streams else is_new_type:
            raise InvariantViolation(f"{type(message).__name__} came in a session of the other version")
        if self._table is not None and (stream := self._table.receive(message, now)):
            self._served.append(stream)
            stream.accept()
            if stream.service == LOGS_SERVICE:
                stream.write(_log_of(read_log_request(stream.request).tail or 0))
                stream.close_write()

    def step(self, now: float) -> None:
        if self._table is not None:
            self._table.expire(now)
            self._opened = [exchange for exchange in self._opened if self._check(exchange, self._table, now)]
            self._served = [stream for stream in self._served if self._echo(stream, self._table)]

    def _open(
        self, service: str, request: bytes, expected: bytes, now: float, interactive: bool
    ) -> Exchange | None:
        if self._table is None:
            return None
        try:
            self._opened.append(
                Exchange(self._table.open(service, request, now, interactive=interactive), expected)
            )
        except StreamError as error:
            self.outcomes[error.reason] += 1
            return None
        return self._opened[-1]

    def _check(self, exchange: Exchange, table: StreamTable, now: float) -> bool:
        """Whether the stream goes on."""
        try:
            while data := exchange.stream.read():
                if not exchange.expected.startswith(data, exchange.read_bytes):
                    raise InvariantViolation("a stream delivered other bytes than were written")
                exchange.read_bytes += len(data)
        except StreamError as error:
            if error.reason == ResetReason.BAD_PROTOCOL:
                raise InvariantViolation(f"a stream broke: {error.cause}") from None
            self.outcomes[error.reason] += 1
        else:
            if data is None:
                return True
            if exchange.read_bytes != len(exchange.expected):
                raise InvariantViolation("a stream that was cut short looked complete")
            self.outcomes["complete"] += 1
            exchange.completed_at = now
        table.release(exchange.stream)
        return False

    def _echo(self, stream: Stream, table: StreamTable) -> bool:
        """Whether the stream goes on."""
        if stream.error or stream.has_ended:
            table.release(stream)
            return False
        if stream.service == ECHO_SERVICE and stream.unsent_bytes < stream.window_bytes:
            while data := stream.read():
                stream.write(data)
            if data == b"":
                stream.close_write()
        return True
