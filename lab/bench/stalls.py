"""How long cloudcore's event loop was blocked, and what its replicas lost meanwhile."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

from prometheus_client.parser import text_string_to_metric_families

from lab.bench.node_pool import NodePool
from lab.site import Cloudcore
from lab.waiting import until

MAX_TURN_SECONDS = 0.25

_BUCKETS = "kubetether_event_loop_tick_seconds_bucket"
_ANSWER_SECONDS = 300
_SAMPLE_SECONDS = 12.0  # with a slow list, still shorter than the time between two renewals, so each is seen

Ticks = Counter[tuple[str, float]]  # by clock and upper bound; cumulative, as in Prometheus


class Losses(NamedTuple):
    leases: int  # how often a replica found its member Lease or the leader's expired
    links: int
    sessions: int

    def since(self, before: "Losses") -> "Losses":
        return Losses(*(now - then for now, then in zip(self, before, strict=True)))


def read_losses(replicas: Sequence[Cloudcore]) -> Losses:
    log = "".join(replica.log() for replica in replicas)
    return Losses(
        log.count(" is held again") + log.count("another replica has taken over"),
        log.count("the link to the leader has ended"),
        log.count(" is disconnected: "),
    )


def read_ticks(replicas: Sequence[Cloudcore]) -> Ticks:
    ticks = Ticks()
    for replica in replicas:
        page = until(partial(replica.get, "/metrics"), "the metrics", _ANSWER_SECONDS)
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                if sample.name == _BUCKETS:
                    ticks[sample.labels["clock"], float(sample.labels["le"])] += int(sample.value)
    return ticks


def longest_turn_seconds(ticks: Ticks, clock: str) -> float:
    """The upper bound of the highest bucket in use."""
    total = ticks[clock, math.inf]
    return min(bound for (one, bound), count in ticks.items() if one == clock and count == total)


class RenewalWatcher:
    """Samples the nodes' Leases in the background, for the longest time that one goes without renewal."""

    def __init__(self, pool: NodePool) -> None:
        self.longest_seconds = 0.0
        self._pool = pool
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        self._renewals = self._pool.renewals()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        done = False
        while not done:
            done = self._done.wait(_SAMPLE_SECONDS)
            now, former = time.time(), self._renewals
            self._renewals = until(self._pool.renewals, "the nodes' Leases", _ANSWER_SECONDS)
            gaps = (max(at - former[name], now - at) for name, at in self._renewals.items())
            self.longest_seconds = max(self.longest_seconds, *gaps)
