"""Three replicas share a fleet, and each in turn is stopped or killed, and started again."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from lab.bench.figures import COUNT, SECONDS, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import CpuMeter
from lab.bench.node_pool import NodePool
from lab.site import Cloudcore
from lab.waiting import until, until_equal
from proto.limits import KIB
from proto.names import SHARDS

_TIMEOUT_SECONDS = 120
_REST_SECONDS = 3.0  # lets the writes that one handover causes finish before the next


def handover(fixture: Fixture, node_count: int = 300, objects: int = 20) -> Iterator[Figure]:
    names = fixture.create(range(objects), KIB)
    fixture.add_policy(receipts=False)
    replicas = [fixture.site.cloud, fixture.site.add_replica(), fixture.site.add_replica()]
    with NodePool(fixture) as pool:
        pool.grow_to(node_count)
        pool.wait_stored(objects)
        wait_balanced(fixture, replicas, node_count)
        (nodes,) = pool.node_processes
        bodies = pool.counters().bodies

        def change() -> float:
            return pool.wait_for(fixture.write(names[0], {"text": random_text(KIB)}))

        def each_in_turn(
            end: Callable[[Cloudcore], object], cpu: Counter[str]
        ) -> Iterator[tuple[float, float]]:
            """For each replica: the time until all nodes are in sync without it, and the longest time
            that a node has no session when it returns.
            """
            for replica in replicas:
                others = [other for other in replicas if other is not replica]
                time.sleep(_REST_SECONDS)
                meter = CpuMeter({**pool.processes, "cloudcore": others})
                with meter.running():
                    started = time.monotonic()
                    end(replica)
                    _wait_sessions(others, node_count)
                    seconds = change() - started
                cpu.update(meter.seconds(per=len(replicas)))
                nodes.call("take_longest_absence")
                replica.start()
                wait_balanced(fixture, replicas, node_count)
                yield seconds, nodes.call("take_longest_absence")

        started = time.monotonic()
        alone = f"a change alone: {change() - started:.2f} s"
        stop_cpu, kill_cpu = Counter[str](), Counter[str]()
        stops, kills = (
            list(each_in_turn(Cloudcore.stop, stop_cpu)),
            list(each_in_turn(Cloudcore.kill, kill_cpu)),
        )
        bodies = pool.counters().bodies - bodies - node_count * (1 + len(stops) + len(kills))
    fleet = f"{node_count:,} nodes on three replicas"
    for what, rounds, limit, cpu in (
        ("a graceful stop", stops, 3, stop_cpu),
        ("kill -9", kills, 20, kill_cpu),
    ):
        times = [seconds for seconds, _ in rounds]
        beside = f"worst of {len(times)}, median {statistics.median(times):.2f} s; {alone}"
        yield Figure(
            f"{fleet}: in step after {what} of one", max(times), limit, SECONDS, beside, {what: dict(cpu)}
        )
    absences = [seconds for _, seconds in stops + kills]
    yield Figure(
        "The longest that a node has no session when a replica joins",
        max(absences),
        3,
        SECONDS,
        f"worst of {len(absences)} joins, median {statistics.median(absences):.2f} s",
    )
    yield Figure("Object bodies sent because of it all", bodies, 0, COUNT, "the nodes' own Nodes included")


def _wait_sessions(
    replicas: Sequence[Cloudcore], node_count: int, timeout_seconds: float = _TIMEOUT_SECONDS
) -> None:
    until_equal(
        lambda: sum(replica.metric("kubetether_sessions") for replica in replicas),
        node_count,
        "every node to have a session",
        timeout_seconds,
    )


def wait_balanced(
    fixture: Fixture,
    replicas: Sequence[Cloudcore],
    node_count: int,
    timeout_seconds: float = _TIMEOUT_SECONDS,
) -> None:
    def is_even() -> bool:
        leases = fixture.site.api.list("Lease", "kubetether")
        shards = Counter(
            lease["spec"]["holderIdentity"] for lease in leases if "-shard-" in lease["metadata"]["name"]
        )
        return (
            len(shards) == len(replicas) and min(shards.values()) == SHARDS // len(replicas) and all(shards)
        )

    until(is_even, "the shards to be balanced", timeout_seconds)
    _wait_sessions(replicas, node_count, timeout_seconds)
