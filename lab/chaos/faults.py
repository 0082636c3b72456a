"""Does to real processes what the plan says, and mends each fault when its time is up."""

import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO

from lab.chaos.plan import Fault, Kind, Lane, Part
from lab.chaos.stores import back_up, replace_store
from lab.chaos.witness import Witness
from lab.process import Process
from lab.relay import Relay
from lab.site import Cloud, Site
from lab.waiting import LabError


class Faults:
    def __init__(
        self, site: Site, clouds: Sequence[Cloud], victims: Sequence[Witness], timeline: TextIO
    ) -> None:
        self.counts: Counter[Kind] = Counter()
        self._site = site
        self._clouds = clouds
        self._victims = victims
        self._timeline = timeline
        self._lock = threading.Lock()
        self._backups = [back_up(victim.edge.data_dir) for victim in victims]

    def run(self, lane: Lane, faults: Sequence[Fault], stop: threading.Event) -> None:
        started = time.monotonic()
        for fault in faults:
            if stop.wait(started + fault.at_seconds - time.monotonic()):
                return
            with self._lock:
                self.counts[fault.kind] += 1
                what = f"{fault.kind} ({lane.number}) for {fault.seconds:.1f} s"
                print(time.strftime("%H:%M:%S"), what, file=self._timeline, flush=True)
            with self._strike(lane, fault.kind):
                stop.wait(fault.seconds)

    def _strike(self, lane: Lane, kind: Kind) -> AbstractContextManager[None]:
        if lane.part is Part.LINK:
            link = self._victims[lane.number].edge.link
            return _broken(link, {Kind.CUT: link.cut, Kind.REFUSE: link.refuse}.get(kind, link.stall))
        if kind is Kind.FILL_DISK:
            return full_disk(self._victims[lane.number].edge)
        if lane.part is Part.DEVICE:
            return self._crashed(lane.number, kind)
        if kind is Kind.FREEZE_CLOUDCORE:
            return _frozen(self._clouds[lane.number])
        if kind is Kind.KILL_CLOUDCORE:
            return _killed(self._clouds[lane.number])
        if kind is Kind.KILL_BROKER:
            assert isinstance(self._site.broker, Process)
            return _killed(self._site.broker)
        cluster = self._site.cluster
        return _killed(cluster.etcd if kind is Kind.KILL_ETCD else cluster.apiserver)

    @contextmanager
    def _crashed(self, number: int, kind: Kind) -> Iterator[None]:
        victim = self._victims[number]
        with _killed(victim.edge):
            earlier, self._backups[number] = self._backups[number], back_up(victim.edge.data_dir)
            if kind is not Kind.KILL_EDGECORE:
                with victim.losing_store():
                    replace_store(victim.edge.data_dir, earlier if kind is Kind.ROLL_BACK else None)
            yield


@contextmanager
def full_disk(process: Process) -> Iterator[None]:
    """A limit on the size of files needs no root. At zero, every write to a file fails."""
    _require_running(process)
    limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    yield
    _require_running(process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)


@contextmanager
def _broken(link: Relay, break_it: Callable[[], None]) -> Iterator[None]:
    break_it()
    yield
    link.mend()


@contextmanager
def _frozen(process: Process) -> Iterator[None]:
    process.pause()
    yield
    process.resume()


@contextmanager
def _killed(process: Process) -> Iterator[None]:
    _require_running(process)
    process.kill()
    yield
    # cloudcore's readiness hangs on other lanes, and to be killed while it starts is a fault like any other.
    process.start(wait=not isinstance(process, Cloud))


def _require_running(process: Process) -> None:
    if not process.running:
        raise LabError(f"{process.name} ended by itself; see {process.log_path}")
