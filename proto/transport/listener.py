"""The cloud's end of handshakes. Anyone can start one, so their number and their lifetime are bounded."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from proto.codec import UPWARD
from proto.errors import BadFrame, ProtocolError
from proto.messages import Hello
from proto.transport.frames import FRAME_KEY_BYTES, Frame, FrameType
from proto.transport.session import Cipher, Session

_MAX_NODES = 1024
_MAX_PER_NODE = 2
_LIFETIME_SECONDS = 30.0


class Authenticated(NamedTuple):
    """The peer holds the key of this certificate, which one of our CAs signed."""

    session: Session
    hello: Hello
    certificate: bytes


class HandshakeFailed(NamedTuple):
    cause: str
    alert: bytes  # a frame


@dataclass(slots=True)
class _HalfOpen:
    cipher: Cipher
    accept: bytes
    started_at: float


class SessionListener:
    def __init__(self, new_cipher: Callable[[], Cipher]) -> None:
        self._new_cipher = new_cipher
        self._half_open: OrderedDict[str, dict[bytes, _HalfOpen]] = OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._half_open.values()))

    def hello(self, node_id: str, frame: Frame, now: float) -> bytes:
        """Return the ACCEPT frame."""
        if known := self._half_open.get(node_id, {}).get(frame.session):
            return known.accept
        cipher = self._new_cipher()
        try:
            flight = cipher.handshake(frame.payload)
        except ProtocolError:
            flight = b""
        if not flight:
            raise BadFrame("bad-handshake")
        accept = Frame(FrameType.ACCEPT, frame.session, flight).encode()
        of_node = self._half_open.setdefault(node_id, {})
        self._half_open.move_to_end(node_id)
        of_node[frame.session] = _HalfOpen(cipher, accept, now)
        if len(of_node) > _MAX_PER_NODE:
            del of_node[next(iter(of_node))]
        if len(self._half_open) > _MAX_NODES:
            self._half_open.popitem(last=False)
        return accept

    def finish(self, node_id: str, frame: Frame, now: float) -> Authenticated | HandshakeFailed:
        of_node = self._half_open.get(node_id, {})
        half_open = of_node.pop(frame.session, None)
        if half_open is None:
            raise BadFrame("unknown-session")
        cipher = half_open.cipher
        try:
            cipher.handshake(frame.payload)
            hello = UPWARD.decode(cipher.decrypt(b""))
            if not isinstance(hello, Hello) or len(hello.frame_key) != FRAME_KEY_BYTES:
                raise ProtocolError("the first message is not a valid Hello")
        except ProtocolError as error:
            return HandshakeFailed(str(error), Frame(FrameType.ALERT, frame.session, cipher.alert()).encode())
        # A late FINISH of an earlier attempt must not replace this session.
        for other in [other for other, rest in of_node.items() if rest.started_at <= half_open.started_at]:
            del of_node[other]
        session = Session(frame.session, cipher, hello.frame_key, now, cloud=True)
        return Authenticated(session, hello, cipher.peer_certificate())

    def expire(self, now: float) -> None:
        while self._half_open:
            node_id, of_node = next(iter(self._half_open.items()))
            if any(now < half_open.started_at + _LIFETIME_SECONDS for half_open in of_node.values()):
                return
            del self._half_open[node_id]
