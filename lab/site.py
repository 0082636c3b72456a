"""The product as a user runs it: a broker, cloudcore and edges, as processes driven by their commands."""

import functools
import http.client
import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self, TypeVar

from kubetether.handlers import FAILURE_PREFIX
from lab.client import Client
from lab.manifests import is_ready
from lab.ports import LOOPBACK, reserved_port
from lab.process import Command, Process, run
from lab.servers.broker import Broker, RepeatedBroker, WrittenConfig
from lab.servers.certificates import unverified_context
from lab.servers.cluster import Cluster, kubectl
from lab.servers.nats import NatsCluster
from lab.servers.relay import RateLimitedRelay, Relay
from lab.waiting import LabError, until, until_equal

# -P keeps a folder named like one of our packages, in the caller's directory, from being imported instead.
CLOUDCORE: Command = (sys.executable, "-P", "-m", "cloudcore")
EDGECORE: Command = (sys.executable, "-P", "-m", "edgecore")

E = TypeVar("E", bound="Edge")


class Installation:
    """kubetether installed on a cluster. Sites share it one after another, so that the set-up runs only once.

    `program` is the cloudcore that runs the administrator's commands, and that a site starts.
    """

    def __init__(self, cluster: Cluster, program: Command | None = None) -> None:
        self.cluster = cluster
        self.program = program or CLOUDCORE
        self.in_use = False
        self._broker_configs: dict[str, WrittenConfig] = {}
        self.cloudcore("install")

    def cloudcore(self, *arguments: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a cloudcore command to its end, as the administrator."""
        return run([*self.program, *arguments, "--kubeconfig", self.cluster.kubeconfig], check=check)

    def secured_broker(self, folder: Path) -> Broker:
        """A broker, not yet started. `cloudcore broker-config` runs once for each program and CA."""

        def inputs() -> str:
            secret = self.cluster.api.find("Secret", "kubetether-ca", "kubetether") or {}
            return repr((self.program, secret.get("data")))

        return RepeatedBroker(folder, self.cloudcore, self._broker_configs, inputs)

    @functools.cached_property
    def token(self) -> str:
        return self.cloudcore("token").stdout.strip()


class Daemon(Process):
    """The `run` command of one of our programs."""

    def __init__(self, program: Command, flags: Sequence[str], log_path: Path) -> None:
        self._program = program
        super().__init__([*program, "run", *flags], log_path)

    def use_program(self, program: Command) -> None:
        """Installs another version. It takes effect at the next start."""
        self.command[: len(self._program)] = program
        self._program = program


class Cloudcore(Daemon):
    """`cloudcore run`."""

    def __init__(
        self,
        folder: Path,
        port: int,
        kubeconfig: Path,
        broker_url: str,
        flags: Sequence[str],
        program: Command = CLOUDCORE,
    ) -> None:
        self.port = port
        self.url = f"https://{LOOPBACK}:{port}"
        own_flags = [f"--kubeconfig={kubeconfig}", f"--broker={broker_url}", f"--listen={LOOPBACK}:{port}"]
        super().__init__(program, [*own_flags, *flags], folder / "cloudcore.log")
        self.environment["XDG_CACHE_HOME"] = str(folder / "cache")  # no earlier release has --cache-dir

    def is_ready(self) -> bool:
        self.get("/readyz")
        return True

    def wait_not_ready(self, cause: str) -> None:
        """Waits until /readyz names the cause. The log may name it earlier, since other parts meet it too."""

        def read() -> str:
            try:
                return self.get("/readyz")
            except OSError as error:
                return cause if cause in str(error).partition("503 to /readyz: ")[2] else str(error)

        until_equal(read, cause, "/readyz to name a cause")

    def get(self, path: str, token: str = "") -> str:
        """The body of a 200 answer. The server is the lab's own, on loopback, so its certificate is not checked."""
        context = unverified_context()
        with closing(
            http.client.HTTPSConnection(LOOPBACK, self.port, context=context, timeout=10)
        ) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise OSError(f"cloudcore answered {response.status} to {path}: {text}")
        return text

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of that name that have those labels."""
        from prometheus_client.parser import text_string_to_metric_families

        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Edge(Daemon):
    """`edgecore run`. It is ready once its local API listens, with or without a link."""

    def __init__(self, site: "Site", name: str, relay: Relay | None, flags: Sequence[str]) -> None:
        # A node's name can be longer than a file's.
        folder_name = name if len(name) < 100 else f"{name[:50]}-{len(site.edges)}"
        self.data_dir = site.folder / "edges" / folder_name
        self.kubeconfig = self.data_dir / "kubeconfig"
        self._site = site
        self._relay = relay
        self._api: Client | None = None
        self._stale_kubeconfig = 0
        urls = [f"{site.broker.scheme}://{LOOPBACK}:{relay.port}"] if relay else site.broker.urls
        own_flags = [f"--data-dir={self.data_dir}", f"--listen={LOOPBACK}:0"]
        own_flags += [f"--broker={url}" for url in urls]
        # Without this flag, edgecore would find and use this machine's own runtime.
        self._runtime_flag = next(
            (f for f in flags if f.startswith("--cri-endpoint=")), "--cri-endpoint=none"
        )
        own_flags.append(self._runtime_flag)
        super().__init__(site.edge_program, [*own_flags, *flags], site.folder / f"edge-{folder_name}.log")
        self.name = name

    @property
    def link(self) -> Relay:
        if self._relay is None:
            raise LabError(f"{self.name} has no link to control: add it with relay=True")
        return self._relay

    @property
    def api(self) -> Client:
        """The local API. Its port changes at each start, so do not keep this across one."""
        if self._api is None:
            if not self.is_ready():
                raise ConnectionError(f"{self.name} has not written its kubeconfig")
            self._api = self._client()
        return self._api.within(self._site.namespace)

    def join(self, *, token: str | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        token = token or self._site.installation.token
        flags = [f"--token={token}", f"--node={self.name}", f"--data-dir={self.data_dir}"]
        return run([*self._program, "join", self._site.cloud.url, *flags], check=check)

    def start(self, *, wait: bool = True) -> None:
        self._forget_api()
        self._stale_kubeconfig = self._kubeconfig_written_ns()
        super().start(wait=wait)

    def kill(self) -> None:
        super().kill()
        self._forget_api()

    def is_ready(self) -> bool:
        return self._kubeconfig_written_ns() not in (0, self._stale_kubeconfig)

    def wait_synced(self) -> None:
        """Waits until the cluster shows the Node Ready and the edge serves its copy of it."""
        api = self._site.api
        self._until(lambda: is_ready(api.get("Node", self.name)), f"Node {self.name} to be Ready", 60)
        until(lambda: self.api.get("Node", self.name), f"{self.name} to store its own Node")

    def edgecore(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs another edgecore command on this edge's data folder."""
        if arguments[:1] in (("images",), ("run",)):
            arguments = (arguments[0], self._runtime_flag, *arguments[1:])
        return run([*self._program, *arguments, f"--data-dir={self.data_dir}"], check=check)

    def images(self) -> set[str]:
        """The names that `edgecore images` lists."""
        return {image["name"] for image in json.loads(self.edgecore("images", "-o", "json").stdout)["images"]}

    def kubectl(self, *arguments: str) -> str:
        return kubectl(self.kubeconfig, *arguments).stdout

    def _client(self) -> Client:
        return Client(self.kubeconfig, kinds_from=self._site.cluster.api)

    def _kubeconfig_written_ns(self) -> int:
        return self.kubeconfig.stat().st_mtime_ns if self.kubeconfig.exists() else 0

    def _forget_api(self) -> None:
        if self._api is not None:
            self._api.close()
            self._api = None


class Site:
    """A broker and a cloudcore, to which edges are added. `api` and each edge's `api` default to `namespace`.

    cloudcore runs as the administrator, unless it is given a `kubeconfig` from `Cluster.kubeconfig_for`.
    The broker is that of `cloudcore broker-config`, unless it is an `open_broker` or a `broker` not yet started.
    `edge_program` is the edgecore that each edge gets as it is added.

    A daemon only logs a handler's exception, so the site fails on exit if a log has one that was not expected.
    """

    def __init__(
        self,
        installation: Installation,
        folder: Path,
        *,
        namespace: str = "default",
        kubeconfig: Path | None = None,
        cloudcore_flags: Sequence[str] = (),
        open_broker: bool = False,
        broker: Broker | NatsCluster | None = None,
        edge_program: Command = EDGECORE,
    ) -> None:
        self.installation = installation
        self.cluster = installation.cluster
        self.folder = folder
        self.namespace = namespace
        self.api = self.cluster.api.within(namespace)
        self.edge_program = edge_program
        self.edges: dict[str, Edge] = {}
        self.replicas: list[Cloudcore] = []  # besides `cloud`
        self.broker = broker or (
            Broker(folder) if open_broker else installation.secured_broker(folder / "broker")
        )
        self._kubeconfig = kubeconfig or self.cluster.kubeconfig
        self._cloudcore_flags = cloudcore_flags
        self._expected_errors: list[str] = []

    def __enter__(self) -> Self:
        if self.installation.in_use:
            raise LabError(
                "another site runs on this cluster, and two cloudcores would undo each other's work"
            )
        with ExitStack() as stack:
            self.installation.in_use = True
            stack.callback(setattr, self.installation, "in_use", False)
            stack.enter_context(self.broker)
            # The last site's cloudcore was killed, and this one need not wait for its Lease to expire.
            self.cluster.api.delete_all("Lease", "kubetether")
            port = stack.enter_context(reserved_port())
            self.cloud = self._new_cloud(self.folder, port, self._kubeconfig)
            stack.enter_context(self.cloud)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stack.close()
        if error_type is None and (errors := self._unexpected_errors()):
            raise LabError("\n".join(["a daemon logged an internal error:", *errors]))

    def expect_internal_error(self, pattern: str) -> None:
        """Allows the internal errors whose log line matches a regular expression."""
        self._expected_errors.append(pattern)

    def add_edge(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        relay: bool | Relay = False,
        start: bool = True,
        flags: Sequence[str] = (),
    ) -> Edge:
        """Joins a device, runs it and waits for its first sync. With `relay`, its `link` can be broken.

        That is a new plain relay, unless one is given.
        """
        return self.add_edges(name, labels=labels, relay=relay, start=start, flags=flags)[0]

    def add_edges(
        self,
        *names: str,
        labels: Mapping[str, str] | None = None,
        relay: bool | Relay = False,
        start: bool = True,
        flags: Sequence[str] = (),
    ) -> list[Edge]:
        """Like `add_edge`, in parallel."""
        for name in names:
            link = self.add_relay() if relay is True else relay or None
            self.own(Edge(self, name, link, flags))
        token = self.installation.token

        def bring_up(edge: Edge) -> Edge:
            edge.join(token=token)
            if labels:
                self.api.patch("Node", edge.name, {"metadata": {"labels": dict(labels)}})
            if start:
                edge.start()
                edge.wait_synced()
            return edge

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(bring_up, [self.edges[name] for name in names]))

    def add_replica(self, *, kubeconfig: Path | None = None, start: bool = True) -> Cloudcore:
        """Another cloudcore, with the flags of the first. It takes its share of the shards once it is ready."""
        folder = self.folder / f"replica-{len(self.replicas) + 1}"
        folder.mkdir()
        port = self._stack.enter_context(reserved_port())
        replica = self._new_cloud(folder, port, kubeconfig or self._kubeconfig)
        replica.name = folder.name
        self.replicas.append(replica)
        self._stack.push(replica)
        if start:
            replica.start()
        return replica

    def add_relay(self) -> Relay:
        """A relay to the broker that counts bytes and can be broken."""
        return self._stack.enter_context(Relay(self.broker.port))

    def add_rate_limited_relay(self) -> RateLimitedRelay:
        """It has no limit until its `bits_per_second` is set."""
        return self._stack.enter_context(RateLimitedRelay(self.broker.port))

    def own(self, edge: E) -> E:
        """Adds an edge that the caller built to `edges`, and kills it when the site ends."""
        if edge.name in self.edges:
            raise LabError(f"the site has an edge named {edge.name}: use its join() and start()")
        self.edges[edge.name] = edge
        self._stack.push(edge)
        return edge

    def cloudcore(self, *arguments: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.installation.cloudcore(*arguments, check=check)

    def logs(self) -> dict[str, str]:
        """All that the product's processes have logged, by process."""
        processes = [self.cloud, *self.replicas, *self.edges.values()]
        return {process.name: process.log() for process in processes if process.log_path.exists()}

    def _unexpected_errors(self) -> list[str]:
        return [
            f"{name}: {line}"
            for name, log in self.logs().items()
            for line in log.splitlines()
            if FAILURE_PREFIX in line
            and not any(re.search(pattern, line) for pattern in self._expected_errors)
        ]

    def _new_cloud(self, folder: Path, port: int, kubeconfig: Path) -> Cloudcore:
        flags = [*(f"--broker={url}" for url in self.broker.urls[1:]), *self._cloudcore_flags]
        return Cloudcore(folder, port, kubeconfig, self.broker.url, flags, self.installation.program)
