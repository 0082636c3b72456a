"""The demo's tour. Each step does something as a user would, and checks on the edges that it took effect.

Steps see only a `TourEnvironment`, so they do not care whether it is made of processes or containers. To add one,
write a function whose docstring's first line is its title, and list it in STEPS.
"""

import inspect
import json
import random
import time
from collections.abc import Callable, Sequence
from subprocess import CompletedProcess
from typing import Protocol

from rich.console import Console

from lab import busy_cluster, manifests
from lab.client import Client, Json
from lab.images import Layer
from lab.waiting import LabError, until, until_equal

NAMESPACE = "shop"
LABELS = {"app": "till"}
DELTA_REPOSITORY = "kiosk"
DELTA_JOBS = ("kiosk-1", "kiosk-2")

Say = Callable[[str], None]


class TourEnvironment(Protocol):
    @property
    def api(self) -> Client:
        """The cluster, as its administrator, within NAMESPACE."""

    @property
    def nodes(self) -> Sequence[str]:
        """Three or more edges that have joined, and allow tasks. The second has --images-over-link."""

    def cloudcore(self, *arguments: str) -> CompletedProcess[str]:
        """Runs a command as the administrator. The caller checks the exit code."""

    def stored(self, node: str, kind: str) -> list[Json]:
        """The objects of that kind in NAMESPACE that the device stores. It also works while disconnected."""

    def publish(self, image: str, layers: Sequence[Layer] | None = None) -> str:
        """Puts `REPOSITORY:TAG` in a registry that the edges reach, and returns its full name."""

    def images(self, node: str) -> set[str]:
        """The names of the images that the device stores."""

    def folder(self, node: str) -> str:
        """A folder that the device's tasks may write to, by the path that the device knows."""

    def read(self, node: str, name: str) -> str:
        """A file in that folder."""

    def disconnect(self, node: str) -> None: ...

    def reconnect(self, node: str) -> None: ...


def nodes_are_ready(env: TourEnvironment, say: Say) -> None:
    """Devices are Nodes"""
    until_equal(
        lambda: {node["metadata"]["name"] for node in env.api.list("Node") if manifests.is_ready(node)},
        set(env.nodes),
        "the edges to be Ready",
    )
    say(f"{', '.join(env.nodes)} are Ready")


def cluster_is_checked(env: TourEnvironment, say: Say) -> None:
    """Other teams' DaemonSets are kept off the devices"""
    name = f"{busy_cluster.SYSTEM_NAMESPACE}/cloud-cni"

    def is_named(*flags: str) -> bool:
        done = env.cloudcore("check", "--output=json", *flags)
        if done.returncode not in (0, 3):
            raise LabError(done.stderr)
        checks = json.loads(done.stdout)["checks"]
        return any(name in finding["objects"] for check in checks for finding in check["findings"])

    busy_cluster.remove(env.api)  # an interrupted tour may have left it
    busy_cluster.add_system_daemon_set(env.api, "cloud-cni")
    say(f"DaemonSet {name} tolerates every taint, so its Pending pods on the edges would stall its updates")
    if not is_named():
        raise LabError(f"`cloudcore check` should name {name}")
    say("`cloudcore check` names it")
    if is_named("--fix"):
        raise LabError(f"`cloudcore check --fix` should keep {name} off the edges")
    say("`cloudcore check --fix` gives it a node affinity that leaves the edges out")
    busy_cluster.remove(env.api)


def object_arrives(env: TourEnvironment, say: Say) -> None:
    """An object arrives"""
    env.api.apply(manifests.namespace(NAMESPACE))
    selection = {"apiVersion": "v1", "kind": "ConfigMap", "selector": {"matchLabels": LABELS}}
    env.api.apply(manifests.sync_policy("tills", selection))
    say("SyncPolicy tills sends ConfigMaps labelled app=till to every edge")
    env.api.create(manifests.config_map("offer", {"tea": "2.00"}, LABELS))
    _expect(env, env.nodes, {"offer": {"tea": "2.00"}})
    say("ConfigMap offer is on every edge, with tea at 2.00")
    _expect_receipts(env, env.nodes, "offer")
    say("each edge has a receipt, an ObjectSync that shows the version that it has on disk")


def object_changes(env: TourEnvironment, say: Say) -> None:
    """It changes"""
    env.api.patch("ConfigMap", "offer", {"data": {"tea": "1.50"}})
    _expect(env, env.nodes, {"offer": {"tea": "1.50"}})
    say("tea is 1.50 on every edge")


def object_is_deleted(env: TourEnvironment, say: Say) -> None:
    """It is deleted"""
    env.api.delete("ConfigMap", "offer")
    _expect(env, env.nodes, {})
    until_equal(lambda: env.api.names("ObjectSync"), set(), "the receipts of offer to be deleted")
    say("offer is gone from every edge, and so are its receipts")


