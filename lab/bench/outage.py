"""How long real edgecores take to catch up once an outage ends. Back-off is jittered, so there are several."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from lab.bench.figures import SECONDS, Figure
from lab.bench.meters import bytes_once_quiet, open_disk
from lab.bench.plot import Plot, random_text
from lab.client import Json
from lab.relay import Relay
from lab.site import Edge
from proto.limits import KIB


def outage(plot: Plot, edge_count: int = 5, outage_seconds: float = 20) -> Iterator[Figure]:
    edges = plot.add_edges(edge_count)
    plot.add_policy()
    (name,) = plot.create(range(1), 4 * KIB)
    for edge in edges:
        plot.wait_held(edge, 1)
    for how, begin in (("refused", Relay.refuse), ("silently stalled", Relay.stall)):
        bytes_once_quiet(edges[-1].link)
        started = time.monotonic()
        healthy_seconds = max(_arrivals(edges, plot.write(name, {"text": random_text(4 * KIB)}))) - started
        bytes_once_quiet(edges[-1].link)
        for edge in edges:
            begin(edge.link)
        missed = plot.write(name, {"text": random_text(4 * KIB)})
        time.sleep(outage_seconds)
        ended = time.monotonic()
        for edge in edges:
            edge.link.mend()
        delays = [arrival - ended for arrival in _arrivals(edges, missed)]
        context = (
            f"worst of {edge_count} edges, median {statistics.median(delays):.2f} s; "
            f"with no outage: {healthy_seconds:.2f} s"
        )
        yield Figure(
            f"Back in step after a {outage_seconds:g} s outage, {how}", max(delays), 5, SECONDS, context
        )


def _arrivals(edges: list[Edge], config_map: Json) -> list[float]:
    def arrival(edge: Edge) -> float:
        with open_disk(edge) as disk:
            return disk.wait_for(config_map)

    with ThreadPoolExecutor(len(edges)) as threads:
        return list(threads.map(arrival, edges))
