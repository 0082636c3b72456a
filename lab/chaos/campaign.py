"""One campaign from start to end: set up, inject faults, let everything recover, and check the guarantees."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lab import manifests
from lab.chaos import slow_link
from lab.chaos.api_faults import POLICY
from lab.chaos.checker import JOB_KINDS, Checker
from lab.chaos.faults import FaultInjector
from lab.chaos.load import ConfigMapLoad, JobLoad
from lab.chaos.plan import FaultKind, make_plan
from lab.chaos.rollout_checker import RolloutChecker
from lab.chaos.rollout_load import RolloutLoad
from lab.chaos.rounds import WAVES
from lab.chaos.sabotage import sabotage
from lab.chaos.threads import ThreadGroup
from lab.process import Process
from lab.servers.cluster import Cluster
from lab.servers.registry import Registry
from lab.servers.relay import SlowRelay
from lab.site import Edge, Installation, Site
from lab.waiting import LabError, until_equal

_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class CampaignOptions:
    seed: int = 1
    faults: int = 1000
    replicas: int = 1
    edges: int = 6  # that get faults; the edges `calm` and `slow` come on top
    large_bytes: int = 2**20
    sabotage: str | None = None


@dataclass(frozen=True)
class CampaignResult:
    """Nothing in `violations` depends on how fast the machine is. The caller checks the times against its deadlines."""

    violations: list[str]
    faults: Counter[FaultKind]
    seen: Counter[str]
    fault_seconds: float
    sync_seconds: float
    transfer: slow_link.LargeTransfer


def run_campaign(folder: Path, options: CampaignOptions) -> CampaignResult:
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(folder / "cluster"))
        registry = stack.enter_context(Registry(folder / "registry"))
        # The slow link must see MQTT's packets to lose them whole, so the broker speaks no TLS.
        site = stack.enter_context(Site(Installation(cluster), folder, open_broker=True))
        clouds = [site.cloud, *(site.add_replica() for _ in range(options.replicas - 1))]
        for cloud in clouds if options.sabotage else ():
            sabotage(cloud, str(options.sabotage))
            cloud.restart()
        link = SlowRelay(
            site.broker.port,
            bits_per_second=slow_link.BITS_PER_SECOND,
            round_trip_seconds=slow_link.ROUND_TRIP_SECONDS,
            loss=slow_link.LOSS,
            seed=options.seed,
        )
        edges = _add_edges(site, stack.enter_context(link), options)
        command_logs = folder / "marks"
        command_logs.mkdir()
        writes = ConfigMapLoad(site.api, options.seed)
        jobs = JobLoad(site.api, registry, command_logs, list(site.edges), options.seed)
        checker = Checker(site.api, edges, writes.deleted_uids)
        slow, calm, *targets = checker.observers.values()
        waves = {"slow": 2, "calm": WAVES} | {one.edge.name: at % WAVES + 1 for at, one in enumerate(targets)}
        rollout_checker = RolloutChecker(site.api, checker.observers, waves, checker.report_violation)
        rollout = RolloutLoad(site.api, rollout_checker, options.seed)
        site.api.create(manifests.sync_policy(POLICY))
        writes.create_all()
        rollout.create_all()
        faults = FaultInjector(site, clouds, targets, stack.enter_context((folder / "faults.log").open("w")))
        calm_seconds = slow_link.expected_seconds(options.large_bytes)
        plan = make_plan(options.seed, options.faults, options.edges, options.replicas, calm_seconds)

        def start_lanes(lanes: ThreadGroup, *, shared: bool) -> None:
            for lane, own in plan.items():
                if lane.component.is_shared == shared:
                    lanes.start(partial(faults.run, lane, own))

        with ThreadGroup(*checker.workers(), *rollout_checker.workers()):
            started = time.monotonic()
            # The rollout's load may be waiting for an answer, which must not count as time to be in sync.
            with ThreadGroup(rollout.run):
                with ThreadGroup(writes.run, jobs.run), ThreadGroup() as lanes:
                    start_lanes(lanes, shared=False)
                    # No node stays Ready without cloudcore, so faults in shared components start after the transfer.
                    transfer = slow_link.measure_transfer(
                        site.api, slow, calm, options.large_bytes, checker.report_violation
                    )
                    start_lanes(lanes, shared=True)
                    lanes.wait()
                    faults_ended = time.monotonic()
                _wait_for_no_problems(checker.out_of_sync, "every edge to be in sync", checker)
                sync_seconds = time.monotonic() - faults_ended
            jobs.prepull("last", list(site.edges), _TIMEOUT_SECONDS)
            jobs.pipeline("last", list(site.edges), _TIMEOUT_SECONDS)
            rollout.finish()
            _wait_for_no_problems(
                lambda: checker.unsettled() + checker.out_of_sync() + rollout_checker.unsettled(),
                "all to settle",
                checker,
            )
            checker.audit()
            rollout_checker.audit()

        seen = sum((observer.counts for observer in checker.observers.values()), writes.counts)
        seen.update(rollout.counts + rollout_checker.counts)
        seen.update(_job_phases(site, checker))
        seen["commands run"] = checker.check_commands(command_logs)
        seen["messages on the slow link"], seen["of them lost"] = link.messages, link.messages_lost
        _check_health([*clouds, *edges], checker)
        return CampaignResult(
            list(checker.violations), faults.counts, seen, faults_ended - started, sync_seconds, transfer
        )


def _add_edges(site: Site, link: SlowRelay, options: CampaignOptions) -> list[Edge]:
    relays = {"slow": link, "calm": None} | {f"edge-{n}": site.add_relay() for n in range(options.edges)}
    edges = [site.own(Edge(site, name, relay, ["--allow-tasks"])) for name, relay in relays.items()]
    token = site.installation.token

    def bring_up(edge: Edge) -> Edge:
        edge.join(token=token)
        edge.environment["CHAOS_NODE"] = edge.name
        if options.sabotage:
            sabotage(edge, options.sabotage)
        edge.start()
        edge.wait_synced()
        return edge

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(bring_up, edges))


def _wait_for_no_problems(problems: Callable[[], list[str]], what: str, checker: Checker) -> None:
    try:
        until_equal(problems, [], what, _TIMEOUT_SECONDS)
    except LabError as error:
        checker.report_violation(str(error))


def _job_phases(site: Site, checker: Checker) -> Counter[str]:
    """Any job may fail under faults, but not the two that began after them."""
    phases: Counter[str] = Counter()
    for kind in JOB_KINDS:
        for job in site.api.list(kind):
            status = job.get("status", {})
            phases[f"{kind}s in the phase {status.get('phase')}"] += 1
            if job["metadata"]["name"] == "last" and status.get("phase") not in ("Completed", "Succeed"):
                checker.report_violation(f"the {kind} after the faults did not succeed: {status}")
    return phases


def _check_health(processes: Sequence[Process], checker: Checker) -> None:
    for process in processes:
        if not process.running:
            checker.report_violation(f"{process.name} ended by itself; see {process.log_path}")
        if "Traceback" in process.log():
            checker.report_violation(f"there is a traceback in {process.log_path}")
