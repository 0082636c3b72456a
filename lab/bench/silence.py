"""How long the cluster takes to notice a node that dies without a word, with each heartbeat."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from lab.bench.figures import SECONDS, Figure
from lab.bench.fixture import Fixture
from lab.bench.meters import open_store
from lab.manifests import is_ready
from lab.site import Edge
from lab.waiting import until

_ACK_SECONDS = 1.0  # for the change's ack to pass


def silence(fixture: Fixture) -> Iterator[Figure]:
    edges = [
        fixture.site.add_edge(
            f"{fixture.namespace}-{name}", labels=fixture.node_labels, relay=True, flags=flags
        )
        for name, flags in (("default", []), ("metered", ["--metered"]))
    ]
    fixture.add_policy()
    (name,) = fixture.create(range(1), 0)
    # The worst moment to die is just after a contact.
    written = fixture.write(name, {"text": "the last change"})
    for edge in edges:
        with open_store(edge) as store:
            store.wait_for(written)
    time.sleep(_ACK_SECONDS)

    def seconds_to_notice(edge: Edge) -> float:
        edge.link.stall()
        started = time.monotonic()
        what = f"Node {edge.name} to be not Ready"
        until(lambda: not is_ready(fixture.api.get("Node", edge.name)), what, 600, pause_seconds=0.5)
        return time.monotonic() - started

    with ThreadPoolExecutor(len(edges)) as threads:
        default, metered = threads.map(seconds_to_notice, edges)
    yield Figure("A node that goes silent is no longer Ready after", default, 50, SECONDS, "by default")
    yield Figure("The same with `--metered`", metered, 250, SECONDS, f"{metered - default:.0f} s later")
