import re
import sys

from lab.demo.local import NODES, demo_cluster, demo_site, write_play_script
from lab.demo.tour import STEPS
from lab.process import run
from lab.servers.cluster import kubectl
from lab.waiting import until
from support.account_attempts import pod
from support.cluster_checks import Report
from support.kubelet_calls import call_as_kubelet


def test_with_no_terminal_the_demo_takes_the_tour_and_exits(tmp_path):
    demo = run(
        [sys.executable, "-m", "lab", "demo"],
        check=False,
        environment={"TMPDIR": str(tmp_path)},
        timeout_seconds=280,
    )

    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.count("   ok (") == len(STEPS)
    assert "so the rollout takes it back" in demo.stdout
    moved, saved = re.search(r"kiosk:2 .* moves ([\d,]+) bytes, and saves ([\d,]+)", demo.stdout).groups()
    assert 4000 < int(moved.replace(",", "")) < 20_000 and int(saved.replace(",", "")) > 4_980_000
    assert not list(tmp_path.glob("kubetether-demo-*"))


def test_the_play_script_points_both_programs_at_the_demo(site):
    site.add_edge(NODES[0])
    assert "cloudcore status" in write_play_script(site)

    for command in ("cloudcore status", "edgecore status"):
        assert NODES[0] in run(["sh", "-c", f'. "$0"; {command}', site.folder / "play.sh"]).stdout


def test_kubectl_gets_through_the_demos_api_server_and_cloudcore_to_an_edge(tmp_path):
    """The demo needs no root, so no kubelet runs: the edge only reports one, and then says that it finds none."""
    with demo_cluster(tmp_path) as cluster, demo_site(cluster) as site:
        edge = site.add_edge("till")
        call_as_kubelet(edge, "started")
        status = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
        edge.api.patch("Node", "till", {"status": status}, subresource="status")
        until(
            lambda: (
                "kubetether.io/device-addresses" in site.api.get("Node", "till")["metadata"]["annotations"]
            ),
            "the Node to name cloudcore",
        )
        cluster.api.create(pod("web", "default", "till"))

        def execute():
            return kubectl(cluster.kubeconfig, "exec", "web", "--", "true", check=False).stderr

        until(lambda: "on node till, " in execute(), "the edge's answer")
        assert "local address" in Report(cluster.kubeconfig).checks["kubelet-port"]["summary"]
