"""Lengths of time, as flags take them."""

import re
from datetime import timedelta

from kubetether.errors import UserError

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,6})?)\s*([dhms])\s*")
_MAX_DAYS = 3650


def parse_duration(text: str, flag: str) -> timedelta:
    spelled = text.strip().lower()
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _PART.findall(spelled))
    if _PART.sub("", spelled) or not 1 <= seconds <= _MAX_DAYS * _UNIT_SECONDS["d"]:
        raise UserError(
            f"{flag} {text[:40]!r} is not a duration from 1s to {_MAX_DAYS}d",
            "write it like 90s, 1h30m or 7d",
        )
    return timedelta(seconds=seconds)
