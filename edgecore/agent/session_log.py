"""Logs the start and end of sessions. A fault that repeats is logged once."""

import asyncio
import logging

from bus.uplink import Uplink
from kubetether.logs import WarnOnce, printable
from proto.capabilities import Capability, why_missing
from proto.messages import CloseReason
from proto.transport.dialer import SessionEnded, SessionOpened
from proto.transport.session import Session

log = logging.getLogger(__name__)

# After this many protocol errors in a row, a session counts as a recovery only once it has lasted.
_FLAPPING_SESSIONS = 3
_STEADY_SECONDS = 10
_REJOIN = "run `edgecore join` again with a new token"
_RESET = "run `edgecore reset`, and join it under a name of its own"
_NODE_DELETED = f"this node was deleted from the cluster, and its objects are removed; {_REJOIN}"
_REFUSALS: dict[str, str] = {
    CloseReason.NODE_MISSING: f"cloudcore has no Node for this device, which keeps its data; {_REJOIN}",
    CloseReason.DUPLICATE_IDENTITY: f"another device has this identity; on one of the two, {_RESET}",
    CloseReason.WRONG_KEY: f"this Node now belongs to another key, and this device keeps its data; {_RESET}",
}


def heartbeat_refusal(uplink: Uplink) -> str:
    """Empty unless the open session has a faster heartbeat than this device asked for."""
    session = uplink.session
    if session is None or session.terms.heartbeat_seconds >= uplink.offer.heartbeat_seconds:
        return ""
    cause = why_missing(Capability.SLOW_HEARTBEAT, "cloudcore")
    return f"the heartbeat stays at {session.terms.heartbeat_seconds} s, because {cause}"


class SessionLogger:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._purged = False  # since the last session opened
        self._protocol_errors = 0  # sessions in a row that ended with one
        self._warning = WarnOnce(log)
        self._heartbeat_warning = WarnOnce(log)

    def on_session_opened(self, opened: SessionOpened) -> None:
        self._purged = False
        if refusal := heartbeat_refusal(self._uplink):
            self._heartbeat_warning.report(refusal)
        else:
            self._heartbeat_warning.clear("cloudcore grants the slow heartbeat")
        if self._protocol_errors >= _FLAPPING_SESSIONS:
            asyncio.get_running_loop().call_later(_STEADY_SECONDS, self._log_open, opened.session)
        else:
            self._log_open(opened.session)

    def on_session_ended(self, ended: SessionEnded) -> None:
        self._protocol_errors = self._protocol_errors + 1 if ended.reason == CloseReason.BAD_PROTOCOL else 0
        if ended.reason == CloseReason.NODE_DELETED:
            return  # logged by `on_purge_started`
        if self._purged and ended.reason in _REFUSALS:
            return  # these follow every deletion, and their text would say that the data is kept
        if ended.reason in (CloseReason.STOPPING, CloseReason.RESYNC):
            log.info("session closed: %s", printable(ended.message))
        else:
            self._warning.report(
                _REFUSALS.get(ended.reason) or f"no session with cloudcore: {printable(ended.message)}"
            )

    def on_purge_started(self) -> None:
        """The log promises the removal only once a crash can no longer prevent it."""
        self._purged = True
        self._warning.report(_NODE_DELETED)

    def _log_open(self, session: Session) -> None:
        if self._protocol_errors < _FLAPPING_SESSIONS or session is self._uplink.session:
            self._warning.clear("cloudcore answers again")
            log.info("session open")
