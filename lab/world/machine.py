"""One computer of a World: containerd, a stock kubelet and kube-proxy, in namespaces of its own.

Its disk is its folder, which holds /var/lib and /var/log; the rest of the file system is the world's. An init
process owns its mount and PID namespaces, so killing that process is a power cut.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypeVar

import yaml

from lab.client import Json
from lab.process import Command, Process, run
from lab.programs import program
from lab.servers.containerd import Containerd
from lab.waiting import until
from lab.world.kubelet import (
    CNI_FOLDER,
    CONFINED_KUBELET,
    CONFINED_PROXY,
    KERNEL_SETTINGS,
    bridge_network,
    merged,
)
from lab.world.network import MachineLink

P = TypeVar("P", bound=Process)

_UNSHARE = ("unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc")
# The host's resolver is out of reach, and each look-up would wait for it. Nothing listens at this one, so they fail
# at once. The file may be a link into /run, which is empty here.
_OWN_RESOLVER = (
    "echo nameserver 127.0.0.1 > /run/own-resolver",
    "file=$(readlink -m /etc/resolv.conf)",
    'case "$file" in /run/*) mkdir -p "${file%/*}"; touch "$file";; esac',
    'mount --bind /run/own-resolver "$file"',
)


def _children_of(process: Process) -> list[int]:
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


class _Init(Process):
    def __init__(self, folder: Path, name: str, link: MachineLink) -> None:
        lines = [f"cd {shlex.quote(str(folder))}", "mkdir -p lib log", "mount -t tmpfs tmpfs /run"]
        lines += ["mount --bind lib /var/lib", "mount --bind log /var/log", *_OWN_RESOLVER]
        for setting, value in KERNEL_SETTINGS.items():
            shown, real = f"/run/{Path(setting).name}", f"/proc/sys/{setting}"
            lines.append(f"if [ -e {real} ]; then echo {value} > {shown}; mount --bind {shown} {real}; fi")
        lines += [f"echo {shlex.quote(name[:63])} > /proc/sys/kernel/hostname", "mount --make-rshared /"]
        # A waiting shell reaps orphans.
        lines += ["echo booted", "sleep infinity & wait"]
        super().__init__([*link.enter, *_UNSHARE, "sh", "-ec", "\n".join(lines)], folder / "init.log")
        # Commands name the namespaces through this link, so that they stay valid across boots.
        self._namespaces = folder / "namespaces"
        files = {"mount": "mnt", "uts": "uts", "ipc": "ipc", "net": "net", "pid": "pid_for_children"}
        flags = [f"--{flag}={self._namespaces / file}" for flag, file in files.items()]
        # nsenter forks, and would leave its child running when killed.
        self.enter: Command = ["nsenter", *flags, "setpriv", "--pdeathsig=KILL"]

    def is_ready(self) -> bool:
        return "booted" in self._read_log(self._log_start_bytes)

    def start(self, *, wait: bool = True) -> None:
        super().start(wait=wait)
        self._namespaces.unlink(missing_ok=True)
        self._namespaces.symlink_to(f"/proc/{self.pid}/ns")

    def kill(self) -> None:
        children = _children_of(self) if self.running else []
        super().kill()
        # Process 1 of a namespace exits last.
        until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in children), "all processes to end")


class _Runtime(Containerd):
    def __init__(self, folder: Path, enter: Command, pause_image: str) -> None:
        super().__init__(folder)
        self.command = [*enter, "containerd", "--config", self._config_path]
        self._pause_image = pause_image
        self._registry_table = ""

    def use_hosts_file(self, table: str, folder: str, path: str, text: str) -> None:
        """Adds `table` to its configuration, saves `text` at `path`, and restarts.

        /etc is the host's, so `folder` is moved to the machine's own disk.
        """
        own = str(self.folder / "certs.d")
        file = Path(path.replace(folder, own))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        self._registry_table = table.replace(folder, own)
        self._config_path.write_text(self._config())
        self.restart()

    def _config(self, **changes: object) -> str:
        # overlayfs avoids a copy of the image for each container, but does not work on top of another overlay.
        on_overlay = "overlay" in run(["stat", "--file-system", "--format=%T", self.folder]).stdout
        text = super()._config(state="/run/containerd", snapshotter="native" if on_overlay else "overlayfs")
        # As in a stock containerd, no folder of hosts files is read unless a device is told to set one.
        text = re.sub(r"(?m)^registry\.config_path.*\n", "", text)
        return f'{text}cni.bin_dir = "{CNI_FOLDER}"\nsandbox_image = "{self._pause_image}"\n{self._registry_table}'


class Machine:
    """Made by `World.add_machine` or `World.add_bare_machine`.

    `containerd`, `kubelet` and `proxy` can each be killed and started alone, which leaves containers running.
    """

    kubelet: Process
    proxy: Process

    def __init__(self, folder: Path, name: str, link: MachineLink, pause_image: str) -> None:
        self.folder = folder
        self.name = name
        self.link = link
        self._init = _Init(folder, name, link)
        self.containerd = _Runtime(folder / "containerd", self._init.enter, pause_image)
        self._services: list[Process] = []

    def __enter__(self) -> Self:
        (self.containerd.folder / "cni").mkdir(parents=True)
        network = json.dumps(bridge_network(self.link.pod_range))
        (self.containerd.folder / "cni" / "lab.conflist").write_text(network)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.folder / "lib", ignore_errors=True)
            stack.callback(self.link.unplug)
            self.link.plug()
            stack.enter_context(self._init)
            stack.enter_context(self.containerd)
            stack.callback(self.power_off)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def address(self) -> str:
        return self.link.address

    def start_kubelet(self, settings: Json, flags: Sequence[str]) -> None:
        """Replaces a kubelet that was started before. Does not wait."""
        self.kubelet = self._serve("kubelet", merged(CONFINED_KUBELET, settings), flags)

    @contextmanager
    def kubelet_stopped(self) -> Iterator[None]:
        """SIGSTOP until the block ends. `kubelet` itself is only the nsenter that has forked it."""
        (pid,) = _children_of(self.kubelet)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)
            self.kubelet.resume()  # nsenter stops with its child

    def start_proxy(self, settings: Json, flags: Sequence[str]) -> None:
        self.proxy = self._serve("kube-proxy", merged(CONFINED_PROXY, settings), flags)

    def run(
        self, command: Command, *, check: bool = True, timeout_seconds: float = 120
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command with the machine's network, mounts and processes."""
        return run([*self._init.enter, *command], check=check, timeout_seconds=timeout_seconds)

    def running_containers(self) -> set[str]:
        """The ids of the running containers and sandboxes, according to containerd."""
        rows = (line.split() for line in self.containerd.ctr("tasks", "list").stdout.splitlines())
        return {row[0] for row in rows if row[-1] == "RUNNING"}

    def adopt(self, process: P) -> P:
        """Makes a process that is not running start in the machine's network, and stop and start with the machine.

        It keeps the world's mounts and process ids, so that its `pid` and its signals work as usual.
        """
        process.command = [*self.link.enter, *process.command]
        self._services.append(process)
        return process

    def power_off(self) -> None:
        """Kills every process and container, and loses /run and the network's state."""
        self.link.unplug()
        for process in (*reversed(self._services), self._init, self.containerd):
            process.kill()

    def power_on(self, *, new_address: bool = False) -> None:
        """Starts containerd, then the kubelet, kube-proxy and adopted processes in the order they were added."""
        if new_address:
            self.link.renumber()
        self.link.plug()
        for process in (self._init, self.containerd, *self._services):
            process.start()

    def _serve(self, name: str, settings: Json, flags: Sequence[str]) -> Process:
        for earlier in [process for process in self._services if process.log_path.stem == name]:
            earlier.kill()
            self._services.remove(earlier)
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(settings))
        command: Command = [*self._init.enter, program(name), f"--config={path}", *flags]
        process = Process(command, self.folder / f"{name}.log")
        self._services.append(process)
        process.start()
        return process
