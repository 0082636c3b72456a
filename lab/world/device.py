"""A device that runs pods: edgecore on a World's machine, with a stock kubelet and kube-proxy on its local API.

It is behind NAT and a strict firewall. Nothing outside can call it, and it can call only the broker, the registry
and, while it joins, the join port.
"""

import functools
import http.client
import re
import shlex
import subprocess
from collections.abc import Sequence
from ipaddress import ip_network
from pathlib import Path
from typing import NamedTuple

import yaml

from lab.client import Client, Json
from lab.manifests import condition
from lab.ports import LOOPBACK, is_listening
from lab.process import Command, run
from lab.site import EDGECORE, Edge, Site
from lab.waiting import LabError, until_equal
from lab.world.kubelet import SWAP_ALLOWED, merged
from lab.world.network import MachineLink
from lab.world.world import World

# Fixed, since the kubelet reads its kubeconfig once, and outside the ports that a machine forwards.
_LOCAL_API_PORT = 10550
POD_ADDRESS = "169.254.20.10"
_DEDICATED_TAINT = "kubetether.io/edge"


class DeviceSpec(NamedTuple):
    name: str
    flags: Sequence[str] = ()  # of `edgecore run`
    program: Command = EDGECORE  # such as a release's, from lab/releases.py
    token: str | None = None  # by default, that of a plain `cloudcore token`
    relay: bool = False  # gives it a `link` to the broker, which counts TCP payload
    start_kubelet: bool = True  # and kube-proxy
    configured_by: Command | None = None  # the edgecore that runs `kubelet-config`, if not the device's own
    kubelet_overrides: Json | str = ""  # merged over what that prints; it may be YAML
    proxy_mode: str = ""  # kube-proxy's, if not its default
    pod_address: str | None = POD_ADDRESS  # for `run` and `kubelet-config`, in a version that has the flag
    images_over_link: bool = False  # gives it that flag, and no route to the registry
    mirror: bool = (
        False  # containerd gets what `kubelet-config --containerd` prints, before the kubelet starts
    )


class ClientInside(Client):
    def __init__(self, kubeconfig: Path, kinds_from: Client, link: MachineLink) -> None:
        super().__init__(kubeconfig, kinds_from=kinds_from)
        self._link = link

    def _connection(self) -> http.client.HTTPSConnection:
        connection = super()._connection()
        if connection.sock is None:
            with self._link.inside():
                connection.connect()
        return connection


