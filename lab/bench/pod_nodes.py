"""What the scenarios with real pods share: an edge node with a kubelet, and a pod on it."""

import time
from collections.abc import Sequence
from typing import Any

from lab.site import Site
from lab.waiting import LabError, until
from lab.world.edge_node import EdgeNode, add_edge_node
from lab.world.world import World

EDGE, DIRECT = "edge", "direct"

_POLL_SECONDS = 0.02


def add_pod_node(world: World, site: Site, name: str, flags: Sequence[str] = ()) -> EdgeNode:
    edge = add_edge_node(site, world, name, flags=flags)
    edge.start_kubelet()
    edge.start_proxy()
    edge.wait_schedulable()
    return edge


def seconds_to_run(world: World, name: str, node: str) -> float:
    spec = {
        "nodeSelector": {"kubernetes.io/hostname": node},
        "containers": [{"name": "web", "image": world.busybox_image}],
    }

    def status() -> Any:
        return world.api.get("Pod", name)["status"]

    started = time.monotonic()
    world.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    try:
        until(lambda: status()["phase"] == "Running", f"pod {name} to run", pause_seconds=_POLL_SECONDS)
    except LabError as error:
        raise LabError(f"{error}; its status is {status()}") from None
    return time.monotonic() - started
