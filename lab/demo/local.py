"""`make demo`: starts everything on loopback, takes the tour, and on a terminal keeps running afterwards."""

import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import CompletedProcess

from rich.console import Console

from lab.client import Json
from lab.dashboard import DashboardRelay
from lab.demo.tour import NAMESPACE, take_tour
from lab.images import Layer
from lab.manifests import kubelet_client_binding
from lab.ports import LOOPBACK
from lab.process import Command
from lab.programs import program
from lab.servers.cluster import Cluster
from lab.servers.registry import Registry
from lab.site import CLOUDCORE, EDGECORE, Installation, Site
from lab.waiting import LabError

NODES = ("edge-1", "edge-2", "edge-3")


class LocalEnvironment:
    """A `TourEnvironment` of local processes."""

    def __init__(self, site: Site, registry: Registry) -> None:
        self._registry = registry
        self.api = site.api
        self.nodes: Sequence[str] = list(site.edges)
        self._edges = site.edges
        self._site = site

    def cloudcore(self, *arguments: str) -> CompletedProcess[str]:
        return self._site.cloudcore(*arguments, check=False)

    def stored(self, node: str, kind: str) -> list[Json]:
        return self._edges[node].api.list(kind)

    def publish(self, image: str, layers: Sequence[Layer] | None = None) -> str:
        return self._registry.push(image, layers)

    def images(self, node: str) -> set[str]:
        return self._edges[node].images()

    def folder(self, node: str) -> str:
        return str(self._edges[node].data_dir)

    def read(self, node: str, name: str) -> str:
        return (self._edges[node].data_dir / name).read_text()

    def disconnect(self, node: str) -> None:
        self._edges[node].link.refuse()

    def reconnect(self, node: str) -> None:
        self._edges[node].link.restore()


def run_demo() -> int:
    """Returns 0 only if the tour passed."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    folder = Path(tempfile.mkdtemp(prefix="kubetether-demo-"))
    leftovers = folder
    try:
        _show(folder, console)
    except (LabError, OSError) as error:
        leftovers = folder / "etcd"
        console.print(f"\nThe demo failed: {error}\nThe logs are in {folder}", style="red")
        return 1
    finally:
        shutil.rmtree(leftovers, ignore_errors=True)
    return 0


@contextmanager
def demo_cluster(folder: Path) -> Iterator[Cluster]:
    """Its API server calls kubelets, and so cloudcore's kubelet port, with the certificate that it serves."""
    flags = [
        f"--kubelet-client-certificate={folder / 'server.crt'}",
        f"--kubelet-client-key={folder / 'server.key'}",
    ]
    with Cluster(folder, apiserver_flags=flags) as cluster:
        cluster.api.create(kubelet_client_binding("kube-apiserver"))
        yield cluster


def demo_site(cluster: Cluster, *cloudcore_flags: str) -> Site:
    flags = [f"--kubelet-listen={LOOPBACK}:0", *cloudcore_flags]
    return Site(Installation(cluster), cluster.folder, namespace=NAMESPACE, cloudcore_flags=flags)


def _show(folder: Path, console: Console) -> None:
    console.print("Starting etcd and kube-apiserver")
    with demo_cluster(folder) as cluster:
        console.print("Starting an image registry, Mosquitto and cloudcore")
        with (
            Registry(folder / "registry") as registry,
            demo_site(cluster, f"--image-registry=http://{registry.address}") as site,
        ):
            console.print(f"Joining {', '.join(NODES)}")
            site.installation.token = site.cloudcore("token", "--no-kubelet").stdout.strip()
            edges = site.add_edges(*NODES, relay=True, start=False, flags=["--allow-tasks"])
            # The limit is lifted, so that the tour passes on a machine with a nearly full disk.
            edges[1].command += ["--images-over-link", "--max-used-percent=100"]
            for edge in edges:
                edge.start(wait=False)
            for edge in edges:
                edge.wait_synced()
            take_tour(LocalEnvironment(site, registry), console)
            console.print("\nThe tour passed.", style="bold green")
            if sys.stdin.isatty() and sys.stdout.isatty():
                with suppress(KeyboardInterrupt), DashboardRelay(site) as dashboard:
                    console.print(write_play_script(site))
                    console.print(f"\nThe dashboard: {dashboard.link}", style="bold")
                    while True:
                        signal.pause()


def write_play_script(site: Site) -> str:
    """Writes `play.sh`, and returns the text that explains it."""

    def shell_function(name: str, kubeconfig: Path) -> str:
        cache = site.folder / "kubectl-cache"
        command = [str(program("kubectl")), f"--kubeconfig={kubeconfig}", f"--cache-dir={cache}"]
        return f'{name}() {{ {shlex.join(command)} -n {NAMESPACE} "$@"; }}\n'

    def own_function(name: str, command: Command, variable: str, path: Path) -> str:
        return f'{name}() {{ {variable}={shlex.quote(str(path))} {shlex.join(map(str, command))} "$@"; }}\n'

    edge, script = site.edges[NODES[0]], site.folder / "play.sh"
    script.write_text(
        shell_function("kubectl", site.cluster.kubeconfig)
        + shell_function("edgectl", edge.kubeconfig)
        + own_function("cloudcore", CLOUDCORE, "CLOUDCORE_KUBECONFIG", site.cluster.kubeconfig)
        + own_function("edgecore", EDGECORE, "EDGECORE_DATA_DIR", edge.data_dir)
    )
    return f"""
Everything is still running. In another terminal:

  . {shlex.quote(str(script))}    # points the commands below at the demo; edgectl is kubectl on {NODES[0]}

  kubectl get nodes
  kubectl get syncpolicies,objectsyncs,edgerollouts,imageprepulljobs,pipelines,tasks
  kubectl create configmap hello --from-literal=greeting=hi
  kubectl label configmap hello app=till
  edgectl get configmaps
  edgectl get configmap hello -o yaml
  cloudcore status
  cloudcore check
  cloudcore rollout history tills -n {NAMESPACE}
  cloudcore why configmap/hello --node {NODES[0]} -n {NAMESPACE}
  edgecore doctor

The logs are in {site.folder}. Ctrl-C stops everything and removes that folder."""
