"""A real Mosquitto on loopback, which keeps its port across restarts."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from lab.ports import LOOPBACK, is_listening, reserved_port
from lab.process import Process
from lab.programs import program

# conda-forge's build has no WebSockets.
DEBIAN_MOSQUITTO = Path("/usr/sbin/mosquitto")


def open_config(port: int) -> str:
    """Anyone may connect. Queue limits stay at their lossy defaults, which is what users will have."""
    return f"listener {port} {LOOPBACK}\nallow_anonymous true\nset_tcp_nodelay true\n"


class Broker(Process):
    """`config` gives the text of mosquitto.conf for the port that was reserved."""

    def __init__(
        self,
        folder: Path,
        config: Callable[[int], str] = open_config,
        *,
        scheme: str = "mqtt",
        binary: Path | None = None,
    ) -> None:
        self.config_path = folder / "mosquitto.conf"
        self.scheme = scheme
        self._config = config
        super().__init__([binary or program("mosquitto"), "-c", self.config_path], folder / "mosquitto.log")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.port = stack.enter_context(reserved_port())
            self.url = f"{self.scheme}://{LOOPBACK}:{self.port}"
            self.urls = [self.url]
            self.configure()
            super().__enter__()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._stack.close()

    def configure(self) -> None:
        """Writes the configuration afresh, for the next start."""
        # Started as root, Mosquitto would become a user that cannot read the lab's folder.
        user = "user root\n" if os.geteuid() == 0 else ""
        self.config_path.parent.mkdir(parents=True, exist_ok=True)
        self.config_path.write_text(user + self._config(self.port))

    def is_ready(self) -> bool:
        return is_listening(self.port)


class SecuredBroker(Broker):
    """Runs from what `cloudcore broker-config` writes. Through lab/servers/proxy.py it is also `broker.test`."""

    def __init__(self, folder: Path, cloudcore: Callable[..., object], *flags: str) -> None:
        super().__init__(folder, scheme="mqtts")
        self._cloudcore = cloudcore
        self._flags = flags

    def configure(self) -> None:
        where = [f"--out={self.config_path.parent}", f"--bind={LOOPBACK}", f"--port={self.port}"]
        self._cloudcore("broker-config", *where, f"--host={LOOPBACK}", "--host=broker.test", *self._flags)


class WrittenConfig(NamedTuple):
    """What one run of `cloudcore broker-config` wrote."""

    folder: Path
    port: int
    files: dict[str, bytes]


class RepeatedBroker(SecuredBroker):
    """Saves a run of `cloudcore broker-config` by copying what it wrote for an earlier broker.

    `written` is shared by those brokers. `inputs` gives all that the files depend on, besides folder and port.
    """

    def __init__(
        self,
        folder: Path,
        cloudcore: Callable[..., object],
        written: dict[str, WrittenConfig],
        inputs: Callable[[], str],
    ) -> None:
        super().__init__(folder, cloudcore)
        self._written = written
        self._inputs = inputs

    def configure(self) -> None:
        folder, inputs = self.config_path.parent, self._inputs()
        earlier = self._written.get(inputs)
        if folder.exists():  # it has a log, and perhaps a test's own changes
            super().configure()
        elif earlier is None:
            super().configure()
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            self._written[inputs] = WrittenConfig(folder, self.port, files)
        else:
            folder.mkdir(parents=True)
            for name, content in earlier.files.items():
                (folder / name).touch(mode=0o600)
                (folder / name).write_bytes(content)
            text = self.config_path.read_text().replace(f"{earlier.folder}/", f"{folder}/")
            self.config_path.write_text(text.replace(f"listener {earlier.port} ", f"listener {self.port} "))
