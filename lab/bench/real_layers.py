"""Two releases of real software, each as a gzip layer. They are built once, and kept in the lab's cache.

Building needs the network, so `prepare` runs before a scenario enters its private namespaces.
"""

import gzip
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lab.process import run
from lab.programs import cache_folder
from lab.waiting import LabError

WHEELS = {"django": ("5.1.1", "5.1.2"), "numpy": ("2.1.1", "2.1.2")}
DEBIAN = "debian"
ADDED_PACKAGE = "make"  # it depends on nothing that a minimal root lacks

_AGE_SECONDS = 30 * 86_400 + 12_345  # how much older each timestamp of the old layer is made
_BUILD_SECONDS = 1800
_SITE_PACKAGES = "usr/local/lib/python{}.{}/site-packages".format(*sys.version_info)


class Releases(NamedTuple):
    folder: Path

    @property
    def old(self) -> Path:
        return self.folder / "old.tar.gz"

    @property
    def new(self) -> Path:
        return self.folder / "new.tar.gz"

    @property
    def added_package(self) -> Path:
        """Only Debian has one."""
        return self.folder / "added.deb"


def cached_releases(name: str) -> Releases | None:
    releases = _releases(name)
    return releases if releases.folder.exists() else None


def prepare() -> dict[str, str]:
    """Builds what the cache lacks. Returns the reason for each that cannot be built here."""
    builders: dict[str, Callable[[Releases], None]] = {name: partial(_build_wheels, name) for name in WHEELS}
    reasons = {}
    for name, build in (builders | {DEBIAN: _build_debian}).items():
        if cached_releases(name):
            continue
        folder = _releases(name).folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished = Releases(Path(scratch, "layers"))
            unfinished.folder.mkdir()
            try:
                build(unfinished)
                unfinished.folder.rename(folder)
            except (LabError, subprocess.TimeoutExpired) as error:
                reasons[name] = str(error).strip().splitlines()[-1]
    return reasons


def _releases(name: str) -> Releases:
    return Releases(cache_folder() / "layers" / "-".join([name, *WHEELS.get(name, [ADDED_PACKAGE])]))


def _build_wheels(name: str, releases: Releases) -> None:
    """As `pip install` leaves them in an image: with bytecode, which holds its source's timestamp."""
    for version, layer, age_seconds in zip(
        WHEELS[name], (releases.old, releases.new), (_AGE_SECONDS, 0), strict=True
    ):
        root = releases.folder.with_name(version)
        flags = ["--no-deps", "--only-binary=:all:", "--no-compile", f"--target={root / _SITE_PACKAGES}"]
        run(
            [sys.executable, "-m", "pip", "install", *flags, f"{name}=={version}"],
            timeout_seconds=_BUILD_SECONDS,
        )
        _backdate(root, age_seconds)
        compile_flags = ["-q", "--invalidation-mode=timestamp", "-s", str(root), "-p", "/"]
        run([sys.executable, "-m", "compileall", *compile_flags, root], timeout_seconds=_BUILD_SECONDS)
        _backdate(root, age_seconds, "__pycache__")
        _write_layer(root, layer)


def _build_debian(releases: Releases) -> None:
    """Two runs of debootstrap, without the packages and lists that it downloads, as in Debian's own images."""
    if os.geteuid() or not shutil.which("debootstrap"):
        raise LabError("it needs root and debootstrap")
    mirror, suite = _apt_source()
    downloads = releases.folder.with_name("downloads")
    downloads.mkdir()
    for layer, more, age_seconds in (
        (releases.old, [], _AGE_SECONDS),
        (releases.new, [f"--include={ADDED_PACKAGE}"], 0),
    ):
        root = releases.folder.with_name("root")
        # Its mounts end with it, so that removing the root cannot reach the machine's /proc or /sys.
        private = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        flags = ["--variant=minbase", f"--cache-dir={downloads}", *more]
        run([*private, "debootstrap", *flags, suite, root, mirror], timeout_seconds=_BUILD_SECONDS)
        for downloaded in ("var/cache/apt/archives", "var/lib/apt/lists"):
            shutil.rmtree(root / downloaded)
        _backdate(root, age_seconds)
        _write_layer(root, layer)
        shutil.rmtree(root)
    (package,) = downloads.glob(f"{ADDED_PACKAGE}_*.deb")
    package.rename(releases.added_package)


def _apt_source() -> tuple[str, str]:
    """The mirror and the release that this machine's apt uses."""
    listed = run(["apt-get", "indextargets", "--format=$(REPO_URI) $(CODENAME)", "Label: Debian"]).stdout
    for mirror, suite in map(str.split, listed.splitlines()):
        if "-" not in suite:
            return mirror, suite
    raise LabError("apt knows no Debian mirror: run `apt-get update` on Debian")


def _backdate(root: Path, seconds: int, within: str = "") -> None:
    for path in root.rglob("*"):
        if not within or within in path.parts:
            moment = path.lstat().st_mtime - seconds
            os.utime(path, (moment, moment), follow_symlinks=False)


def _write_layer(root: Path, layer: Path) -> None:
    """As Docker writes one: sorted, with whole seconds and no names of owners, at gzip's default level."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.mtime, entry.uname, entry.gname = int(entry.mtime), "", ""
        return entry

    with gzip.GzipFile(layer, "wb", 6, mtime=0) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name, filter=plain)
