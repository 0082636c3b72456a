"""A real Mosquitto on loopback, which keeps its port across restarts."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from lab.ports import LOOPBACK, is_listening, reserved_port
from lab.process import Process
from lab.programs import program


def open_config(port: int) -> str:
    """Anyone may connect. Queue limits stay at their lossy defaults, which is what users will have."""
    return f"listener {port} {LOOPBACK}\nallow_anonymous true\nset_tcp_nodelay true\n"


class Broker(Process):
    """`config` gives the text of mosquitto.conf for the port that was reserved."""

    def __init__(self, folder: Path, config: Callable[[int], str] = open_config) -> None:
        self.config_path = folder / "mosquitto.conf"
        self._config = config
        super().__init__([program("mosquitto"), "-c", self.config_path], folder / "mosquitto.log")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.port = stack.enter_context(reserved_port())
            self.url = f"mqtt://{LOOPBACK}:{self.port}"
            # Started as root, Mosquitto would become a user that cannot read the lab's folder.
            user = "user root\n" if os.geteuid() == 0 else ""
            self.config_path.parent.mkdir(parents=True, exist_ok=True)
            self.config_path.write_text(user + self._config(self.port))
            super().__enter__()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._stack.close()

    def is_ready(self) -> bool:
        return is_listening(self.port)
