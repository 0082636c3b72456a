"""Real pods on an edge node, beside a node whose kubelet is wired straight to the API server.

A World starts only in private namespaces, so `run_isolated` runs this module again inside them.
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from lab import namespaces
from lab.bench import image_bytes, kubectl, readings, real_layers
from lab.bench.figures import Figure, against_direct
from lab.bench.pod_dns import lookups
from lab.bench.pod_idle import idle
from lab.bench.pod_mount import mounted_files
from lab.bench.pod_nodes import DIRECT, EDGE, seconds_to_run
from lab.bench.pod_shop import example
from lab.bench.pod_top import top
from lab.process import Process
from lab.waiting import LabError, until
from lab.world.shop import Shop
from lab.world.world import fetch_programs

_FIGURES_FILE = "figures.json"
_SPARE_SECONDS = 900


def run_isolated(name: str, folder: Path, idle_seconds: float) -> list[Figure]:
    fetch_programs()
    if name == "image-bytes":
        for software, reason in real_layers.prepare().items():
            print(f"Skipping the rows of {software} in {name}: {reason}", file=sys.stderr)
    script = "import sys; from lab.bench.pods import run_inside; run_inside(*sys.argv[1:])"
    with (
        namespaces.isolated([sys.executable, "-c", script, name, folder, str(idle_seconds)]) as command,
        Process(command, folder / "bench.log") as inside,
    ):
        if inside.wait_for_exit(idle_seconds + _SPARE_SECONDS):
            raise LabError(inside.log()[-2000:])
    return [Figure(*fields) for fields in json.loads((folder / _FIGURES_FILE).read_text())]


def run_inside(name: str, folder_name: str, idle_seconds: str) -> None:
    folder = Path(folder_name)
    scenarios: dict[str, Callable[[Shop], Iterator[Figure]]] = {
        "pod-start": start,
        "pod-idle": partial(idle, window_seconds=float(idle_seconds)),
        "pod-mount": mounted_files,
        "pod-dns": lookups,
        "pod-shop": example,
        "pod-top": top,
        "image-bytes": image_bytes.updates,
        "kubectl": kubectl.kubectl,
        "readings": readings.readings,
    }
    flags = kubectl.CLOUDCORE_FLAGS if name == "kubectl" else ()
    values = readings.CHART_VALUES if name == "readings" else None
    with Shop(folder, cloudcore_flags=flags, chart_values=values) as shop:
        figures = list(scenarios[name](shop))
    (folder / _FIGURES_FILE).write_text(json.dumps(figures))


def start(shop: Shop, rounds: int = 21) -> Iterator[Figure]:
    shop.add_devices(EDGE)
    shop.world.add_machine(DIRECT)
    samples: dict[str, list[float]] = {EDGE: [], DIRECT: []}
    for number in range(1 + rounds):
        for node, seconds in samples.items():
            # The kubelet polls its containers once a second, and the rounds must not synchronize with that period.
            time.sleep(random.random())
            seconds.append(seconds_to_run(shop, f"{node}-{number}", node))
            _remove(shop, f"{node}-{number}")
    # The first round pulls the images.
    ours, direct = samples[EDGE][1:], samples[DIRECT][1:]
    measure = "A pod's creation to Running, against a kubelet wired straight to the API server"
    yield against_direct(measure, ours, direct, 1.25)


def _remove(shop: Shop, name: str) -> None:
    shop.api.delete("Pod", name)
    until(lambda: shop.api.find("Pod", name) is None, f"pod {name} to go")
