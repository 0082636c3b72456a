"""The edge's end of the link: a state machine that keeps one session open for as long as it is polled.

A session outlives the MQTT connection under it. Only a completed handshake replaces it, and the cloud can end
it only with a `Close` message or by staying silent.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from proto.capabilities import CURRENT_TERMS, Terms, read_grant
from proto.codec import encode
from proto.errors import BadFrame, ProtocolError
from proto.messages import PROTOCOL_VERSION, Close, CloseReason, Hello, Message, Welcome
from proto.transport.frames import FRAME_KEY_BYTES, NO_SESSION, SESSION_ID_BYTES, Frame, FrameType, parse
from proto.transport.pieces import NEVER
from proto.transport.session import Cipher, Session

HANDSHAKE_FAILED = "handshake"
SILENCE = "silence"

_REPLY_TIMEOUT_SECONDS = 1.0
_FINISH_SECONDS = 20.0  # after which the cloud will have forgotten the handshake
_FIRST_RETRY_SECONDS = 2.0
# HELLO frames cost bytes. The cap can be long, because a cloudcore that restarts announces itself.
_MAX_RETRY_SECONDS = 60.0
_MAX_FLIGHT_SECONDS = 8.0  # for a handshake frame and its answer, at 2,400 bit/s
_RETRY_JITTER = 0.4
_STABLE_SECONDS = 30.0


class BackoffFormula(Protocol):
    """The signature of `kubetether.backoff.backoff_seconds`, which proto may not import."""

    def __call__(
        self,
        failures: int,
        first_seconds: float,
        cap_seconds: float,
        *,
        jitter: float,
        uniform: Callable[[float, float], float],
    ) -> float: ...


class SessionOpened(NamedTuple):
    """A new session has opened. Anything that was in progress in the previous one is discarded."""

    session: Session


class SessionEnded(NamedTuple):
    """The session or a handshake has ended. `reason` is a `CloseReason` if the cloud gave one."""

    reason: str
    message: str


SessionEvent = SessionOpened | SessionEnded | Message


@dataclass(slots=True)
class _Handshake:
    id: bytes
    cipher: Cipher
    frame: bytes
    send_at: float
    sent_at: float = -NEVER
    sends: int = 0
    first_sent_at: float = NEVER  # of this frame, or since the cloud was last known to be back
    answer_seconds: float = 0.0  # how long the HELLO took to be answered
    candidate: Session | None = None
    expires_at: float = NEVER


class SessionDialer:
    def __init__(
        self,
        node: str,
        agent: str,
        new_cipher: Callable[[], Cipher],
        rng: random.Random,
        backoff: BackoffFormula,
        offer: Terms = CURRENT_TERMS,
    ) -> None:
        """`rng` generates keys, so outside a simulation it must be a `SystemRandom`."""
        self.session: Session | None = None
        self.bundle = b""  # for Hello
        self._instance = rng.randbytes(8)
        self._redial = False
        self._node = node
        self._agent = agent
        self._new_cipher = new_cipher
        self._rng = rng
        self._backoff = backoff
        self.offer = offer
        self._attempt: _Handshake | None = None
        self._events: list[SessionEvent] = []
        self._pending_frames: list[bytes] = []
        self._opened_at = NEVER
        self._failures = 0
        self._not_before = -NEVER
        self._flight_seconds = 0.0  # how long a handshake frame and its answer may take on this link

    @property
    def deadline(self) -> float:
        """When to call `poll` at the latest."""
        attempt, session = self._attempt, self.session
        dial_at = min(attempt.send_at, attempt.expires_at) if attempt else self._dial_at()
        if session is None:
            return dial_at
        return min(dial_at, session.pieces.deadline, session.silence_deadline, self._heartbeat_at(session))

    def take_events(self) -> list[SessionEvent]:
        events, self._events = self._events, []
        return events

    def probe(self, now: float) -> None:
        """Probes the session, or resends the handshake early.

        Call it when the broker or the cloud may be back.
        """
        if self.session:
            self.session.suspect(now)
        if attempt := self._attempt:
            answered_at = attempt.sent_at + _REPLY_TIMEOUT_SECONDS + self._flight_seconds
            attempt.send_at = min(attempt.send_at, max(now, answered_at))
            attempt.sends = 0

    def on_connected(self, now: float, connect_seconds: float = 0.0) -> None:
        """There is a new connection to the broker, so whatever was sent before is lost.

        The time that it took to set up is the first sign of a slow link.
        """
        self._flight_seconds = min(connect_seconds, _MAX_FLIGHT_SECONDS)
        if self._attempt:
            self._attempt.sent_at = -NEVER
        self.probe(now)

    def redial(self) -> None:
        """Starts a handshake with new credentials.

        The current session stays open until that one is complete.
        """
        self._redial, self._attempt, self._not_before = True, None, -NEVER

    @property
    def unanswered(self) -> bool:
        """Whether a HELLO has been sent three times or more without an answer."""
        attempt = self._attempt
        return self.session is None and attempt is not None and not attempt.candidate and attempt.sends > 2

    def close(self, reason: CloseReason, message: str, now: float) -> None:
        """End the session from this side. The next `poll` tells the cloud."""
        if self.session:
            try:
                self.session.send_close(Close(reason, message))
                self._pending_frames = self.session.poll(now)
            except ProtocolError:
                pass  # it is ending anyway
            self._end(reason, message, now)

    def shut_down(self, now: float) -> list[bytes]:
        """Closes the session because the process is stopping, and returns the last frames to publish."""
        self.close(CloseReason.STOPPING, "edgecore is stopping", now)
        return self._pending_frames

    def receive(self, data: bytes, now: float) -> None:
        frame = parse(data)
        session, attempt = self.session, self._attempt
        if frame.type is FrameType.RESET and frame.session == NO_SESSION:
            self.probe(now)
        elif session and frame.session == session.id:
            if frame.type is FrameType.RESET:
                session.suspect(now)
            elif frame.sealed:
                self._receive_in_session(session, frame, now)
            else:
                raise BadFrame("repeated")
        elif attempt and frame.session == attempt.id:
            try:
                self._continue_handshake(attempt, frame, now)
            except ProtocolError as error:
                self._fail_attempt(HANDSHAKE_FAILED, str(error), now)
        else:
            raise BadFrame("unknown-session")

    def poll(self, now: float) -> list[bytes]:
        """The frames to publish now."""
        frames, self._pending_frames = self._pending_frames, []
        if self.session and now >= self.session.silence_deadline:
            self._end(SILENCE, "cloudcore has not answered", now)
        if self.session:
            if now >= self._heartbeat_at(self.session):
                self.session.pieces.probe(now)
            try:
                frames += self.session.poll(now)
            except ProtocolError as error:
                self._end(CloseReason.BAD_PROTOCOL, str(error), now)
        if self._attempt and now >= self._attempt.expires_at:
            self._attempt = None
        if self._attempt is None and now >= self._dial_at():
            session_id, cipher = self._rng.randbytes(SESSION_ID_BYTES), self._new_cipher()
            hello = Frame(FrameType.HELLO, session_id, cipher.handshake(b""))
            self._attempt = _Handshake(session_id, cipher, hello.encode(), now)
        if (attempt := self._attempt) and now >= attempt.send_at:
            frames.append(attempt.frame)
            attempt.sends += 1
            if attempt.sends == 1:
                attempt.first_sent_at = now
            # On a slow link a second copy would only delay the answer to the first.
            attempt.sent_at = now
            flight_seconds = max(self._flight_seconds, attempt.answer_seconds)
            attempt.send_at = now + flight_seconds + self._retry_seconds(attempt.sends)
        return frames

    def _dial_at(self) -> float:
        if self.session is None or self._redial:
            return self._not_before
        return max(self._not_before, self.session.probe_deadline(_REPLY_TIMEOUT_SECONDS))

    def _heartbeat_at(self, session: Session) -> float:
        pieces = session.pieces
        if pieces.waiting_since != NEVER:
            return NEVER  # it is already probing
        return min(pieces.received_at, pieces.sent_at) + session.terms.heartbeat_seconds

    def _retry_seconds(self, tries: int) -> float:
        return self._backoff(
            tries,
            _FIRST_RETRY_SECONDS,
            max(_MAX_RETRY_SECONDS, self.offer.heartbeat_seconds),
            jitter=_RETRY_JITTER,
            uniform=self._rng.uniform,
        )

    def _continue_handshake(self, attempt: _Handshake, frame: Frame, now: float) -> None:
        if attempt.candidate is None and frame.type is FrameType.ACCEPT:
            frame_key = self._rng.randbytes(FRAME_KEY_BYTES)
            flight = attempt.cipher.handshake(frame.payload)
            identity = self._node, self._agent, self._instance, self.bundle
            flight += attempt.cipher.encrypt(
                encode(Hello(PROTOCOL_VERSION, frame_key, *identity, *self.offer))
            )
            attempt.answer_seconds = min(now - attempt.first_sent_at, _MAX_FLIGHT_SECONDS)
            attempt.frame = Frame(FrameType.FINISH, attempt.id, flight).encode()
            attempt.candidate = Session(attempt.id, attempt.cipher, frame_key, now, cloud=False)
            attempt.send_at, attempt.sends, attempt.expires_at = now, 0, now + _FINISH_SECONDS
        elif attempt.candidate is None:
            raise BadFrame("unexpected")
        elif frame.sealed:
            if messages := attempt.candidate.receive(frame, now):
                attempt.candidate.pieces.on_handshake(now - min(attempt.first_sent_at, now))
                self._open(attempt.candidate, messages, now)
            else:
                self._pending_frames += attempt.candidate.poll(now)  # its first piece was lost: ask again
        elif frame.type is FrameType.ALERT:
            attempt.cipher.decrypt(frame.payload)  # raises, with the cloud's reason
        elif frame.type is FrameType.RESET:
            attempt.expires_at = min(attempt.expires_at, now + _REPLY_TIMEOUT_SECONDS)
        else:
            raise BadFrame("repeated")

    def _open(self, session: Session, messages: list[Message], now: float) -> None:
        first = messages[0]
        if isinstance(first, Close):
            self.session = None  # a cloud that refuses us holds no session of ours
            self._fail_attempt(first.reason, first.message, now)
            return
        if not isinstance(first, Welcome) or not 1 <= first.protocol <= PROTOCOL_VERSION:
            raise ProtocolError("cloudcore did not answer with a protocol version that this release speaks")
        session.use(read_grant(first, self.offer))
        self.session, self._attempt, self._opened_at = session, None, now
        self._redial = False
        self._events.append(SessionOpened(session))
        self._deliver(messages[1:], now)

    def _receive_in_session(self, session: Session, frame: Frame, now: float) -> None:
        try:
            self._deliver(session.receive(frame, now), now)
        except ProtocolError as error:
            self.close(CloseReason.BAD_PROTOCOL, str(error), now)
        if self._attempt and self._attempt.candidate is None and self._dial_at() == NEVER:
            self._attempt = None  # the session answered the probe, so no new one is needed

    def _deliver(self, messages: list[Message], now: float) -> None:
        for message in messages:
            if isinstance(message, Close):
                self._end(message.reason, message.message, now)
                return
            self._events.append(message)

    def _end(self, reason: str, message: str, now: float) -> None:
        self.session = None
        if reason == CloseReason.STOPPING or now - self._opened_at > _STABLE_SECONDS:
            self._failures = 0
        # The first retry is immediate. Sessions that keep ending early must not become a tight loop.
        self._not_before = now + self._retry_seconds(self._failures) if self._failures else now
        self._failures += 1
        self._events.append(SessionEnded(reason, message))

    def _fail_attempt(self, reason: str, message: str, now: float) -> None:
        self._attempt = None
        self._failures += 1
        self._not_before = now + self._retry_seconds(self._failures)
        if self.session is None:
            self._events.append(SessionEnded(reason, message))
