"""A stand-in for a kubelet writes pod statuses to a real edgecore, several times faster than its link drains."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from lab.bench.figures import SECONDS, TIMES, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import bytes_once_quiet, open_store
from lab.client import Client, Json
from lab.site import Edge
from lab.waiting import until, until_equal
from proto.compression import compress

_BITS_PER_SECOND = 64_000
_MESSAGE_CHARS = 4000
_ROUND_SECONDS = 2  # in which each pod gets a new status
_EDIT_GAP_SECONDS = 1
_TIMEOUT_SECONDS = 400


def statuses(fixture: Fixture, pod_count: int = 30, rounds: int = 20) -> Iterator[Figure]:
    edge, link = fixture.add_limited_edge()
    local_api = edge.api.within(fixture.namespace)
    fixture.add_policy()
    (name,) = fixture.create(range(1), 100)
    _write_lease(edge)
    pods = [f"pod-{number}" for number in range(pod_count)]
    for pod in pods:
        fixture.api.create(_pod(pod, edge.name))
    until_equal(lambda: local_api.names("Pod"), set(pods), f"the pods on {edge.name}")
    bytes_once_quiet(link)
    link.bits_per_second = _BITS_PER_SECOND
    _, alone_seconds = _time_edit(fixture, edge, name)

    edits = []
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(_write_statuses, local_api, pods, rounds)
        while not writing.done():
            time.sleep(_EDIT_GAP_SECONDS)
            edits.append(_time_edit(fixture, edge, name))
    stored, acks = zip(*edits, strict=True)
    latest, stopped_at = writing.result()
    needed_seconds = sum(len(compress(text.encode())) for text in latest.values()) * 8 / _BITS_PER_SECOND
    yield Figure(
        f"An edit's receipt, while statuses are written at {needed_seconds / _ROUND_SECONDS:.0f} times 64 kbit/s",
        max(acks),
        10,
        SECONDS,
        f"worst of {len(acks)}, median {statistics.median(acks):.2f} s, "
        f"and {statistics.median(stored):.2f} s to the disk; with no statuses: {alone_seconds:.2f} s",
    )

    def arrived() -> bool:
        pods = fixture.api.list("Pod")
        return latest == {pod["metadata"]["name"]: pod["status"].get("message") for pod in pods}

    until(arrived, "every pod's latest status to reach the API server", _TIMEOUT_SECONDS)
    seconds = time.monotonic() - stopped_at
    yield Figure(
        f"Then the latest status of all {pod_count} pods, against the time that the link needs for them",
        seconds / needed_seconds,
        2,
        TIMES,
        f"{seconds:.1f} s after the last write; one status of each needs {needed_seconds:.1f} s",
    )


def _write_statuses(local_api: Client, pods: list[str], rounds: int) -> tuple[dict[str, str], float]:
    """Returns each pod's last message, and when the last was written."""
    latest = {}
    due_at = time.monotonic()
    for _ in range(rounds):
        for pod in pods:
            due_at += _ROUND_SECONDS / len(pods)
            time.sleep(max(0, due_at - time.monotonic()))
            latest[pod] = random_text(_MESSAGE_CHARS)
            local_api.request(
                "PATCH",
                f"{local_api.path('Pod', pod)}/status",
                {"status": {"phase": "Running", "message": latest[pod]}},
                "application/strategic-merge-patch+json",
            )
    return latest, time.monotonic()


def _time_edit(fixture: Fixture, edge: Edge, name: str) -> tuple[float, float]:
    """From the start of an edit until it is on the edge's disk, and until its ObjectSync shows the ack."""
    started, edited = time.monotonic(), fixture.write(name, {"edit": random_text(10)})
    metadata = edited["metadata"]
    with open_store(edge) as store:
        stored_at = store.wait_for(edited, timeout_seconds=_TIMEOUT_SECONDS)

    def acked_version() -> object:
        receipt = fixture.api.get("ObjectSync", f"{edge.name}.{metadata['uid']}")
        return receipt["status"]["objectResourceVersion"]

    until_equal(acked_version, metadata["resourceVersion"], "the edit's receipt", _TIMEOUT_SECONDS)
    return stored_at - started, time.monotonic() - started


def _write_lease(edge: Edge) -> None:
    """edgecore sends statuses only while a kubelet is alive. This Lease outlasts the scenario."""
    lease = {
        "metadata": {"name": edge.name},
        "spec": {"holderIdentity": edge.name, "leaseDurationSeconds": 600},
    }
    edge.api.request("PUT", edge.api.path("Lease", edge.name, "kube-node-lease"), lease)


def _pod(name: str, node: str) -> Json:
    spec = {
        "nodeName": node,
        "automountServiceAccountToken": False,
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "main", "image": "shop/till"}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