class Device(Edge):
    """Made by `Shop.add_devices`. `api` works from outside the machine, also while `machine.link` is cut.

    To configure the kubelet in another way, replace `spec` and call `start_kubelet` again.
    """

    def __init__(self, site: Site, world: World, spec: DeviceSpec) -> None:
        self.spec = spec
        self.machine = machine = world.add_bare_machine(spec.name)
        # The resolver is at the pods' gateway. Unless a test serves there, other names than the cluster's fail at once.
        self.resolv_conf = machine.folder / "resolv.conf"
        self.resolver_address = str(ip_network(machine.link.pod_range)[1])
        self.resolv_conf.write_text(f"nameserver {self.resolver_address}\n")
        counted = site.add_relay() if spec.relay else None
        self._allowed_ports = [(counted or site.broker).port]
        if not spec.images_over_link:
            self._allowed_ports.append(world.registry.port)
        machine.link.limit(self._allowed_ports)
        machine.link.drop_incoming()
        flags = [
            f"--listen={LOOPBACK}:{_LOCAL_API_PORT}",
            f"--cri-endpoint={machine.containerd.endpoint}",
            f"--pod-logs-dir={machine.folder / 'log' / 'pods'}",
            # The lab's disk is not the device's, and may be nearly full.
            "--max-used-percent=100",
            *(["--images-over-link"] if spec.images_over_link else []),
            *spec.flags,
        ]
        super().__init__(site, spec.name, counted, flags)
        self._added_flags: list[str] = []
        machine.adopt(self)
        self._program = [*machine.link.enter, *self._program]
        self.use_program(spec.program)

    def use_program(self, program: Command) -> None:
        super().use_program([*self.machine.link.enter, *program])
        for flag in self._added_flags:
            self.command.remove(flag)
        self._version = program
        self._added_flags = self._pod_flags(program)
        # Before the other flags, which override them.
        after_run = len(self._program) + 1
        self.command[after_run:after_run] = self._added_flags

    def join(self, *, token: str | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        self.machine.link.limit([*self._allowed_ports, self._site.cloud.port])
        try:
            return super().join(token=token or self.spec.token, check=check)
        finally:
            self.machine.link.limit(self._allowed_ports)

    def is_ready(self) -> bool:
        # At a fixed port, the kubeconfig is not written again.
        with self.machine.link.inside():
            return is_listening(_LOCAL_API_PORT) and self.kubeconfig.exists()

    def start_kubelet(self, *flags: str) -> None:
        """Starts it as `edgecore kubelet-config` says, in place of one that runs. Does not wait.

        `flags` follow the printed ones, and so override them.
        """
        settings, printed_flags = self._printed("kubelet", self._runtime_flag)
        if not _has_pod_address(*self.spec.configured_by or self._version):
            settings |= SWAP_ALLOWED
        self.machine.start_kubelet(merged(settings, self.spec.kubelet_overrides), [*printed_flags, *flags])

    def use_mirror(self) -> None:
        """Configures containerd as `edgecore kubelet-config --containerd` says for a configuration of version 2."""
        text = self.edgecore("kubelet-config", "--containerd").stdout
        path = re.search(r"Save this as (\S+)\. ", text)
        table = re.search(r'`version = 2`:\n#(.*\n)#( +config_path = "(.*)"\n)', text)
        if not (path and table):
            raise LabError(
                f"`edgecore kubelet-config --containerd` does not say where its text goes:\n{text}"
            )
        self.machine.containerd.use_hosts_file(table[1] + table[2], table[3], path[1], text)

    def start_proxy(self) -> None:
        settings, flags = self._printed("kube-proxy", "--kube-proxy")
        self.machine.start_proxy(settings | ({"mode": mode} if (mode := self.spec.proxy_mode) else {}), flags)

    def wait_schedulable(self) -> None:
        """Waits until the cloud's Node has the kubelet's own Ready condition, and no taint but a dedicated Node's."""

        def state() -> object:
            node = self._site.api.get("Node", self.name)
            taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != _DEDICATED_TAINT]
            return condition(node, "Ready").get("reason"), taints

        until_equal(state, ("KubeletReady", []), f"Node {self.name} to take pods")

    def _printed(self, name: str, flag: str) -> tuple[Json, list[str]]:
        edgecore, pod_flags = self._program, self._added_flags
        if self.spec.configured_by:
            edgecore = [*self.machine.link.enter, *self.spec.configured_by]
            pod_flags = self._pod_flags(self.spec.configured_by)
        return printed_settings(edgecore, name, flag, *pod_flags, f"--data-dir={self.data_dir}")

    def _pod_flags(self, program: Command) -> list[str]:
        if not _has_pod_address(*program):
            return []
        address = [f"--pod-address={self.spec.pod_address}"] if self.spec.pod_address else []
        return [*address, f"--resolv-conf={self.resolv_conf}"]

    def _client(self) -> Client:
        return ClientInside(self.kubeconfig, self._site.cluster.api, self.machine.link)


@functools.cache
def _has_pod_address(*edgecore: str | Path) -> bool:
    return edgecore == tuple(EDGECORE) or "--pod-address" in run([*edgecore, "run", "--help"]).stdout


def printed_settings(edgecore: Command, name: str, *flags: str) -> tuple[Json, list[str]]:
    """The settings that `kubelet-config` prints for a program, and the flags in its comment but `--config`."""
    text = run([*edgecore, "kubelet-config", *flags]).stdout
    if not (line := re.search(rf"^# +{name} (--.*)", text, re.MULTILINE)):
        raise LabError(f"`edgecore kubelet-config` gave no command line for {name}:\n{text}")
    return yaml.safe_load(text), [word for word in shlex.split(line[1]) if not word.startswith("--config=")]
