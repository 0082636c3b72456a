"""Stand-ins for the official images, made from real programs on this machine, for an engine that cannot pull.

Each has its original's name, paths, user and entry point, and no shell where the original may have none.
The Python one also holds the wheels that our Dockerfile installs, and a pip.conf that points at them.
"""

import hashlib
import io
import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from collections.abc import Mapping
from pathlib import Path

from lab import ROOT
from lab.images import Content, Symlink
from lab.process import run
from lab.programs import cache_folder, program
from lab.servers.docker import Docker

Files = Mapping[str, Content]

_PATH = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LEFT_OUT_OF_PYTHON = re.compile(r"site-packages|test|idlelib|tkinter|_tkinter.*|config-3.*|.*\.opt-\d\.pyc")
# What a manylinux wheel may expect of the system.
_WHEEL_LIBRARIES = "libgcc_s.so.1 libstdc++.so.6 libpthread.so.0 libdl.so.2 librt.so.1 libutil.so.1"


def load_stand_ins(docker: Docker) -> None:
    _load(docker, "python:3.11.11-slim-bookworm", _python(), 'CMD ["python3"]')
    etcd = program("etcd")
    _load(
        docker,
        "registry.k8s.io/etcd:3.6.5-0",
        _with_libraries("usr/local/bin", etcd, etcd.with_name("etcdctl")),
        "ENV ETCD_UNSUPPORTED_ARCH=arm64",
    )
    _load(
        docker,
        "registry.k8s.io/kube-apiserver:v1.34.3",
        # The original's go-runner runs its arguments, as env does.
        {
            **_with_libraries("usr/local/bin", program("kube-apiserver")),
            **_with_libraries("bin", Path("/usr/bin/env")),
        },
        'ENTRYPOINT ["/bin/env"]',
    )
    _load(
        docker,
        "eclipse-mosquitto:2.0.22",
        {
            **_shell("mosquitto:x:1883:1883::/var/empty:/sbin/nologin\n"),
            **_with_libraries("usr/sbin", program("mosquitto")),
            "docker-entrypoint.sh": b'#!/bin/sh\nexec "$@"\n',
        },
        'ENTRYPOINT ["/docker-entrypoint.sh"]',
        'CMD ["/usr/sbin/mosquitto", "-c", "/mosquitto/config/mosquitto.conf"]',
        'VOLUME ["/mosquitto/data", "/mosquitto/log"]',
    )
    _load(
        docker,
        "registry:2.8.3",
        {
            **_shell(),
            **_with_libraries("bin", _on_path("docker-registry")),
            "bin/registry": Symlink("docker-registry"),
            "entrypoint.sh": b'#!/bin/sh\nexec registry serve "$@"\n',
            "etc/docker/registry/config.yml": b"version: 0.1\nhttp: {addr: ':5000'}\n"
            b"storage: {filesystem: {rootdirectory: /var/lib/registry}}\n",
        },
        'ENTRYPOINT ["/entrypoint.sh"]',
        'CMD ["/etc/docker/registry/config.yml"]',
        'VOLUME ["/var/lib/registry"]',
    )


def _load(docker: Docker, name: str, files: Files, *settings: str) -> None:
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(file.name, "w", dereference=True, format=tarfile.GNU_FORMAT) as archive:
            entry = tarfile.TarInfo("tmp")
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(entry)
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                entry.mode = 0o755
                if isinstance(content, Symlink):
                    entry.type, entry.linkname = tarfile.SYMTYPE, content.target
                    archive.addfile(entry)
                    continue
                if isinstance(content, Path):
                    # Python's compiled files are valid only for a source with the same mtime.
                    entry.mtime, content = int(content.stat().st_mtime), content.read_bytes()
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        docker.docker("import", *(f"--change={line}" for line in (_PATH, *settings)), file.name, name)


def _on_path(name: str) -> Path:
    return Path(shutil.which(name) or name)


def _with_libraries(folder: str, *programs: Path) -> Files:
    return {f"{folder}/{path.name}": path for path in programs} | dict(_libraries(*programs))


def _libraries(*programs: Path) -> Files:
    listed = run(["ldd", *programs], check=False).stdout
    found = re.findall(r"^\t(\S+)(?: => (/\S+))? \(0x", listed, re.MULTILINE)
    # The loader is named by its path. Any other library is found in /usr/lib.
    return {
        name[1:] if name.startswith("/") else f"usr/lib/{name}": Path(path or name)
        for name, path in found
        if path or name.startswith("/")
    }


def _shell(users: str = "") -> Files:
    busybox = _on_path("busybox")
    return {
        **{f"bin/{name}": Symlink("busybox") for name in run([busybox, "--list"]).stdout.split()},
        **_with_libraries("bin", busybox),
        "etc/passwd": f"root:x:0:0::/root:/bin/sh\n{users}".encode(),
        "etc/group": b"root:x:0:\n",
    }


def _tree(folder: Path, target: str) -> Files:
    files: dict[str, Content] = {}
    for path in folder.iterdir():
        if path.exists() and not _LEFT_OUT_OF_PYTHON.fullmatch(path.name):
            inside = f"{target}/{path.name}"
            files |= _tree(path, inside) if path.is_dir() else {inside: path}
    return files


def _python() -> Files:
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    files = _tree(library, f"usr/local/lib/{library.name}")
    modules = [path for path in files.values() if isinstance(path, Path) and path.suffix == ".so"]
    libraries = _libraries(python, *modules)
    libc = libraries["usr/lib/libc.so.6"]
    assert isinstance(libc, Path)
    return {
        **_shell(),
        **files,
        **libraries,
        **{f"usr/lib/{name}": libc.with_name(name) for name in _WHEEL_LIBRARIES.split()},
        **_tree(Path(sysconfig.get_path("purelib"), "pip"), "usr/local/share/pip"),
        **_tree(_wheelhouse(), "wheels"),
        "usr/local/bin/python3": python,
        "usr/local/bin/python": Symlink("python3"),
        "usr/local/bin/pip": b'#!/bin/sh\nPYTHONPATH=/usr/local/share exec python -m pip "$@"\n',
        "etc/pip.conf": b"[global]\nno-index = true\nfind-links = /wheels\n",
    }


def _wheelhouse() -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    constraints = ROOT / "constraints.txt"
    key = hashlib.sha256(repr((requirements, constraints.read_text(), sys.version)).encode()).hexdigest()[:8]
    folder = cache_folder() / f"wheels-{key}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "wheels")
            flags = ("--quiet", f"--constraint={constraints}", f"--wheel-dir={draft}")
            run([sys.executable, "-m", "pip", "wheel", *flags, *requirements], timeout_seconds=600)
            if not folder.exists():
                draft.rename(folder)
    return folder
