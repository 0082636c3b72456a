"""The streams of one session. The session pulls their messages as the link drains, from each stream in turn."""

import itertools
import math
from collections.abc import Callable
from functools import partial

from proto.capabilities import Capability, Terms, why_missing
from proto.errors import ProtocolError
from proto.images.exchange import IMAGES_SERVICE
from proto.limits import KIB, MAX_CLOUD_STREAMS, MAX_EDGE_STREAMS, MAX_LOGS, MAX_STREAM_REQUEST_BYTES, MIB
from proto.messages import Channel, Message, Source, StreamClose, StreamMessage, StreamOpen
from proto.streams.api import API_SERVICE
from proto.streams.budget import SMALL_WINDOW_BYTES, StreamBudget
from proto.streams.logs import RELEASED_WINDOW_BYTES, from_released, is_released_request, to_released
from proto.streams.stream import ResetReason, Stream, StreamError

_SESSION_WINDOW_BYTES = 4 * MIB
# A peer's open may overtake its close of an earlier stream. So a few too many are refused, and only more are a fault.
_PEER_ENTRIES_FACTOR = 4


class StreamTable:
    def __init__(
        self,
        terms: Terms,
        offer: Callable[[Channel, Source], None],
        *,
        cloud: bool,
        shared: StreamBudget | None = None,
    ) -> None:
        """`offer` is the session's. `shared` is the budget of all the replica's sessions."""
        self._offer = offer
        self._cloud = cloud
        self._is_released = not terms.has(Capability.STREAMS)
        self._budget = StreamBudget(MAX_CLOUD_STREAMS, MAX_EDGE_STREAMS, _SESSION_WINDOW_BYTES)
        self._budgets = [self._budget, *([shared] if shared else [])]
        self._numbers = itertools.count(1 if cloud else 2, 2)
        self._streams: dict[int, Stream] = {}  # until both ends have ended
        self._in_use: set[Stream] = set()  # until `release`
        self._ready: dict[Channel, dict[Stream, None]] = {
            channel: {} for channel in (Channel.CALLS, Channel.INTERACTIVE, Channel.BULK)
        }
        self._sources = {channel: partial(self._pull, channel) for channel in self._ready}
        self._error: StreamError | None = None

    def __len__(self) -> int:
        return len(self._streams)

    def get(self, number: int) -> Stream | None:
        return self._streams.get(number)

    @property
    def deadline(self) -> float:
        """When to call `expire`."""
        return min((stream.idle_at for stream in self._streams.values()), default=math.inf)

    def open(
        self, service: str, request: bytes, now: float, *, interactive: bool, window_bytes: int | None = None
    ) -> Stream:
        """Raises StreamError. The caller must `release` the stream. `window_bytes` holds until it calls `widen`."""
        if self._error:
            raise self._error.copy()
        if self._is_released and not (self._cloud and is_released_request(service, request)):
            peer = "edgecore" if self._cloud else "cloudcore"
            raise StreamError(ResetReason.UNSUPPORTED, why_missing(Capability.STREAMS, peer))
        if len(request) > MAX_STREAM_REQUEST_BYTES:
            raise StreamError(
                ResetReason.FAILED, f"the request is over {MAX_STREAM_REQUEST_BYTES // KIB} KiB"
            )
        most = MAX_LOGS if self._is_released else self._budget.max_streams[self._cloud]
        if sum(stream.own for stream in self._streams.values()) >= most:
            raise StreamError(ResetReason.BUSY, f"{most} streams of this node are open already")
        if cause := self._why_full(service, by_cloud=self._cloud):
            raise StreamError(ResetReason.BUSY, cause)
        usual_bytes = self._window_for(service, interactive)
        credit_bytes = min(usual_bytes, window_bytes or usual_bytes)
        opening = StreamOpen(next(self._numbers), service, interactive, credit_bytes, request)
        stream = self._streams[opening.stream] = Stream(opening, usual_bytes, self._wake, now, own=True)
        if self._is_released:
            stream.forbid_writing()
        self._use(stream)
        self._wake(stream)
        return stream

    def receive(self, message: StreamMessage, now: float) -> Stream | None:
        """Returns a stream that the peer has opened. The caller must `release` it. Raises ProtocolError."""
        if self._error:
            return None
        if self._is_released:
            message = from_released(message, cloud=self._cloud)
        if isinstance(message, StreamOpen):
            return self._receive_open(message, now)
        if stream := self._streams.get(message.stream):
            stream.receive(message, now)
        return None

    def release(self, stream: Stream) -> None:
        """Its user has no more use for it. It is reset, unless both directions are closed."""
        stream.reset(ResetReason.CANCELLED, "the stream was cut short")
        if stream in self._in_use:
            self._in_use.remove(stream)
            for budget in self._budgets_of(stream.service):
                budget.give_back(stream.own == self._cloud, self._reserved_bytes(stream))

    def expire(self, now: float) -> None:
        for stream in [stream for stream in self._streams.values() if stream.idle_at <= now]:
            stream.reset(ResetReason.IDLE, f"the stream was idle for {stream.idle_seconds:.0f} s")

    def end(self) -> None:
        """The session has ended."""
        self._error = StreamError(ResetReason.OFFLINE, "the session has ended")
        for stream in list(self._streams.values()):
            stream.abort(self._error)

    def _receive_open(self, opening: StreamOpen, now: float) -> Stream | None:
        # A released cloudcore numbers its streams across sessions, odd and even.
        is_peers = not self._cloud if self._is_released else opening.stream % 2 != self._cloud
        if not is_peers or opening.stream in self._streams:
            raise ProtocolError("a stream was opened with a number that is not free")
        most = _PEER_ENTRIES_FACTOR * self._budget.max_streams[not self._cloud]
        if sum(not stream.own for stream in self._streams.values()) >= most:
            raise ProtocolError("the peer opens more streams than it may")
        window_bytes = self._window_for(opening.service, opening.interactive)
        stream = self._streams[opening.stream] = Stream(opening, window_bytes, self._wake, now, own=False)
        if self._is_released:
            stream.receive(StreamClose(stream.number), now)
        if cause := self._why_full(opening.service, by_cloud=not self._cloud):
            stream.reset(ResetReason.BUSY, cause)
            return None
        self._use(stream)
        return stream

    def _budgets_of(self, service: str) -> list[StreamBudget]:
        """A whole fleet's requests for images may wait for a month, and must not crowd out pods' requests."""
        return self._budgets[:1] if service == IMAGES_SERVICE else self._budgets

    def _has_small_window(self, service: str) -> bool:
        """Pods' watches stay open for hours, and a node sends no data with a request for an image."""
        return service == API_SERVICE or (self._cloud and service == IMAGES_SERVICE)

    def _reserved_bytes(self, stream: Stream) -> int:
        """The smallest window takes nothing from other streams'."""
        return 0 if self._has_small_window(stream.service) else stream.window_bytes

    def _why_full(self, service: str, *, by_cloud: bool) -> str:
        for budget, what in zip(self._budgets_of(service), ("node", "replica"), strict=False):
            if budget.is_full(by_cloud):
                return f"{budget.max_streams[by_cloud]:,} streams of this {what} are open already"
        return ""

    def _window_for(self, service: str, interactive: bool) -> int:
        if self._has_small_window(service):
            return SMALL_WINDOW_BYTES
        window_bytes = min(budget.window_for(interactive) for budget in self._budgets)
        return min(window_bytes, RELEASED_WINDOW_BYTES) if self._is_released else window_bytes

    def _use(self, stream: Stream) -> None:
        self._in_use.add(stream)
        for budget in self._budgets_of(stream.service):
            budget.take(stream.own == self._cloud, self._reserved_bytes(stream))

    def _wake(self, stream: Stream) -> None:
        if stream.has_ended:
            if self._streams.get(stream.number) is stream:
                del self._streams[stream.number]
            for ready in self._ready.values():
                ready.pop(stream, None)
            return
        if stream.has_control:
            self._mark_ready(Channel.CALLS, stream)
        if stream.has_data:
            self._mark_ready(Channel.INTERACTIVE if stream.interactive else Channel.BULK, stream)

    def _mark_ready(self, channel: Channel, stream: Stream) -> None:
        if stream not in self._ready[channel]:
            self._ready[channel][stream] = None
            self._offer(channel, self._sources[channel])

    def _pull(self, channel: Channel, room_bytes: int, now: float) -> Message | None:
        ready, is_control = self._ready[channel], channel is Channel.CALLS
        while ready:
            stream = next(iter(ready))
            del ready[stream]
            if stream.has_control if is_control else stream.has_data:
                message = stream.take_control() if is_control else stream.take_data(room_bytes, now)
                self._wake(stream)
                return to_released(message, cloud=self._cloud) if self._is_released else message
        return None
