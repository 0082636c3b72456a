"""Waits out a registry's 429 or 503, for as long as its Retry-After says and up to a limit."""

import asyncio
import calendar
import email.utils
import logging
import random
from collections.abc import Mapping

from bus.registry.errors import ImageError
from kubetether.backoff import backoff_seconds

log = logging.getLogger(__name__)

THROTTLING_STATUSES = (429, 503)

_MAX_WAIT_SECONDS = 600  # in all, for one pull
_MAX_RETRIES_WITHOUT_RETRY_AFTER = 5
# Added to each wait, so that no retry is early and the nodes behind one address do not all retry at once.
_JITTER = 0.1


class Throttled(ImageError):
    def __init__(self, cause: str, headers: Mapping[str, str]) -> None:
        super().__init__(cause)
        self.retry_after_seconds = _retry_after_seconds(headers)


class StillThrottled(ImageError):
    """The pull has given up waiting."""


class WaitBudget:
    """The total time that the requests of one pull may wait for a throttling registry."""

    def __init__(self) -> None:
        self._left_seconds: float = _MAX_WAIT_SECONDS

    async def wait(self, throttled: Throttled, earlier_tries: int) -> None:
        """Returns when the request may be sent again. Raises StillThrottled if it should not be."""
        seconds = throttled.retry_after_seconds
        if seconds is None:
            if earlier_tries >= _MAX_RETRIES_WITHOUT_RETRY_AFTER:
                raise StillThrottled(f"{throttled}, {earlier_tries + 1} times in a row")
            seconds = backoff_seconds(earlier_tries + 1, 1, _MAX_WAIT_SECONDS, jitter=0)
        seconds = max(seconds, 1)
        if seconds > self._left_seconds:
            raise StillThrottled(
                f"{throttled}; the next try is due in {seconds:g} s, "
                f"and a pull waits at most {_MAX_WAIT_SECONDS} s in all"
            )
        self._left_seconds -= seconds
        log.info("%s; trying again in %g s", throttled, seconds)
        await asyncio.sleep(seconds * random.uniform(1, 1 + _JITTER))


def _retry_after_seconds(headers: Mapping[str, str]) -> float | None:
    """A date counts from the answer's own Date, since the machine's clock may be wrong."""
    text = headers.get("Retry-After", "").strip()
    if text.isascii() and text.isdecimal():
        return float(text)
    then, now = _timestamp(text), _timestamp(headers.get("Date", ""))
    return None if then is None or now is None else then - now


def _timestamp(text: str) -> int | None:
    try:
        return calendar.timegm(email.utils.parsedate_to_datetime(text).utctimetuple())
    except (ValueError, OverflowError):
        return None
