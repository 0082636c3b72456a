"""Counts the bytes of each edge node's link, in both directions."""

import time
from collections.abc import Callable, Container

from proto.names import node_id
from proto.traffic import Reading, TrafficAccount
from proto.transport.session import Session

_NOTHING = Reading(0, {})


class TrafficMeter:
    def __init__(self, kinds: Container[str]) -> None:
        self._kinds = kinds
        self._accounts: dict[str, TrafficAccount] = {}  # by node id

    def account(self, known_id: str) -> TrafficAccount:
        if (account := self._accounts.get(known_id)) is None:
            account = self._accounts[known_id] = TrafficAccount(self._kinds)
        return account

    def follow(self, known_id: str, session: Session) -> None:
        """The node's frames belong to this session from now on."""
        account = self.account(known_id)
        account.on_session()
        session.on_message = account.on_message

    def take(self, node: str, *, final: bool) -> Reading:
        """The bytes since the last call for this node. `final` means that it has no session."""
        account = self._accounts.get(node_id(node))
        return account.take(time.monotonic(), final=final) if account else _NOTHING

    def set_alarm(self, node: str, after_bytes: float, alarm: Callable[[], None]) -> None:
        self.account(node_id(node)).set_alarm(after_bytes, alarm)

    def forget(self, node: str) -> None:
        self._accounts.pop(node_id(node), None)
