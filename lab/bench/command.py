"""Chooses scenarios, gives each a fresh cluster, and prints the table."""

import argparse
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from lab import manifests
from lab.bench import (
    broadcast,
    churn,
    contacts,
    fanout,
    growth,
    handover,
    hostile,
    image_transfers,
    large_policy,
    latency,
    loop,
    memory,
    outage,
    pipeline,
    pod_idle,
    pods,
    prepull,
    rollout,
    scale,
    services,
    shard_memory,
    silence,
    slow_links,
    statuses,
    streams,
    templates,
    traffic,
    unread,
    unwanted,
)
from lab.bench.chart import read_chart, update_chart
from lab.bench.figures import Figure, table
from lab.bench.fixture import Fixture
from lab.bench.meters import describe_machine
from lab.servers.cluster import Cluster
from lab.site import Installation, Site
from lab.waiting import LabError
from lab.world.world import why_no_world

Run = Callable[[Fixture], Iterable[Figure]]


class Scenario(NamedTuple):
    description: str
    run: Run
    mostly_waits: bool = False  # such scenarios run at the same time, on one site
    tls: bool = False  # the broker is that of `cloudcore broker-config`, and not an open one


SCENARIOS = {
    "edit": Scenario("bytes for a small edit of a large object", traffic.edit, mostly_waits=True),
    "template-edit": Scenario("bytes for an edit of a template, and of a label", templates.edit),
    "idle": Scenario("TCP payload a day on an idle link", traffic.idle, mostly_waits=True),
    "silence": Scenario(
        "time to notice a dead node, by default and metered", silence.silence, mostly_waits=True
    ),
    "outage": Scenario("time to catch up after an outage", outage.outage, mostly_waits=True),
    "contacts": Scenario(
        "what 30 s contacts at 64 kbit/s deliver", contacts.contacts, mostly_waits=True, tls=True
    ),
    "resets": Scenario(
        "late edits on a link that is reset every 5 s", contacts.resets, mostly_waits=True, tls=True
    ),
    "overtaking": Scenario(
        "time for a small edit behind a large object", slow_links.overtaking, mostly_waits=True, tls=True
    ),
    "slow-link": Scenario(
        "time for one object at 2,400 bit/s", slow_links.slow_link, mostly_waits=True, tls=True
    ),
    "statuses": Scenario(
        "acks beside more statuses than the link carries", statuses.statuses, mostly_waits=True, tls=True
    ),
    "resume": Scenario("bytes sent twice when a large object is interrupted", contacts.resume, tls=True),
    "streams": Scenario("speed, memory and priority of streams", streams.streams, tls=True),
    "reconnect": Scenario("bytes to reconnect with nothing changed", traffic.reconnect),
    "services": Scenario("bytes for other teams' Services and other shops' pods", services.services),
    "latency": Scenario("time from an API write to the edge's disk", latency.latency),
    "fanout": Scenario("time for 20 changes to reach 100 nodes (workload W)", fanout.fanout),
    "fanout-real": Scenario("the same with 100 real edgecores and local watchers", fanout.fanout_real),
    "memory": Scenario("edgecore's resident memory", memory.memory),
    "unread": Scenario("edgecore's memory under local clients that never read", unread.unread),
    "unwanted": Scenario("cloudcore's memory among other teams' Secrets", unwanted.unwanted),
    "prepull": Scenario("time and status writes for a job over 1,000 nodes", prepull.prepull),
    "image-cuts": Scenario(
        "bytes sent twice when a layer is interrupted, and edits beside it", image_transfers.cuts, tls=True
    ),
    "image-fleet": Scenario("downloads and recipes for a 100 MB image on 50 nodes", image_transfers.fleet),
    "image-memory": Scenario("memory while a 1 GB layer is rebuilt", image_transfers.memory),
    "rollout": Scenario("time and writes for four waves over 1,000 nodes", rollout.rollout),
    "pipeline": Scenario("time for ten trivial tasks on 200 nodes", pipeline.pipeline),
    "loop": Scenario("a device's CPU for ten times the items in a loop", loop.loop),
    "broadcast": Scenario("CPU and time for one change to reach 1,000 nodes", broadcast.broadcast),
    "growth-nodes": Scenario("time and memory for ten times the nodes", growth.nodes),
    "growth-objects": Scenario("time and memory for ten times the objects on a node", growth.objects),
    "churn": Scenario("memory over 10,000 reconnects under edits", churn.churn),
    "handover": Scenario("time for replicas to take over from one that stops or dies", handover.handover),
    "hostile": Scenario("latency and memory beside a node that sends the worst that it can", hostile.hostile),
    "crowd": Scenario("5,000 nodes on one replica, and a broker restart under them", scale.crowd),
    "large-policy": Scenario(
        "the loop's longest turn under 500 objects for 5,000 nodes", large_policy.one_replica
    ),
    "large-policy-replicas": Scenario("the same with three replicas", large_policy.three_replicas),
    "template-fleet": Scenario("memory and time for a template on 5,000 nodes", templates.fleet),
    "shard-memory": Scenario("a replica's memory alone, and as one of three", shard_memory.shard_memory),
}

