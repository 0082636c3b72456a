"""The cost of ten times as many nodes, and of ten times as many objects on one node."""

import base64
import http.client
import json
import statistics
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from lab import manifests
from lab.bench.figures import TIMES, Figure
from lab.bench.fixture import SET_LABEL, SYNCED, Fixture, random_text
from lab.bench.meters import CpuMeter, Metered, open_store, resident_mebibytes
from lab.bench.node_pool import NodePool
from lab.client import Json
from lab.ports import LOOPBACK
from lab.process import Process
from lab.waiting import LabError, until
from proto.limits import MAX_OBJECTS

_FACTOR = 10
_MAX_RATIO = 12
_NOISE_RATIO = 1.25  # how much two medians of the same work can differ
_OBJECT_BYTES = 256
_CHANGES = 100
_PAUSE_SECONDS = 0.02
_SETTLE_SECONDS = 2.0  # for the policy's status and the nodes' vitals
_UNWATCHED_SECONDS = 35  # cloudcore stops watching a kind 30 s after its last use
_CACHE_SECONDS = 300
_PUTS_PER_TRANSACTION = 128  # etcd's limit


class _SizeResult(NamedTuple):
    title: str
    fill_seconds: float
    fill_cpu: Mapping[str, float]
    added_mebibytes: Mapping[str, float]
    change_seconds: float
    change_cpu: Mapping[str, float]


class _SizeMeter:
    """Measures one size after another. Added memory is relative to the moment of its creation."""

    def __init__(self, fixture: Fixture, processes: Metered, memory_of: Mapping[str, Process]) -> None:
        self._fixture = fixture
        self._processes = processes
        self._memory_of = memory_of
        self._empty = self._resident_mebibytes()

    def measure(
        self, title: str, wait_filled: Callable[[], object], changed: str, wait_for: Callable[[Json], float]
    ) -> _SizeResult:
        filling, changing = CpuMeter(self._processes), CpuMeter(self._processes)
        with filling.running():
            started = time.monotonic()
            self._fixture.add_policy(receipts=False)
            wait_filled()
            fill_seconds = time.monotonic() - started
        time.sleep(_SETTLE_SECONDS)
        added = {name: size - self._empty[name] for name, size in self._resident_mebibytes().items()}
        seconds = []
        with changing.running():
            for _ in range(_CHANGES):
                time.sleep(_PAUSE_SECONDS)
                started = time.monotonic()
                seconds.append(wait_for(self._fixture.write(changed, {"text": random_text(20)})) - started)
        return _SizeResult(
            title, fill_seconds, filling.seconds(), added, statistics.median(seconds), changing.seconds()
        )

    def _resident_mebibytes(self) -> dict[str, float]:
        return {name: resident_mebibytes(process) for name, process in self._memory_of.items()}


