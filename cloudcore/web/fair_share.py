"""Shares a limited number of open requests out by user.

One user may have them all while nobody else asks. At the limit, a new request ends the newest request of the user
who has the most, if that user has at least two more than the caller.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cloudcore.trust.refusals import RequestRefused


class FairShare:
    """Each group, such as the logs of one node, has a limit of its own."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._users: dict[str, dict[asyncio.Task[None], str]] = {}  # by group, then by request, oldest first

    @contextmanager
    def hold(self, request: asyncio.Task[None], user: str, what: str, group: str = "") -> Iterator[None]:
        """`what` follows the limit in a refusal, such as "views are open"."""
        users = self._users.setdefault(group, {})
        if len(users) >= self._limit:
            counts = Counter(users.values())
            [(top_user, most)] = counts.most_common(1)
            if most < counts[user] + 2:
                raise RequestRefused(
                    429, "Busy", f"{self._limit} {what} already", "end one of them, then try again"
                )
            newest = next(task for task in reversed(users) if users[task] == top_user)
            del users[newest]
            newest.cancel()
        users[request] = user
        try:
            yield
        finally:
            if users.pop(request, None) is not None and not users:
                del self._users[group]

    def cancel_all(self) -> None:
        for users in self._users.values():
            for request in users:
                request.cancel()
