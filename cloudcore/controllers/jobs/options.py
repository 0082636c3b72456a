"""The spec fields and annotations that all job kinds share."""

import re
from datetime import datetime
from fractions import Fraction
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec

from cloudcore.controllers.annotations import KEEP_ANNOTATION, PAUSE_ANNOTATION, WINDOW_ANNOTATION
from proto.selectors import Selector

_DECIMAL = re.compile(r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")
_CLOCK = r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"
_WINDOW = re.compile(rf"{_CLOCK}\s*-\s*{_CLOCK}(?:\s+([A-Za-z0-9_+/-]{{1,64}}))?")


class InvalidJob(Exception):
    """The job cannot start. The message gives the cause, and names the field if one is at fault."""


class JobOptions(msgspec.Struct, frozen=True):
    """Exactly one of `node_names` and `selector` is set."""

    node_names: tuple[str, ...]
    selector: dict[str, Any] | None
    concurrency: int
    tolerance: str
    timeout_seconds: int
    stages: int = 1

    def tolerates(self, failed: int, total: int) -> bool:
        return is_tolerated(self.tolerance, failed, total)


def is_tolerated(tolerance: str, failed: int, total: int) -> bool:
    return failed <= total * Fraction(tolerance)


def read_tolerance(fields: dict[str, Any], default: str) -> str:
    tolerance = str(fields.get("failureTolerate") or default).strip()
    if not _DECIMAL.fullmatch(tolerance):
        raise InvalidJob(f'failureTolerate is {tolerance[:40]!r}, and not a decimal such as "0.1"')
    return tolerance


def read_count(fields: dict[str, Any], name: str, default: int) -> int:
    """Zero means the default, as it does to a Go client."""
    count = int(fields.get(name) or default)
    if count < 0:
        raise InvalidJob(f"{name} is {count}, and cannot be negative")
    return count


def read_options(fields: dict[str, Any], *, tolerance: str, timeout_seconds: int) -> JobOptions:
    names, selector = tuple(dict.fromkeys(fields.get("nodeNames") or ())), fields.get("labelSelector")
    if bool(names) == (selector is not None):
        raise InvalidJob(
            f"give exactly one of nodeNames and labelSelector, not {'both' if names else 'neither'}"
        )
    try:
        Selector.from_spec(selector or {})
    except ValueError as error:
        raise InvalidJob(f"labelSelector: {error}") from None
    tolerance = read_tolerance(fields, tolerance)
    concurrency = read_count(fields, "concurrency", 1)
    return JobOptions(
        names, selector, concurrency, tolerance, read_count(fields, "timeoutSeconds", timeout_seconds)
    )


class Window(NamedTuple):
    """The hours in which nodes may start, as minutes since midnight. A window may span midnight."""

    text: str
    opens: int
    closes: int
    zone: ZoneInfo

    def is_open(self, now: float) -> bool:
        local = datetime.fromtimestamp(now, self.zone)
        minute = local.hour * 60 + local.minute
        if self.opens < self.closes:
            return self.opens <= minute < self.closes
        return minute >= self.opens or minute < self.closes


def read_window(annotations: dict[str, str]) -> Window | None:
    if WINDOW_ANNOTATION not in annotations:
        return None
    return parse_window(annotations[WINDOW_ANNOTATION], f"the annotation {WINDOW_ANNOTATION}")


def parse_window(text: str, where: str) -> Window:
    text = text.strip()
    wrong = f"{where} is {text[:100]!r}"
    match = _WINDOW.fullmatch(text)
    if match is None:
        raise InvalidJob(f'{wrong}, and not of the form "01:00-05:00 Europe/Berlin"')
    opens, closes = int(match[1]) * 60 + int(match[2]), int(match[3]) * 60 + int(match[4])
    if opens == closes:
        raise InvalidJob(f"{wrong}, whose start and end are the same")
    try:
        return Window(text, opens, closes, ZoneInfo(match[5] or "UTC"))
    except (KeyError, ValueError, OSError):
        raise InvalidJob(f"{wrong}, whose time zone is unknown") from None


def is_continuous(annotations: dict[str, str]) -> bool:
    return annotations.get(KEEP_ANNOTATION, "").strip().lower() == "true"


def is_paused(annotations: dict[str, str]) -> bool:
    """Any value but "false" pauses, since a misspelt one must not let commands run."""
    return annotations.get(PAUSE_ANNOTATION, "false").strip().lower() != "false"


def check_annotations(annotations: dict[str, str]) -> None:
    read_window(annotations)
    if (keep := annotations.get(KEEP_ANNOTATION, "false")).strip().lower() not in ("true", "false"):
        raise InvalidJob(f'the annotation {KEEP_ANNOTATION} is {keep[:40]!r}, and not "true" or "false"')
