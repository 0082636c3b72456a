"""The setting in which features are judged: a cluster, cloudcore under the chart's account, and devices with pods.

kube-apiserver <-> cloudcore <-> broker      registry
                                   ^            ^
                    devices behind NAT, which cannot reach each other
"""

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

from lab.chart_account import chart_account
from lab.client import Json
from lab.manifests import is_ready
from lab.ports import LOOPBACK
from lab.servers.cluster import kubectl
from lab.site import Installation, Site
from lab.waiting import LabError, until
from lab.world.device import Device, DeviceSpec
from lab.world.network import connect_site
from lab.world.world import World

_DEVICES_AT_ONCE = 8


class Shop:
    """`replicas` counts `site.cloud` too. `chart_values` decide only cloudcore's rights, and none of its flags.

    With `serves_images`, cloudcore may read the world's registry for devices that have `images_over_link`.
    `world.add_machine` adds a node that is wired straight to the API server, as a baseline.
    """

    def __init__(
        self,
        folder: Path,
        *,
        apiserver_flags: Sequence[str] = (),
        controller_flags: Sequence[str] = (),
        cloudcore_flags: Sequence[str] = (),
        chart_values: Json | None = None,
        replicas: int = 1,
        serves_images: bool = False,
    ) -> None:
        self.folder = folder
        self.world = World(
            folder / "world", apiserver_flags=apiserver_flags, controller_flags=controller_flags
        )
        self.devices: dict[str, Device] = {}
        # The port is on, as in the chart. Each replica picks its own, since they share an address.
        self._cloudcore_flags = [f"--kubelet-listen={LOOPBACK}:0", *cloudcore_flags]
        self._chart_values = chart_values
        self._replicas = replicas
        self._serves_images = serves_images

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            cluster = stack.enter_context(self.world).cluster
            if self._serves_images:
                self._cloudcore_flags.append(f"--image-registry=http://{self.world.registry.address}")
            installation = Installation(cluster)
            self._account = stack.enter_context(ExitStack())
            kubeconfig = self._account.enter_context(chart_account(cluster, self._chart_values))
            self.site = stack.enter_context(
                Site(
                    installation,
                    self.folder / "site",
                    kubeconfig=kubeconfig,
                    cloudcore_flags=self._cloudcore_flags,
                )
            )
            self.api = self.site.api
            for _ in range(self._replicas - 1):
                self.site.add_replica()
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # The site looks for internal errors in its logs only if nothing else has failed.
        self._stack.__exit__(kind, error, traceback)

    def add_devices(self, *specs: str | DeviceSpec) -> list[Device]:
        """Joins and starts them in parallel, and waits until each takes pods, or without a kubelet is synced."""
        added = [
            self.site.own(Device(self.site, self.world, DeviceSpec(spec) if isinstance(spec, str) else spec))
            for spec in specs
        ]
        self.devices |= {device.name: device for device in added}
        plain_token = self.site.installation.token

        def bring_up(device: Device) -> Device:
            device.join(token=device.spec.token or plain_token)
            device.start()
            device.wait_synced()
            if device.spec.mirror:
                device.use_mirror()
            if device.spec.start_kubelet:
                device.start_kubelet()
                device.start_proxy()
                device.wait_schedulable()
            return device

        with ThreadPoolExecutor(_DEVICES_AT_ONCE) as threads:
            return list(threads.map(bring_up, added))

    def make_site(self, site: str, *devices: Device) -> None:
        """Puts the devices on one LAN, which a cut of their links leaves working, and labels their Nodes so."""
        connect_site([device.machine.link for device in devices])
        for device in devices:
            self.api.patch("Node", device.name, {"metadata": {"labels": {"kubetether.io/site": site}}})

    def restart_cloudcore(self, *more_flags: str, chart_values: Json | None = None) -> None:
        """Stops every replica, and starts it with these flags added, and with the rights of these values if given."""
        replicas = [self.site.cloud, *self.site.replicas]
        for replica in replicas:
            if replica.running and (exit_code := replica.stop()):
                raise LabError(f"{replica.name} exited with {exit_code}")
        if chart_values is not None:
            self._account.close()
            # The kubeconfig keeps its path.
            self._account.enter_context(chart_account(self.world.cluster, chart_values))
        for replica in replicas:
            replica.command += more_flags
            replica.start()

    def kubectl(
        self, *arguments: str | Path, check: bool = True, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """Runs stock kubectl as the administrator."""
        return kubectl(self.world.cluster.kubeconfig, *arguments, check=check, stdin=stdin)

    def pod(self, name: str, node: str, script: str | None = None, **spec: object) -> Json:
        """The manifest of a busybox pod for a node. Without a script, it serves its name on port 8080."""
        container: Json = {"name": "main", "image": self.world.busybox_image}
        if script is not None:
            container["command"] = ["sh", "-c", script]
        own = {"nodeSelector": {"kubernetes.io/hostname": node}, "containers": [container]}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": own | spec}

    def wait_pod_ready(self, name: str) -> None:
        until(lambda: is_ready(self.api.get("Pod", name)), f"pod {name} to be Ready")
