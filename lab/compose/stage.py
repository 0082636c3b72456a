"""`docker compose run --rm tour`: the tour, on the containers of docker-compose.yml.

The tour is not on the edges' network. It runs edgecore's own commands on each edge's data folder instead.
It first clears what an earlier tour left, and at the end joins the deleted Node again, so it can be repeated.
"""

import http.client
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from subprocess import CompletedProcess

from rich.console import Console

from lab import manifests
from lab.client import Client, Json
from lab.compose import link
from lab.compose.setup import KUBECONFIG, NODES, cloudcore
from lab.demo.tour import DELTA_JOBS, DELTA_REPOSITORY, NAMESPACE, take_tour
from lab.images import Blob, Layer
from lab.process import run
from lab.servers.registry import Registry
from lab.waiting import LabError, until, until_equal

EDGES = Path("/edges")


class _RegistryService(Registry):
    """Pushes to the service, and is never started."""

    @property
    def address(self) -> str:
        return "registry:5000"

    def _send(self, method: str, path: str, body: Blob | None = None) -> str:
        headers = {"Content-Type": body.media_type} if body else {}
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, path, body.content if body else None, headers)
            response = connection.getresponse()
            if response.status >= 300:
                raise LabError(f"{method} {path} got {response.status}: {response.read(500)!r}")
            return response.getheader("Location", "")


class ComposeEnvironment:
    def __init__(self, api: Client) -> None:
        self.api = api.within(NAMESPACE)
        self.nodes: Sequence[str] = NODES

    def cloudcore(self, *arguments: str) -> CompletedProcess[str]:
        return run(["cloudcore", *arguments, f"--kubeconfig={KUBECONFIG}"], check=False)

    def stored(self, node: str, kind: str) -> list[Json]:
        return list(json.loads(_edgecore(node, "get", kind, "-n", NAMESPACE, "-o", "json"))["items"])

    def publish(self, image: str, layers: Sequence[Layer] | None = None) -> str:
        return _RegistryService(Path()).push(image, layers)

    def images(self, node: str) -> set[str]:
        listed = json.loads(_edgecore(node, "images", "--cri-endpoint=none", "-o", "json"))
        return {image["name"] for image in listed["images"]}

    def folder(self, node: str) -> str:
        return "/var/lib/kubetether"

    def read(self, node: str, name: str) -> str:
        return (EDGES / node / name).read_text()

    def disconnect(self, node: str) -> None:
        (EDGES / node / link.OUTAGE_REQUESTED).touch()
        until((EDGES / node / link.OUTAGE_STARTED).exists, f"the link of {node} to go down")

    def reconnect(self, node: str) -> None:
        (EDGES / node / link.OUTAGE_REQUESTED).unlink(missing_ok=True)

    def clear_last_tour(self) -> None:
        jobs = [("ImagePrePullJob", name) for name in ("till", *DELTA_JOBS)]
        for kind, name in (*jobs, ("Pipeline", "till")):  # these have no namespace
            if self.api.find(kind, name):
                self.api.delete(kind, name)
        if versions := [name for name in self.images(NODES[1]) if f"/{DELTA_REPOSITORY}:" in name]:
            _edgecore(NODES[1], "images", "--cri-endpoint=none", "rm", *versions)
        for kind in ("EdgeRollout", "SyncPolicy", "ConfigMap"):
            for name in self.api.names(kind):
                self.api.delete(kind, name)
        for node in self.nodes:
            (EDGES / node / "sign.txt").unlink(missing_ok=True)
        until_equal(lambda: self.api.names("ObjectSync"), set(), "the last tour's receipts to be deleted")

    def restore_nodes(self) -> None:
        for node in self.nodes:
            self.reconnect(node)
            if not self.api.find("Node", node):
                token = cloudcore("token", "--no-kubelet", f"--node={node}", "--uses=1", "--ttl=10m").strip()
                join = ("join", "https://cloudcore:8443", f"--node={node}", f"--data-dir={EDGES / node}")
                run(["edgecore", *join], environment={"EDGECORE_TOKEN": token})
        until(lambda: all(map(manifests.is_ready, self.api.list("Node"))), "every edge to be Ready", 120)


def _edgecore(node: str, *arguments: str) -> str:
    return run(["edgecore", *arguments, f"--data-dir={EDGES / node}"]).stdout


def main() -> int:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not all((EDGES / node / "identity.json").exists() for node in NODES):
        console.print("The edges have not joined. First run: docker compose up --detach --wait", style="red")
        return 1
    try:
        with Client(KUBECONFIG) as api:
            env = ComposeEnvironment(api)
            env.restore_nodes()
            env.clear_last_tour()
            try:
                take_tour(env, console)
            finally:
                env.restore_nodes()
    except (LabError, OSError) as error:
        console.print(
            f"\nThe tour failed: {error}\nSee docker compose ps, and docker compose logs", style="red"
        )
        return 1
    console.print(f"\n{NODES[-1]} has joined again.")
    console.print("The tour passed.", style="bold green")
    return 0


if __name__ == "__main__":
    sys.exit(main())
