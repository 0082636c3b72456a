"""Thousands of simulated nodes, spread over processes, each of which runs a `NodeHost`."""

import json
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from types import ModuleType
from typing import Any, Self

from lab.bench import node_process
from lab.bench.fixture import Fixture
from lab.bench.meters import Metered
from lab.bench.node_process import Counters
from lab.client import Json
from lab.manifests import is_ready
from lab.ports import LOOPBACK
from lab.process import Process, tail
from lab.waiting import LabError, until_equal

_TIMEOUT_SECONDS = 900
_A_DAY_SECONDS = 86_400  # a Lease that was never renewed has a time early in 1970


class NodeProcess(Process):
    def __init__(self, fixture: Fixture, name: str, module: ModuleType = node_process) -> None:
        """The `main` of `module` is run, and serves calls as `node_process.serve_calls` does."""
        folder = fixture.site.folder / fixture.namespace / name
        folder.mkdir(parents=True)
        program = f"from {module.__name__} import main; main()"
        command = [sys.executable, "-P", "-c", program, str(folder), fixture.site.broker.url]
        super().__init__(command, folder.with_suffix(".log"))

    def wait_ready(self, timeout_seconds: float = 120) -> None:
        port = int(self.wait_for_log(r"^listening on port (\d+)\n", timeout_seconds)[1])
        with socket.create_connection((LOOPBACK, port), _TIMEOUT_SECONDS) as sock:
            self._connection = sock.makefile("rwb")  # which keeps the connection open

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._connection.close()

    def send_call(self, method: str, *arguments: object) -> None:
        self._called_method = method
        self._connection.write(json.dumps([method, *arguments]).encode() + b"\n")
        self._connection.flush()

    def read_result(self) -> Any:
        try:
            return json.loads(self._connection.readline())
        except (OSError, ValueError) as error:
            cause = f"{self.name} did not finish {self._called_method} ({error!r})"
            raise LabError(f"{cause}\n{self.log_path} ends:\n{tail(self.log_path, 20)}") from None

    def call(self, method: str, *arguments: object) -> Any:
        self.send_call(method, *arguments)
        return self.read_result()


class NodePool:
    """Its nodes carry the fixture's labels. Each `wait_` returns the `time.monotonic()` at which it ended."""

    def __init__(self, fixture: Fixture, processes: int = 1) -> None:
        self.names: list[str] = []
        self.node_processes = [NodeProcess(fixture, f"nodes-{number}") for number in range(processes)]
        self._fixture = fixture

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for one in self.node_processes:
                stack.enter_context(one)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def processes(self) -> Metered:
        """The processes whose CPU time is measured."""
        return {**self._fixture.servers, "the nodes": self.node_processes}

    def grow_to(self, count: int) -> None:
        """Returns once every Node is Ready and has a Lease, so that joining is no part of what is measured."""
        fixture = self._fixture
        new = [f"{fixture.namespace}-{number}" for number in range(len(self.names), count)]
        self.names += new
        for number, one in enumerate(self.node_processes):
            share = new[number :: len(self.node_processes)]
            one.send_call("add_nodes", share, str(fixture.site.cluster.kubeconfig), fixture.node_labels)
        for one in self.node_processes:
            one.read_result()
        self.wait_for_frame(0)
        self.wait_ready()
        until_equal(lambda: self._throttled(self._unrenewed), 0, "Leases never renewed", _TIMEOUT_SECONDS)

    def wait_ready(self) -> None:
        until_equal(lambda: self._throttled(self._not_ready), 0, "Nodes that are not Ready", _TIMEOUT_SECONDS)

    def renewals(self) -> dict[str, float]:
        """When each node's Lease was last renewed, on the wall clock."""
        times = {
            lease["metadata"]["name"]: datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp()
            for lease in self._cached("Lease", "kube-node-lease")
        }
        return {name: times.get(name, 0.0) for name in self.names}

    def counters(self) -> Counters:
        per_process = self._call_all("counters")
        return Counters(**{field: sum(one[field] for one in per_process) for field in per_process[0]})

    def wait_stored(self, config_maps: int) -> float:
        return self._latest_time("wait_stored", config_maps)

    def wait_for(self, config_map: Json, node_name: str | None = None) -> float:
        metadata = config_map["metadata"]
        return self._latest_time(
            "wait_version", metadata["namespace"], metadata["name"], metadata["resourceVersion"], node_name
        )

    def count_lacking(self, config_map: Json) -> int:
        """How many nodes do not have this version now."""
        metadata = config_map["metadata"]
        version = metadata["namespace"], metadata["name"], metadata["resourceVersion"]
        return sum(self._call_all("count_lacking", *version))

    def wait_connected(self, *, connected: bool = True) -> float:
        return self._latest_time("wait_connected" if connected else "wait_disconnected")

    def wait_for_frame(self, since: float) -> float:
        return self._latest_time("wait_for_frame", since)

    def _latest_time(self, method: str, *arguments: object) -> float:
        return float(max(self._call_all(method, *arguments)))

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        for one in self.node_processes:
            one.send_call(method, *arguments)
        return [one.read_result() for one in self.node_processes]

    def _not_ready(self) -> int:
        return len(
            set(self.names) - {node["metadata"]["name"] for node in self._cached("Node") if is_ready(node)}
        )

    def _unrenewed(self) -> int:
        return sum(renewed_at < _A_DAY_SECONDS for renewed_at in self.renewals().values())

    def _throttled(self, count_left: Callable[[], int]) -> int:
        """A list of thousands is costly, so it then sleeps for about half the time that the rest will take."""
        left = count_left()
        time.sleep(left and 0.3 + left / 400)
        return left

    def _cached(self, kind: str, namespace: str = "") -> list[Json]:
        api = self._fixture.api
        return list(api.request("GET", f"{api.path(kind, '', namespace)}?resourceVersion=0")["items"])
