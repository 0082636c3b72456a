"""The commands of docs/guides/device.md, run outside the checkout with nothing to download from."""

import os
import platform
import re
import shlex
import sys
import tarfile
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from kubetether import __version__
from lab import manifests, site
from lab.bundle import MACHINES, ROOT, cached_wheels
from lab.process import Process, run
from lab.waiting import until

PACKAGES = ("kubetether", "proto", "bus", "cloudcore", "edgecore")
HERE = MACHINES[platform.machine()]
OTHER = "aarch64" if HERE == "x86_64" else "x86_64"
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/device.md").read_text(), re.DOTALL)
FROM_GIT, DIST, BUNDLE, OFFLINE, JOIN, SERVICE, FIRST_BOOT, _LUKS_FORMAT, _LUKS_UNITS = BLOCKS


def shell(block, folder, swaps, **environment):
    for old, new in swaps.items():
        assert old in block
        block = block.replace(old, str(new))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = f"cd {shlex.quote(str(folder))}\n{block}"
    return run(["sh", "-ec", script], environment={"PATH": path, **environment}, timeout_seconds=280).stdout


def make(block, out, swaps):
    # -o keeps make from installing into the environment that is running the tests.
    flags = f"make -o {sys.prefix}/.installed VENV={sys.prefix} DIST={out}"
    shell(block, ROOT, {"make": flags, **swaps}, MAKEFLAGS="")
    return out


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    return make(DIST, tmp_path_factory.mktemp("dist"), {})


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make(BUNDLE, tmp_path_factory.mktemp("bundle"), {"arm64": HERE})


def unpack(archives, folder):
    [archive] = archives
    run(["tar", "-xf", archive, "-C", folder])
    return folder / Path(run(["tar", "-tf", archive]).stdout.split()[0]).parts[0]


def test_the_wheel_and_the_sdist_hold_every_file_of_the_product_and_no_lab(dist):
    files = set(run(["git", "-C", ROOT, "ls-files", *PACKAGES]).stdout.splitlines())
    assert "cloudcore/install/crds/syncpolicies.yaml" in files
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel, tarfile.open(next(dist.glob("*.gz"))) as sdist:
        in_wheel, in_sdist = set(wheel.namelist()), {name.partition("/")[2] for name in sdist.getnames()}
    for held in (in_wheel, in_sdist):
        assert not files - held
        assert any(name.endswith("LICENSE") for name in held)
        assert not [name for name in held if name.startswith(("lab/", "tests/", ".venv/"))]


def install_bundle(request, folder, target):
    [archive] = request.getfixturevalue("bundle").iterdir()
    (folder / archive.name).symlink_to(archive)
    said = shell(OFFLINE, folder, {"/opt/kubetether": f"{target} --no-compile"}, PYTHON=sys.executable)
    assert said == f"edgecore {__version__}\n"


def install_from_git(request, folder, target):
    """The repository is made of the sdist, which shows that this builds too."""
    source = unpack(request.getfixturevalue("dist").glob("*.gz"), folder)
    commit = "git -c user.name=t -c user.email=t@example.com -c commit.gpgsign=false commit -qm all"
    shell(f"git init -q; git add .; {commit}", source, {})
    wheels = unpack(request.getfixturevalue("bundle").iterdir(), folder) / "wheels"
    next(wheels.glob("kubetether-*")).unlink()
    offline = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"{wheels} {cached_wheels(['hatchling'], HERE)}",
    }
    swaps = {"/opt/kubetether": target, "pip install": "pip install --no-compile"}
    shell(FROM_GIT, folder, swaps, REPOSITORY_URL=source.as_uri(), **offline)


@pytest.mark.parametrize("install", [install_bundle, install_from_git])
def test_the_installed_programs_install_join_and_sync(
    install, request, private_cluster, tmp_path, monkeypatch
):
    target, data_dir = tmp_path / "opt", tmp_path / "data"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    install(request, tmp_path, target)
    monkeypatch.chdir(tmp_path)
    where = run([target / "bin/python", "-c", "import cloudcore; print(cloudcore.__file__)"]).stdout
    assert where.startswith(str(target))
    monkeypatch.setattr(site, "CLOUDCORE", (target / "bin/cloudcore",))
    with site.Site(site.Installation(private_cluster), tmp_path / "site") as running:
        token = running.installation.token
        settings = {"TOKEN": token, "EDGECORE_DATA_DIR": str(data_dir), "EDGECORE_UNIT_DIR": str(tmp_path)}
        ours = {"/opt/kubetether": target}
        cloud = ours | {"https://cloud.example.com:8443": running.cloud.url}
        if install is install_bundle:
            shell(JOIN, tmp_path, cloud, **settings)
            shell(SERVICE, tmp_path, ours, **settings)
        else:
            (tmp_path / "token").write_text(token)
            shell(FIRST_BOOT, tmp_path, cloud | {"/etc/kubetether/token": "token"}, **settings)
        command = re.search(r"^ExecStart=:(.*)", (tmp_path / "edgecore.service").read_text(), re.M)[1].split()
        assert command[0].startswith(str(target))
        running.api.create(manifests.config_map("prices", {"tea": "two-forty"}))
        running.api.create(manifests.sync_policy("all"))
        flags = ["--listen=127.0.0.1:0", "--cri-endpoint=none", "--node=till-1"]
        with Process([*command, *flags], tmp_path / "edge.log"):
            get = [target / "bin/edgecore", "get", "configmaps", "-o", "json", f"--data-dir={data_dir}"]
            until(lambda: "two-forty" in run(get, check=False).stdout, "the ConfigMap to arrive")
        assert not (tmp_path / "token").exists()


def test_the_other_machines_bundle_is_complete_and_is_refused_here(tmp_path):
    make(BUNDLE, tmp_path, {"arm64": {"aarch64": "arm64", "x86_64": "amd64"}[OTHER]})
    folder = unpack(tmp_path.glob("*.tar"), tmp_path)
    versions, needs = {}, []
    for path in (folder / "wheels").iterdir():
        name, versions[name], _, tags = parse_wheel_filename(path.name)
        assert all(tag.platform == "any" or tag.platform.endswith(OTHER) for tag in tags)
        with zipfile.ZipFile(path) as wheel:
            [about] = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
            needs += map(Requirement, message_from_bytes(wheel.read(about)).get_all("Requires-Dist", []))
    assert {"kubetether", "uvloop", "pip"} <= versions.keys()
    for need in needs:
        if not need.marker or need.marker.evaluate({"platform_machine": OTHER, "extra": ""}):
            assert versions[re.sub(r"[_.]", "-", need.name.lower())] in need.specifier
    refused = run(["sh", folder / "install.sh", tmp_path / "opt"], check=False)
    assert refused.returncode == 1 and f"is for {OTHER}" in refused.stderr
    assert not (tmp_path / "opt").exists()