# These run real pods, so each has a World of its own, in private namespaces.
POD_SCENARIOS = {
    "pod-start": "time from a pod's creation to Running (needs root)",
    "pod-idle": "IP bytes, memory and disk writes with one pod, by default and metered (needs root)",
    "pod-mount": "time from the edge's disk to a pod's mounted file (needs root)",
    "pod-dns": "time for a DNS lookup, against CoreDNS (needs root)",
    "pod-shop": "memory with the example shop, and IP bytes of a pod's request (needs root)",
    "pod-top": "IP bytes of `kubectl top`, and time to its first values (needs root)",
    "image-bytes": "IP bytes of a first image and of real updates, and the bases' disk (needs root)",
    "readings": "IP bytes and disk writes of a status that changes every second (needs root)",
    "kubectl": "time and memory for kubectl exec and cp, and the cost of an idle shell (needs root)",
}

_GROWTH = ("growth-nodes", "growth-objects")

Outcomes = dict[str, list[Figure] | Exception]


def main(argv: Sequence[str]) -> int:
    """Returns 0 only if every scenario that can run here ran and reached its targets."""
    names, options = _parse(argv)
    _allow_many_files()
    runs = {name: one.run for name, one in SCENARIOS.items()}
    runs["crowd"] = partial(scale.crowd, node_count=options.crowd_nodes, hold_seconds=options.crowd_seconds)
    runs["template-fleet"] = partial(templates.fleet, node_count=options.crowd_nodes)
    runs["large-policy"] = partial(large_policy.one_replica, node_count=options.crowd_nodes)
    runs["large-policy-replicas"] = partial(
        large_policy.three_replicas, node_count=options.crowd_nodes, connected=options.connected
    )
    machine = describe_machine()
    outcomes: Outcomes = {}
    for group in _groups(names):
        needs_world = group[0] in POD_SCENARIOS
        if needs_world and (reason := why_no_world()):
            print(f"Skipping {group[0]}: {reason}", file=sys.stderr)
            continue
        print(f"Running {', '.join(group)}", file=sys.stderr)
        started = time.monotonic()
        finished = _run_in_world(group[0], options.idle_seconds) if needs_world else _run_group(group, runs)
        outcomes |= finished
        if options.plot:
            update_chart(
                options.plot, {name: some for name, some in finished.items() if isinstance(some, list)}
            )
        print(f"  took {time.monotonic() - started:.0f} s", file=sys.stderr)
    print(f"\n{machine}\n")
    return report(outcomes)


def report(outcomes: Outcomes) -> int:
    figures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, list)}
    print(table(figures))
    faults = [f"{name} failed: {error}" for name, error in outcomes.items() if name not in figures]
    faults += [f"Missed: {one.measure}" for some in figures.values() for one in some if not one.reached]
    for fault in faults:
        print(f"\n{fault}", file=sys.stderr)
    return 1 if faults else 0


def _groups(names: Sequence[str]) -> list[list[str]]:
    """The scenarios of a group run at the same time, on one site."""
    waiting = [name for name in names if name in SCENARIOS and SCENARIOS[name].mostly_waits]
    shared = ([name for name in waiting if SCENARIOS[name].tls == tls] for tls in (False, True))
    return [group for group in (*shared, *([name] for name in names if name not in waiting)) if group]


