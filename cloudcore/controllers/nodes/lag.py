"""The histogram of delivery lag. It has plain numbers, because a Histogram takes two locks for each acked key."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import REGISTRY
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_BOUNDS_SECONDS = (0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0, 86400.0, math.inf)


class LagHistogram(Collector):
    def __init__(self) -> None:
        self._counts = [0] * len(_BOUNDS_SECONDS)
        self._sum_seconds = 0.0

    def observe(self, seconds: float) -> None:
        """A negative time, after the clock was set back, counts as 0."""
        self._counts[bisect_left(_BOUNDS_SECONDS, seconds)] += 1
        if seconds > 0:
            self._sum_seconds += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bounds = map(floatToGoString, _BOUNDS_SECONDS)
        yield HistogramMetricFamily(
            "kubetether_delivery_lag_seconds",
            "From a change reaching cloudcore to a node's ack of it.",
            buckets=list(zip(bounds, accumulate(self._counts), strict=True)),
            sum_value=self._sum_seconds,
        )


LAG = LagHistogram()
REGISTRY.register(LAG)
