"""Each node's traffic and delivery lag for each minute of the last four hours, in memory at 8 bytes a minute."""

import math
from array import array
from collections.abc import Container

from cloudcore.controllers.nodes.vitals import Vitals
from proto.json_struct import Json

MINUTES = 240

_NO_SAMPLE = array("f", [math.nan])


class _Series:
    """The arrays end with the minute of `written_at`. NaN is a minute of which nothing is known."""

    __slots__ = ("bytes", "lag", "month", "month_bytes", "written_at")

    def __init__(self, vitals: Vitals) -> None:
        self.bytes, self.lag = _NO_SAMPLE * MINUTES, _NO_SAMPLE * MINUTES
        self.written_at, self.month, self.month_bytes = _traffic_counter(vitals)


def _traffic_counter(vitals: Vitals) -> tuple[int, str, int]:
    return vitals.written_at, vitals.day[:7], vitals.ip_bytes_this_month.total


def _shifted(values: "array[float]", minutes: int) -> "array[float]":
    minutes = max(0, min(minutes, MINUTES))
    return values[minutes:] + _NO_SAMPLE * minutes


class NodeHistory:
    """Keyed by the Node's UID, so that a new Node does not inherit the history of an old one of its name."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def add_sample(self, uid: str, vitals: Vitals) -> None:
        series = self._series.get(uid)
        if series is None:
            series = self._series[uid] = _Series(vitals)
        elif vitals.written_at <= series.written_at:
            return
        else:
            start, end = series.written_at, vitals.written_at
            if passed := end // 60 - start // 60:
                series.bytes, series.lag = _shifted(series.bytes, passed), _shifted(series.lag, passed)
            before = series.month_bytes if series.month == vitals.day[:7] else 0
            per_second = max(0, vitals.ip_bytes_this_month.total - before) / (end - start)
            # After a long gap, the bytes belong to the reconnection and not to the gap.
            if passed > 2:
                per_second, start, end = per_second * (end - start), end, end + 1
            last = vitals.written_at // 60
            for back in range(last - start // 60 + 1):
                minute = (last - back) * 60
                spent = per_second * (min(end, minute + 60) - max(start, minute))
                series.bytes[-1 - back] = _or_zero(series.bytes[-1 - back]) + spent
            series.written_at, series.month, series.month_bytes = _traffic_counter(vitals)
        if vitals.connected:
            series.lag[-1] = max(_or_zero(series.lag[-1]), vitals.lag_seconds)

    def keep_only(self, uids: Container[str]) -> None:
        self._series = {uid: series for uid, series in self._series.items() if uid in uids}

    def plot(self, uid: str, now: float) -> Json:
        """Both lists end with the minute that starts at `end`, and start with their first known value."""
        series, minute = self._series.get(uid), int(now) // 60

        def listed(values: "array[float]", passed: int) -> list[float | None]:
            shown = [round(value, 3) if math.isfinite(value) else None for value in _shifted(values, passed)]
            return shown[next((at for at, value in enumerate(shown) if value is not None), MINUTES) :]

        if series is None:
            return {"end": minute * 60, "bytes": [], "lag": []}
        passed = minute - series.written_at // 60
        return {"end": minute * 60, "bytes": listed(series.bytes, passed), "lag": listed(series.lag, passed)}


def _or_zero(value: float) -> float:
    return 0.0 if math.isnan(value) else value
