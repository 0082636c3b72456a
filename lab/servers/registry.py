"""Real image registries on loopback, over plain HTTP.

An open one is crane's, which needs no root; it keeps manifests in memory, so a restart empties it. One with
a password is the reference registry, from the `docker-registry` package.
"""

import base64
import ctypes
import ctypes.util
import http.client
import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from lab.images import Blob, Image, Layer, build_image
from lab.ports import LOOPBACK, is_listening, reserved_port
from lab.process import Command, Process
from lab.programs import program
from lab.waiting import LabError


class Registry(Process):
    """`images` holds what was pushed, by full name."""

    def __init__(self, folder: Path, login: tuple[str, str] | None = None) -> None:
        super().__init__([], folder / "registry.log")
        self.folder = folder
        self.login = login
        self.port = 0
        self.images: dict[str, Image] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.port = stack.enter_context(reserved_port())
            (self.folder / "data").mkdir(parents=True, exist_ok=True)
            self.command = list(self._password_command(*self.login) if self.login else self._open_command())
            super().__enter__()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._stack.close()

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def push(self, name: str, layers: Sequence[Layer] | None = None, **options: Any) -> str:
        """Builds `REPOSITORY[:TAG]` with the options of `build_image`, and returns its full name."""
        return self.push_image(name, build_image([name.encode()] if layers is None else layers, **options))

    def push_image(self, name: str, image: Image) -> str:
        repository, _, tag = name.partition(":")
        for blob in (*image.layers, *image.configs.values()):
            upload = urlsplit(self._send("POST", f"/v2/{repository}/blobs/uploads/"))
            query = "&".join(filter(None, (upload.query, f"digest={blob.digest}")))
            self._send("PUT", f"{upload.path}?{query}", Blob("application/octet-stream", blob.content))
        for manifest in image.manifests.values():
            self._send("PUT", f"/v2/{repository}/manifests/{manifest.digest}", manifest)
        self._send("PUT", f"/v2/{repository}/manifests/{tag or 'latest'}", image.top)
        self.images[f"{self.address}/{name}"] = image
        return f"{self.address}/{name}"

    def _send(self, method: str, path: str, body: Blob | None = None) -> str:
        """Returns the answer's Location."""
        headers = {"Content-Type": body.media_type} if body else {}
        if self.login:
            headers["Authorization"] = "Basic " + base64.b64encode(":".join(self.login).encode()).decode()
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=120)) as connection:
            connection.request(method, path, body.content if body else None, headers)
            response = connection.getresponse()
            if response.status >= 300:
                raise LabError(f"{method} {path} got {response.status}: {response.read(500)!r}")
            return response.getheader("Location", "")

    def _open_command(self) -> Command:
        serve = ("registry", "serve", "--address", self.address)
        return [program("crane"), *serve, "--disk", self.folder / "data"]

    def _password_command(self, user: str, password: str) -> Command:
        server = shutil.which("docker-registry")
        if server is None:
            raise LabError(
                "a registry with a password needs docker-registry: apt-get install docker-registry"
            )
        (self.folder / "htpasswd").write_text(f"{user}:{_bcrypt(password)}\n")
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": self.address, "secret": "lab"},
            "auth": {"htpasswd": {"realm": "lab", "path": str(self.folder / "htpasswd")}},
        }
        (self.folder / "config.yml").write_text(json.dumps(settings))
        return [server, "serve", self.folder / "config.yml"]


def _bcrypt(password: str) -> str:
    """The only hash that the registry reads, at its lowest cost. Python 3.13 has no crypt module."""
    crypt = ctypes.CDLL(ctypes.util.find_library("crypt")).crypt
    crypt.restype = ctypes.c_char_p
    hashed: bytes | None = crypt(password.encode(), b"$2b$04$" + b"." * 22)
    if not hashed or not hashed.startswith(b"$2b$"):
        raise LabError("this system's libcrypt has no bcrypt, which a registry with a password needs")
    return hashed.decode()