def node_catches_up(env: TourEnvironment, say: Say) -> None:
    """A node goes offline and catches up"""
    offline, *others = env.nodes
    before = {"prices": {"tea": "2.00"}, "notice": {"text": "closed on Monday"}}
    for name, data in before.items():
        env.api.create(manifests.config_map(name, data, LABELS))
    _expect(env, env.nodes, before)

    env.disconnect(offline)
    after = {"prices": {"tea": "2.20"}, "hours": {"open": "08:00"}}
    env.api.patch("ConfigMap", "prices", {"data": after["prices"]})
    env.api.delete("ConfigMap", "notice")
    env.api.create(manifests.config_map("hours", after["hours"], LABELS))
    _expect(env, others, after)
    say(f"with the link of {offline} down, prices is edited, notice deleted and hours created")
    if (stored := _config_maps(env, offline)) != before:
        raise LabError(f"{offline} should still serve {before} without its link, but serves {stored}")
    say(f"{offline} still serves what it had")

    env.reconnect(offline)
    _expect(env, [offline], after)
    say(f"the link is back, and {offline} has all three changes")


def bad_edit_is_taken_back(env: TourEnvironment, say: Say) -> None:
    """An edit goes to a canary first, and a bad one is taken back"""
    canary, *others = env.nodes
    stable = _config_maps(env, canary)

    def wait_for(phase: str) -> Json:
        def status_in_phase() -> Json:
            status = env.api.get("EdgeRollout", "tills")["status"]
            return status if status["phase"] == phase else {}

        return until(status_in_phase, f"the rollout to be {phase}")

    def edit(tea: str, *, template: str | None = None) -> None:
        metadata = {"annotations": {"kubetether.io/template": template}}
        env.api.patch("ConfigMap", "prices", {"metadata": metadata, "data": {"tea": tea}})

    env.api.patch("Node", canary, {"metadata": {"labels": {"ring": "canary"}}})
    prices = {"apiVersion": "v1", "kind": "ConfigMap", "names": ["prices"]}
    waves = [{"selector": {"matchLabels": {"ring": "canary"}}}]
    env.api.create(manifests.edge_rollout("tills", prices, waves=waves, soakSeconds=600))
    wait_for("Complete")
    say(
        f"EdgeRollout tills sends each edit of prices to {canary}, and to the others after 10 healthy minutes"
    )

    edit("2.40")
    _expect(env, [canary], stable | {"prices": {"tea": "2.40"}})
    _expect(env, others, stable)
    say(f"tea is edited to 2.40: {canary} has that, and the others keep {stable['prices']['tea']}")

    edit("2.40 {{ node.labels.currency }}", template="true")
    say("a second edit adds each shop's currency, from a label that nobody has set")
    status = wait_for("RolledBack")
    if list(status["causes"]) != [canary] or "currency" not in status["causes"][canary]:
        raise LabError(f"{canary} alone should fail, for its missing label, but the status is {status}")
    say(f"{canary} fails: {status['causes'][canary]}")
    _expect(env, env.nodes, stable)
    say(f"so the rollout takes it back, and tea is {stable['prices']['tea']} on every edge")
    edit(stable["prices"]["tea"])  # a rollback leaves the cluster's ConfigMap as it is


def images_are_pulled(env: TourEnvironment, say: Say) -> None:
    """Images are pre-pulled"""
    good = env.publish("till:2")
    missing = good.removesuffix(":2") + ":3"
    # No checks, so that the tour passes on a machine with a full disk.
    fields = {"labelSelector": {}, "concurrency": len(env.nodes), "checkItems": []}
    env.api.create(manifests.prepull_job("till", [missing, good], **fields))
    say(f"ImagePrePullJob till asks every edge for {good}, and for {missing}, which nobody pushed")
    status = until(lambda: manifests.ended_status(env.api.get("ImagePrePullJob", "till")), "the job to end")
    results = {node["nodeName"]: node.get("imageStatus", []) for node in status["nodeStatus"]}
    for node in env.nodes:
        reported = {result["image"]: result["status"] for result in results.get(node, [])}
        if reported != {missing: "False", good: "True"} or env.images(node) != {good}:
            raise LabError(
                f"{node} should have {good} alone, but has {env.images(node)} and the job's status is {status}"
            )
    say(
        f"every edge has {good}, and the job's status has a result for each image and edge; on {env.nodes[0]}:"
    )
    for result in results[env.nodes[0]]:
        say(f"  {result['image']}: {result['reason']}")
    if status["phase"] != "Failure":
        raise LabError(f"the job should fail for its missing image, but is {status['phase']}")
    say(f"so the job ends in Failure: {status['reason']}")


