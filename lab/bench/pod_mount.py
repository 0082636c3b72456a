"""The time until an edited ConfigMap is in the pods' mounted files, on an edge node and on a direct one."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab import manifests
from lab.bench.figures import BYTES, SECONDS, Figure, spread
from lab.bench.meters import bytes_once_quiet, open_store
from lab.bench.pod_nodes import DIRECT, EDGE, SETTLE_SECONDS
from lab.waiting import until
from lab.world.device import Device
from lab.world.machine import Machine
from lab.world.shop import Shop

_PODS = 10
_POLL_SECONDS = 0.005
_MAX_PAUSE_SECONDS = 4  # so that some edits meet the syncs of the edit before, and some an idle kubelet
_TIMEOUT_SECONDS = 180


def mounted_files(shop: Shop, rounds: int = 21) -> Iterator[Figure]:
    (edge,) = shop.add_devices(EDGE)
    edge_files = _start_pods(shop, edge.machine)
    direct_files = _start_pods(shop, shop.world.add_machine(DIRECT))
    ours: list[float] = []
    with open_store(edge) as store:
        for number in range(rounds):
            time.sleep(random.uniform(0, _MAX_PAUSE_SECONDS))
            written = shop.api.patch("ConfigMap", EDGE, {"data": {"text": str(number)}})
            ours += _seconds_to_show(edge_files, str(number), store.wait_for(written, _POLL_SECONDS))
    shop.api.patch("ConfigMap", DIRECT, {"data": {"text": "edited"}})
    direct = _seconds_to_show(direct_files, "edited", time.monotonic())
    yield Figure(
        "A ConfigMap from the edge's disk to a pod's mounted file, at the latest",
        max(ours),
        5,
        SECONDS,
        f"median of {rounds} edits in {_PODS} pods: {spread(ours)}; direct, from the API write: {spread(direct)}",
    )
    yield _bytes_of_an_edit(shop, edge)
    yield _after_a_restart(shop, edge, edge_files)


def _bytes_of_an_edit(shop: Shop, edge: Device, rounds: int = 5) -> Figure:
    unmounted = shop.api.create(manifests.config_map("unmounted", {"text": "first"}))
    shop.api.create(manifests.pin(EDGE, unmounted))
    time.sleep(SETTLE_SECONDS)
    counts: dict[str, list[int]] = {EDGE: [], "unmounted": []}
    for number in range(rounds):
        for name, samples in counts.items():
            before = bytes_once_quiet(edge.machine.link)
            shop.api.patch("ConfigMap", name, {"data": {"text": f"counted {number}"}})
            time.sleep(_MAX_PAUSE_SECONDS)
            samples.append(bytes_once_quiet(edge.machine.link) - before)
    ours, baseline = (statistics.median(samples) for samples in counts.values())
    context = f"median of {rounds}; of a ConfigMap that no pod mounts: {BYTES.format(baseline)}"
    return Figure("Such an edit, in IP bytes", ours, None, BYTES, context)


def _after_a_restart(shop: Shop, edge: Device, files: Sequence[Path]) -> Figure:
    edge.kill()
    killed_at = time.monotonic()
    written = shop.api.patch("ConfigMap", EDGE, {"data": {"text": "restarted"}})
    edge.start()
    down_seconds = time.monotonic() - killed_at
    with open_store(edge) as store:
        seconds = _seconds_to_show(files, "restarted", store.wait_for(written, _POLL_SECONDS))
    measure = "From the disk to the files, for an edit that arrives as edgecore starts after kill -9"
    return Figure(measure, max(seconds), None, SECONDS, f"edgecore was down for {down_seconds:.1f} s")


def _start_pods(shop: Shop, machine: Machine) -> list[Path]:
    """They mount a ConfigMap that is named after the node. Returns the file in each pod's volume."""
    shop.api.create(manifests.config_map(machine.name, {"text": "first"}))
    uids = {}
    for name in (f"{machine.name}-{number}" for number in range(_PODS)):
        pod = shop.pod(name, machine.name, volumes=[{"name": "files", "configMap": {"name": machine.name}}])
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "files", "mountPath": "/files"}]
        uids[name] = shop.api.create(pod)["metadata"]["uid"]
    for name in uids:
        shop.wait_pod_ready(name)
    pods = machine.folder / "lib/kubelet/pods"
    return [pods / uid / "volumes/kubernetes.io~configmap/files/text" for uid in uids.values()]


def _seconds_to_show(files: Sequence[Path], text: str, started: float) -> list[float]:
    seconds: dict[Path, float] = {}

    def all_show_it() -> bool:
        for file in files:
            if file not in seconds and file.read_text() == text:
                seconds[file] = time.monotonic() - started
        return len(seconds) == len(files)

    until(all_show_it, f"{text!r} in every pod's file", _TIMEOUT_SECONDS, pause_seconds=_POLL_SECONDS)
    return list(seconds.values())
