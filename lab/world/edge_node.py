"""A device that runs pods: edgecore on a World's machine, with a stock kubelet and kube-proxy on its local API.

The machine can call only the broker, the registry and the join port, as one behind a strict firewall.
"""

import http.client
from collections.abc import Sequence
from pathlib import Path

from lab.client import Client
from lab.manifests import condition
from lab.ports import LOOPBACK, is_listening
from lab.site import EDGECORE, Edge, Site
from lab.waiting import until_equal
from lab.world.network import MachineLink
from lab.world.world import World

# Fixed, since the kubelet reads its kubeconfig once, and outside the ports that a machine forwards.
_LOCAL_API_PORT = 10550


class _ClientInside(Client):
    def __init__(self, kubeconfig: Path, kinds_from: Client, link: MachineLink) -> None:
        super().__init__(kubeconfig, kinds_from=kinds_from)
        self._link = link

    def _connection(self) -> http.client.HTTPSConnection:
        connection = super()._connection()
        if connection.sock is None:
            with self._link.inside():
                connection.connect()
        return connection


class EdgeNode(Edge):
    """Made by `add_edge_node`. `api` works from outside the machine, also while `machine.link` is cut."""

    def __init__(
        self, site: Site, world: World, name: str, *, relay: bool, flags: Sequence[str] = ()
    ) -> None:
        self.machine = machine = world.add_bare_machine(name)
        counted = site.add_relay() if relay else None
        machine.link.limit([(counted or site.broker).port, world.registry.port, site.cloud.port])
        flags = [
            f"--listen={LOOPBACK}:{_LOCAL_API_PORT}",
            f"--cri-endpoint={machine.containerd.endpoint}",
            f"--pod-logs-dir={machine.folder / 'log' / 'pods'}",
            # The lab's disk is not the device's, and may be nearly full.
            "--max-used-percent=100",
            *flags,
        ]
        super().__init__(site, name, counted, flags)
        self._program = [*machine.link.enter, *EDGECORE]
        machine.adopt(self)

    def is_ready(self) -> bool:
        # At a fixed port, the kubeconfig is not written again.
        with self.machine.link.inside():
            return is_listening(_LOCAL_API_PORT) and self.kubeconfig.exists()

    def start_kubelet(self, configuration: str = "") -> None:
        """Starts it with what `edgecore kubelet-config` prints, and `configuration` merged over it. Does not wait."""
        self.machine.start_kubelet(self.kubeconfig, self.edgecore("kubelet-config").stdout, configuration)

    def start_proxy(self) -> None:
        self.machine.start_proxy(self.kubeconfig)

    def wait_schedulable(self) -> None:
        """Waits until the cloud's Node has the kubelet's own Ready condition, and no taint."""

        def state() -> object:
            node = self._site.api.get("Node", self.name)
            return condition(node, "Ready").get("reason"), node["spec"].get("taints", [])

        until_equal(state, ("KubeletReady", []), f"Node {self.name} to take pods")

    def _client(self) -> Client:
        return _ClientInside(self.kubeconfig, self._site.cluster.api, self.machine.link)


def add_edge_node(
    site: Site, world: World, name: str, *, relay: bool = False, flags: Sequence[str] = ()
) -> EdgeNode:
    """Joins from a new machine and waits for the first sync. With `relay`, its `link` counts bytes."""
    node = site.own(EdgeNode(site, world, name, relay=relay, flags=flags))
    node.join()
    node.start()
    node.wait_synced()
    return node