def _allow_many_files() -> None:
    """The broker and the nodes, which inherit this, hold thousands of connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _print_figure(name: str, figure: Figure) -> Figure:
    """Prints it at once, so that a run that fails or is interrupted later loses nothing."""
    print(
        "\n".join(line for line in table({name: [figure]}).splitlines() if line.startswith("| `")),
        file=sys.stderr,
    )
    return figure


def _parse(argv: Sequence[str]) -> tuple[list[str], argparse.Namespace]:
    known = {name: one.description for name, one in SCENARIOS.items()} | POD_SCENARIOS
    parser = argparse.ArgumentParser(
        prog="python -m lab bench",
        description="Measures bytes, speed and memory, and exits with 1 if a target is missed.",
        epilog="scenarios:\n" + "\n".join(f"  {name:16}{description}" for name, description in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="the scenarios to run, where growth means both growth-* scenarios; all by default",
    )
    parser.add_argument(
        "--idle-seconds",
        type=float,
        default=pod_idle.IDLE_SECONDS,
        metavar="N",
        help="how long pod-idle measures; its targets for bytes apply only at the default, %(default)s, or more",
    )
    parser.add_argument(
        "--crowd-seconds",
        type=float,
        default=scale.HOLD_SECONDS,
        metavar="N",
        help="how long crowd keeps its nodes connected; the targets for drop-outs apply only at the default, "
        "the default, %(default)s, or more",
    )
    parser.add_argument(
        "--crowd-nodes",
        type=int,
        default=scale.NODES,
        metavar="N",
        help="how many nodes crowd, large-policy and template-fleet make; their targets apply only at "
        "the default, %(default)s, or more",
    )
    parser.add_argument(
        "--connected",
        type=int,
        default=large_policy.CONNECTED,
        metavar="N",
        help="how many nodes are connected in large-policy-replicas; %(default)s by default",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the figures in this SVG, which keeps the bars of other scenarios",
    )
    options = parser.parse_args(argv)
    for flag, seconds in (
        ("--idle-seconds", options.idle_seconds),
        ("--crowd-seconds", options.crowd_seconds),
    ):
        if not 0 < seconds <= 86_400:
            parser.error(f"{flag} must be above 0 and at most a day")
    for flag, count in (("--crowd-nodes", options.crowd_nodes), ("--connected", options.connected)):
        if not 0 < count <= 100_000:
            parser.error(f"{flag} must be from 1 to 100,000")
    if options.plot:
        try:
            read_chart(options.plot)
        except (LabError, OSError) as error:
            parser.error(f"--plot: {error}")
        if not options.plot.parent.is_dir():
            parser.error(f"--plot: there is no folder {options.plot.parent}")
    asked = [part for name in options.names for part in (_GROWTH if name == "growth" else [name])]
    if unknown := [name for name in asked if name not in known]:
        parser.error(f"there is no scenario {unknown[0]!r}; choose from {', '.join(known)}")
    return [name for name in known if name in asked or not asked], options


def _run_in_world(name: str, idle_seconds: float) -> Outcomes:
    folder = Path(tempfile.mkdtemp(prefix="kubetether-bench-"))
    failed = False
    try:
        return {
            name: [_print_figure(name, figure) for figure in pods.run_isolated(name, folder, idle_seconds)]
        }
    except (LabError, OSError) as error:
        failed = True
        print(f"  failed; the logs are in {folder}", file=sys.stderr)
        return {name: error}
    finally:
        if not failed:
            shutil.rmtree(folder, ignore_errors=True)


def _run_group(names: Sequence[str], runs: Mapping[str, Run]) -> Outcomes:
    folder = Path(tempfile.mkdtemp(prefix="kubetether-bench-"))
    leftovers = folder
    try:
        # Unlike an executor's, these threads are daemons, so Ctrl-C does not wait for a scenario to end.
        with (
            Cluster(folder) as cluster,
            Site(Installation(cluster), folder, open_broker=not SCENARIOS[names[0]].tls) as site,
            ThreadPool(len(names)) as threads,
        ):
            outcomes = dict(
                zip(names, threads.map(lambda name: _run(name, runs[name], site), names), strict=True)
            )
        if any(isinstance(outcome, Exception) for outcome in outcomes.values()):
            leftovers = folder / "etcd"
            print(f"  failed; the logs are in {folder}", file=sys.stderr)
        return outcomes
    finally:
        shutil.rmtree(leftovers, ignore_errors=True)


def _run(name: str, run: Run, site: Site) -> list[Figure] | Exception:
    try:
        site.api.create(manifests.namespace(name))
        return [_print_figure(name, figure) for figure in run(Fixture(site, name))]
    except (LabError, OSError) as error:
        return error
