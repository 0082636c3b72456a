"""The mirror's port on a machine with several edgecores, and what `kubelet-config --containerd` prints for it."""

import tomllib

from lab.process import run
from lab.site import EDGECORE

LISTENS = r"the image mirror listens on (\S+)"


def server(printed):
    return tomllib.loads(printed.stdout)["server"].removeprefix("https://")


def test_each_edgecore_has_its_own_mirror_and_prints_its_address(site, tmp_path):
    flags = ["--images-over-link", f"--cri-endpoint=unix://{tmp_path}/down.sock"]
    one, two = site.add_edges("one", "two", flags=flags)
    first, second = (edge.wait_for_log(LISTENS)[1] for edge in (one, two))
    assert server(one.edgecore("kubelet-config", "--containerd")) == first != second

    two.stop()
    assert server(two.edgecore("kubelet-config", "--containerd")) == "127.0.0.1:10552"
    taken = run([*two.command, f"--mirror-listen={first}"], check=False)
    assert taken.returncode == 1 and f"the image mirror cannot listen on {first}" in taken.stderr


def test_the_file_can_be_printed_before_the_device_has_joined(tmp_path):
    command = [*EDGECORE, "kubelet-config", "--containerd", f"--data-dir={tmp_path}/absent"]
    assert server(run([*command, "--mirror-listen=localhost:7000"])) == "127.0.0.1:7000"
    refused = run([*command, "--mirror-listen=127.0.0.1:0"], check=False)
    assert (refused.returncode, refused.stdout) == (1, "") and "a fixed one" in refused.stderr
