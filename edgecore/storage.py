"""What the agent and its workers need of a store. `edgecore.store.Store` is the real one."""

from collections.abc import Callable
from typing import Protocol

from proto.changes import Changes, Holdings
from proto.items import Key


class Storage(Holdings, Protocol):
    on_corrupt: Callable[[], None]

    @property
    def id(self) -> str: ...
    def report(self, key: Key) -> bytes | None: ...
    async def commit(self, changes: Changes) -> None: ...
    async def recover(self) -> None: ...
    def check(self) -> None: ...
