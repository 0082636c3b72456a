"""A replica's memory for a fleet with receipts, when it is alone and when it is one of three."""

import time
from collections.abc import Iterator

from cloudcore.controllers.objectsync.resource import new_object_sync
from lab.bench.figures import MEBIBYTES, SECONDS, TIMES, Figure
from lab.bench.fixture import Fixture
from lab.bench.growth import store_in_etcd
from lab.bench.handover import wait_balanced
from lab.bench.meters import resident_mebibytes
from lab.bench.node_pool import NodePool
from lab.bench.stalls import MAX_TURN_SECONDS, longest_turn_seconds, read_ticks
from lab.client import Json
from lab.site import Cloudcore
from lab.waiting import until_equal
from proto.items import Key

_OBJECT_BYTES = 256
_TIMEOUT_SECONDS = 600
# A third, and what every replica holds: the Nodes, the objects, and the buffers of a list.
_MAX_SHARE = 0.5


def shard_memory(fixture: Fixture, node_count: int = 1000, objects: int = 50) -> Iterator[Figure]:
    site = fixture.site
    empty = resident_mebibytes(site.cloud)
    fixture.create(range(objects), _OBJECT_BYTES)
    fixture.add_policy(receipts=False)
    with NodePool(fixture) as pool:
        pool.grow_to(node_count)
        pool.wait_stored(objects)
        site.cloud.stop()
        fixture.api.patch("SyncPolicy", "bench", {"spec": {"receipts": True}})
        config_maps = [one for one in fixture.api.list("ConfigMap") if one["metadata"].get("labels")]
        store_in_etcd(
            fixture, "ObjectSync", [_receipt(node, one) for node in pool.names for one in config_maps]
        )

        def added(replicas: list[Cloudcore]) -> list[float]:
            replicas[-1].start(wait=False)
            replicas[-1].wait_ready(_TIMEOUT_SECONDS)
            wait_balanced(fixture, replicas, node_count, _TIMEOUT_SECONDS)
            _wait_settled(fixture, replicas, node_count)
            return [resident_mebibytes(replica) - empty for replica in replicas]

        replicas = [site.cloud]
        (alone,) = added(replicas)
        for _ in range(2):
            replicas.append(site.add_replica(start=False))
            first, *_, third = added(replicas)
        ticks = read_ticks(replicas)
    fleet = f"{node_count:,} nodes of {objects} objects with receipts"
    yield Figure(f"One replica, above empty, with {fleet}", alone, None, MEBIBYTES, f"empty: {empty:.1f} MiB")
    yield Figure(
        "The third of three replicas, compared with that",
        third / alone,
        _MAX_SHARE,
        TIMES,
        f"{third:.1f} MiB above empty; the first, which once served all: {first:.1f} MiB",
    )
    yield Figure(
        "The longest turn of the loop, at most, in those starts and handovers",
        longest_turn_seconds(ticks, "wall"),
        MAX_TURN_SECONDS,
        SECONDS,
        f"in CPU time: {longest_turn_seconds(ticks, 'cpu'):g} s",
    )


def _receipt(node: str, config_map: Json) -> Json:
    """As cloudcore would have written it, which it would take many minutes to do."""
    metadata = config_map["metadata"]
    key = Key("v1/ConfigMap", metadata["namespace"], metadata["name"])
    receipt = new_object_sync(node, key, metadata["uid"], receipt=True)
    receipt["metadata"]["generation"] = 1
    return receipt | {"status": {"objectResourceVersion": metadata["resourceVersion"]}}


def _wait_settled(fixture: Fixture, replicas: list[Cloudcore], node_count: int) -> None:
    time.sleep(10)  # for the lists that follow a handover
    until_equal(
        lambda: (
            fixture.api.get("SyncPolicy", "bench")["status"]["nodesInSync"],
            sum(replica.metric("kubetether_receipt_backlog") for replica in replicas),
        ),
        (node_count, 0),
        "the nodes to be in sync, and the receipts to be checked",
        _TIMEOUT_SECONDS,
    )