def nodes(fixture: Fixture, most: int = 1000, objects: int = 100) -> Iterator[Figure]:
    fixture.create(range(objects), _OBJECT_BYTES)
    (own,) = fixture.create(range(1), _OBJECT_BYTES, "own")
    with NodePool(fixture) as pool:
        meter = _SizeMeter(fixture, pool.processes, {"cloudcore": fixture.site.cloud})

        def measure(count: int) -> _SizeResult:
            pool.grow_to(count)
            node_name = pool.names[0]
            rule = {"apiVersion": "v1", "kind": "ConfigMap", "names": [own]}
            policy = manifests.sync_policy("own", rule, node_labels={"kubernetes.io/hostname": node_name})
            policy["spec"]["receipts"] = False

            def wait_filled() -> None:
                pool.wait_stored(objects)
                fixture.api.create(policy)  # only now, so that until here all nodes hold the same

            return meter.measure(
                f"{count:,} nodes", wait_filled, own, lambda new: pool.wait_for(new, node_name)
            )

        small = measure(most // _FACTOR)
        fixture.api.delete_all("SyncPolicy")
        pool.wait_stored(0)
        large = measure(most)
    yield from _compare("nodes", small, large)


def objects(fixture: Fixture, most: int = MAX_OBJECTS) -> Iterator[Figure]:
    (edge,) = fixture.add_edges(relay=False)
    meter = _SizeMeter(
        fixture, fixture.servers | {"edgecore": edge}, {"cloudcore": fixture.site.cloud, "edgecore": edge}
    )

    def measure(stored: int, count: int) -> _SizeResult:
        config_maps = count - 1  # the edge's own Node is an object too
        _store(fixture, range(stored, config_maps))
        with open_store(edge) as store:
            return meter.measure(
                f"{count:,} objects",
                lambda: fixture.wait_stored(edge, config_maps),
                f"{SYNCED}-0",
                lambda new: store.wait_for(new, 0.0005),
            )

    small = measure(0, most // _FACTOR)
    fixture.api.delete_all("SyncPolicy")
    fixture.wait_stored(edge, 0)
    time.sleep(_UNWATCHED_SECONDS)
    yield from _compare("objects on a node", small, measure(most // _FACTOR - 1, most))


def _store(fixture: Fixture, numbers: range) -> None:
    config_maps = [
        manifests.config_map(f"{SYNCED}-{number}", {"text": random_text(_OBJECT_BYTES)}, {SET_LABEL: SYNCED})
        for number in numbers
    ]
    store_in_etcd(fixture, "ConfigMap", config_maps)


def store_in_etcd(fixture: Fixture, kind: str, bodies: Sequence[Json]) -> None:
    """Puts objects straight into the lab's etcd, which takes seconds where the API server would take minutes.

    cloudcore must not be watching the kind. The objects of a transaction share a resourceVersion, which the API
    server's own writes never do, so a watch that resumed among them would miss the rest.
    """

    def put(body: Json) -> Json:
        body["metadata"] |= {
            "namespace": fixture.namespace,
            "uid": str(uuid.uuid4()),
            "creationTimestamp": now,
        }
        pair = {"key": f"{folder}/{fixture.namespace}/{body['metadata']['name']}", "value": json.dumps(body)}
        return {"requestPut": {part: base64.b64encode(text.encode()).decode() for part, text in pair.items()}}

    group = bodies[0]["apiVersion"].rpartition("/")[0]
    folder = "/".join(filter(None, ("/registry", group, f"{kind.lower()}s")))
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    with closing(http.client.HTTPConnection(LOOPBACK, fixture.site.cluster.etcd.port, timeout=60)) as etcd:
        for start in range(0, len(bodies), _PUTS_PER_TRANSACTION):
            puts = [put(body) for body in bodies[start : start + _PUTS_PER_TRANSACTION]]
            etcd.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
            if not (reply := json.load(etcd.getresponse())).get("succeeded"):
                raise LabError(f"etcd refused the {kind}s: {reply}")
    last = fixture.api.path(kind, bodies[-1]["metadata"]["name"])
    until(
        lambda: fixture.api.request("GET", f"{last}?resourceVersion=0"),
        "the API server's cache to have them all",
        _CACHE_SECONDS,
    )


def _compare(what: str, small: _SizeResult, large: _SizeResult) -> Iterator[Figure]:
    def figure(measure: str, read: Callable[[_SizeResult], float], limit: float, unit: str) -> Figure:
        context = "; ".join(f"{size.title}: {unit.format(read(size))}" for size in (small, large))
        if read(small) <= 0:
            raise LabError(f"{small.title} are too few to compare {measure}: {context}")
        return Figure(f"Ten times the {what}: {measure}", read(large) / read(small), limit, TIMES, context)

    yield figure("time to deliver all", lambda size: size.fill_seconds, _MAX_RATIO, "{:.2f} s")._replace(
        cpu_seconds={f"delivering, {size.title}": size.fill_cpu for size in (small, large)}
    )
    yield figure(
        "time of one change, p50", lambda size: 1000 * size.change_seconds, _NOISE_RATIO, "{:.1f} ms"
    )._replace(cpu_seconds={f"{_CHANGES} changes, {size.title}": size.change_cpu for size in (small, large)})
    for name in small.added_mebibytes:

        def added(size: _SizeResult, name: str = name) -> float:
            return size.added_mebibytes[name]

        yield figure(f"memory added to {name}", added, _MAX_RATIO, "{:.1f} MiB")