def next_version_is_a_delta(env: TourEnvironment, say: Say) -> None:
    """An image's next version costs only what has changed"""
    node = env.nodes[1]

    def pull(name: str, image: str) -> Json:
        env.api.create(manifests.prepull_job(name, [image], nodeNames=[node], checkItems=[]))
        status = until(lambda: manifests.ended_status(env.api.get("ImagePrePullJob", name)), "the job to end")
        if status["phase"] != "Completed" or image not in env.images(node):
            raise LabError(f"{node} should have {image}, but the job's status is {status}")
        return status

    # Random bytes do not compress, so all that is saved is due to the delta.
    program = random.Random(0).randbytes(5_000_000)
    first = env.publish(f"{DELTA_REPOSITORY}:1", [{"usr/bin/kiosk": program}])
    say(f"{node} runs with --images-over-link, so its images come from cloudcore and not from the registry")
    whole_bytes = pull(DELTA_JOBS[0], first).get("bytesMoved", 0)
    say(f"{first} has a program of 5 MB, and moves {whole_bytes:,} bytes")

    patched = program[:2_500_000] + random.Random(1).randbytes(4000) + program[2_504_000:]
    second = env.publish(f"{DELTA_REPOSITORY}:2", [{"usr/bin/kiosk": patched}])
    status = pull(DELTA_JOBS[1], second)
    moved_bytes, saved_bytes = status.get("bytesMoved", 0), status.get("bytesSaved", 0)
    if not 0 < moved_bytes < whole_bytes / 100 < saved_bytes:
        raise LabError(
            f"{second} should move under 1% of {whole_bytes} bytes, but the job's status is {status}"
        )
    say(f"{second} changes 4 KB of that program: it moves {moved_bytes:,} bytes, and saves {saved_bytes:,}")


def pipeline_runs(env: TourEnvironment, say: Say) -> None:
    """A pipeline runs commands on the devices"""
    closed, *others = env.nodes
    sign = "{{ folders[node.name] }}/sign.txt"
    write = {"name": "template", "args": {"dest": sign, "content": "{{ node.name }} is open\n"}}
    check = {"name": "command", "args": ["test", "{{ node.name }}", "!=", closed]}
    amend = {"name": "shell", "args": {"cmd": 'echo "but not today" >> "$SIGN"', "env": {"SIGN": sign}}}
    tasks: list[Json] = [
        {"name": "write a sign", "module": write},
        {"block": [{"name": "check", "module": check}], "rescue": [{"name": "amend", "module": amend}]},
    ]
    folders = {node: env.folder(node) for node in env.nodes}
    fields = {"labelSelector": {}, "concurrency": len(env.nodes), "vars": {"folders": folders}}
    env.api.create(manifests.pipeline("till", tasks, **fields))
    say(
        f"Pipeline till writes a sign on every edge, then runs a check that fails on {closed}, and has a rescue"
    )
    status = until(lambda: manifests.ended_status(env.api.get("Pipeline", "till")), "the pipeline to end")
    if status["phase"] != "Succeed":
        raise LabError(f"the rescue should absorb the failure, but the pipeline's status is {status}")
    signs = {node: env.read(node, "sign.txt").splitlines() for node in env.nodes}
    expected = {closed: [f"{closed} is open", "but not today"]} | {
        node: [f"{node} is open"] for node in others
    }
    if signs != expected:
        raise LabError(f"the signs on the edges should be {expected}, but are {signs}")
    for lines in signs.values():
        say(f"  {', '.join(lines)}")
    say(f"the rescue ran on {closed} alone, so the pipeline ends in Succeed")


def node_is_deleted(env: TourEnvironment, say: Say) -> None:
    """A Node is deleted"""
    *others, leaving = env.nodes
    _expect_receipts(env, env.nodes, "prices", "hours")
    env.api.delete("Node", leaving)
    _expect_receipts(env, others, "prices", "hours")
    say(f"the receipts of {leaving} are gone, and those of the other edges remain")
    _expect(env, [leaving], {})
    say(f"{leaving} was connected, so it has dropped its copies")


STEPS = (
    nodes_are_ready,
    cluster_is_checked,
    object_arrives,
    object_changes,
    object_is_deleted,
    node_catches_up,
    bad_edit_is_taken_back,
    images_are_pulled,
    next_version_is_a_delta,
    pipeline_runs,
    node_is_deleted,
)


def take_tour(env: TourEnvironment, console: Console) -> None:
    """Raises at the first step that fails."""
    for number, step in enumerate(STEPS, start=1):
        console.print(f"\n{number}. {(inspect.getdoc(step) or step.__name__).splitlines()[0]}", style="bold")
        started = time.monotonic()
        step(env, lambda text: console.print(f"   {text}"))
        console.print(f"   ok ({time.monotonic() - started:.1f} s)", style="green")


def _config_maps(env: TourEnvironment, node: str) -> dict[str, Json]:
    return {stored["metadata"]["name"]: stored["data"] for stored in env.stored(node, "ConfigMap")}


def _expect(env: TourEnvironment, nodes: Sequence[str], config_maps: dict[str, dict[str, str]]) -> None:
    until_equal(
        lambda: {node: _config_maps(env, node) for node in nodes},
        dict.fromkeys(nodes, config_maps),
        "the edges' ConfigMaps",
    )


def _expect_receipts(env: TourEnvironment, nodes: Sequence[str], *config_maps: str) -> None:
    objects = [env.api.get("ConfigMap", name)["metadata"] for name in config_maps]
    until_equal(
        lambda: {
            receipt["metadata"]["name"]: receipt.get("status", {}).get("objectResourceVersion")
            for receipt in env.api.list("ObjectSync")
        },
        {f"{node}.{metadata['uid']}": metadata["resourceVersion"] for node in nodes for metadata in objects},
        "the versions in the receipts",
    )
