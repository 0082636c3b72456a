"""A process of receivers for workload W: simulated nodes, or watches of the API server or of local APIs.

All of them decode each object that they get, on the same event loop, and are timed by the same tracker. They
have a process to themselves so that the writer does not delay them, and so that their CPU time can be read.
"""

import asyncio
import functools
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec

from cloudcore.kube.api import Api, connect
from kubetether.cli import serve
from lab.bench.simulated import MemoryStore, join_node
from lab.client import Json
from lab.process import Process
from proto.items import Item

ROUND_FIELD = "round"

_WATCH_SECONDS = 3600


class SimulatedNodes(msgspec.Struct, tag=True):
    names: list[str]
    cloud_url: str
    token: str


class Watches(msgspec.Struct, tag=True):
    """One watch for each entry of `kubeconfigs`, each on its own connection."""

    kubeconfigs: list[str]
    path: str
    selector: str


class _Config(msgspec.Struct):
    receivers: SimulatedNodes | Watches
    objects: int


class ReceiverProcess(Process):
    def __init__(self, folder: Path, name: str, receivers: SimulatedNodes | Watches, objects: int) -> None:
        path = folder / f"{name}.json"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(_Config(receivers, objects)))
        program = f"from {__name__} import main; main()"
        super().__init__([sys.executable, "-P", "-c", program, path], path.with_suffix(".log"))

    def is_ready(self) -> bool:
        return "all are started" in self.log()

    def wait_for_round(self, number: int) -> float:
        """Returns the `time.monotonic()`, which processes share, at which every receiver had the whole round."""
        return float(self.wait_for_log(rf"^round {number} ended at (\S+)\n", 120)[1])


class _RoundTracker:
    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._seen: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)

    def record(self, receiver: str, config_map: Json) -> None:
        if number := config_map["data"].get(ROUND_FIELD):
            seen = self._seen[number]
            seen.add((receiver, config_map["metadata"]["name"]))
            if len(seen) == self._expected:
                print(f"round {number} ended at {time.monotonic()}")

    def record_item(self, receiver: str, item: Item) -> None:
        if item.key.kind == "v1/ConfigMap":
            self.record(receiver, msgspec.json.decode(item.body))


async def _run_nodes(nodes: SimulatedNodes, objects: int, folder: Path) -> None:
    tracker = _RoundTracker(len(nodes.names) * objects)
    async with asyncio.TaskGroup() as tasks:
        for name in nodes.names:
            store = MemoryStore(functools.partial(tracker.record_item, name))
            agent = await join_node(name, nodes.cloud_url, nodes.token, folder, store)
            tasks.create_task(agent.run(), name=name)
        print("all are started")


async def _run_watches(watches: Watches, objects: int) -> None:
    tracker = _RoundTracker(len(watches.kubeconfigs) * objects)
    # Without a version the watch cache must first prove that it is current, which an older etcd cannot tell it.
    query = {"labelSelector": watches.selector, "resourceVersion": "0"}

    async def watch(api: Api, name: str, accepted: asyncio.Event) -> None:
        async with api.watch(watches.path, query, _WATCH_SECONDS) as events:
            accepted.set()
            async for event in events:
                tracker.record(name, event["object"])
        raise ConnectionError(f"the server ended {name}")

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        apis = {path: await stack.enter_async_context(connect(Path(path))) for path in {*watches.kubeconfigs}}
        for number, path in enumerate(watches.kubeconfigs):
            name, accepted = f"watch {number}", asyncio.Event()
            tasks.create_task(watch(apis[path], name, accepted), name=name)
            await accepted.wait()
        print("all are started")


def main() -> None:
    path = Path(sys.argv[1])
    config = msgspec.json.decode(path.read_bytes(), type=_Config)
    if isinstance(config.receivers, Watches):
        serve(_run_watches(config.receivers, config.objects))
    else:
        serve(_run_nodes(config.receivers, config.objects, path.parent))
