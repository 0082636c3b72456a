"""What the benchmark reads: a link's bytes, a store's rows, and a process's CPU time and memory."""

import os
import platform
import re
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from edgecore.store.database import FILE_NAME
from lab.client import Client, Json
from lab.process import Process
from lab.site import Edge
from lab.waiting import DEFAULT_TIMEOUT_SECONDS, until
from proto.compression import compress

# Several times the half second after which a delayed ack is sent, and far less than a heartbeat.
QUIET_SECONDS = 2.0

Metered = Mapping[str, Process | Sequence[Process]]  # several under one name are added up


class CountedLink(Protocol):
    @property
    def bytes_total(self) -> int: ...


def bytes_once_quiet(link: CountedLink) -> int:
    """The link's total, once nothing has crossed it for a while."""
    total, since = link.bytes_total, time.monotonic()

    def is_quiet() -> bool:
        nonlocal total, since
        if link.bytes_total != total:
            total, since = link.bytes_total, time.monotonic()
        return time.monotonic() - since >= QUIET_SECONDS

    until(is_quiet, "the link to go quiet")
    return total


class StorePoller:
    """An edge's store.db, read from outside. SQLite shows a row only once its commit is synced."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def count(self) -> int:
        return int(
            self._db.execute("SELECT count(*) FROM objects WHERE kind = 'v1/ConfigMap'").fetchall()[0][0]
        )

    def compressed_bytes(self, name: str | None = None) -> int:
        """The size of one ConfigMap or of all, each compressed as cloudcore sends it."""
        query = "SELECT body FROM objects WHERE kind = 'v1/ConfigMap' AND name = coalesce(?, name)"
        return sum(len(compress(body)) for (body,) in self._db.execute(query, (name,)).fetchall())

    def wait_for(
        self, config_map: Json, poll_seconds: float = 0.01, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    ) -> float:
        """Returns the `time.monotonic()` at which this version was first seen."""
        metadata = config_map["metadata"]
        query = "SELECT cloud_version FROM objects WHERE kind = 'v1/ConfigMap' AND namespace = ? AND name = ?"
        key, expected = (metadata["namespace"], metadata["name"]), [(metadata["resourceVersion"],)]
        what = f"version {metadata['resourceVersion']} of {metadata['name']} to reach the edge's disk"
        until(
            lambda: self._db.execute(query, key).fetchall() == expected,
            what,
            timeout_seconds,
            pause_seconds=poll_seconds,
        )
        return time.monotonic()


@contextmanager
def open_store(edge: Edge) -> Iterator[StorePoller]:
    with closing(sqlite3.connect(f"{(edge.data_dir / FILE_NAME).as_uri()}?mode=ro", uri=True)) as db:
        yield StorePoller(db)


class CpuMeter:
    """Adds up the user and system time that processes spend inside `running()`."""

    def __init__(self, processes: Metered) -> None:
        self.latest: dict[str, float] = {}  # the seconds of the last `running()` alone
        self._processes = processes
        self._total: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def running(self) -> Iterator[None]:
        before = self._read()
        yield
        self.latest = {name: (now - before[name]) / 1e9 for name, now in self._read().items()}
        for name, seconds in self.latest.items():
            self._total[name] += seconds

    def seconds(self, per: int = 1) -> dict[str, float]:
        return {name: seconds / per for name, seconds in self._total.items()}

    def _read(self) -> dict[str, int]:
        return {
            name: sum(map(_cpu_nanoseconds, [some] if isinstance(some, Process) else some))
            for name, some in self._processes.items()
        }


def _cpu_nanoseconds(process: Process) -> int:
    """Of all its threads. /proc counts in ticks of 10 ms, which is too coarse for one round of a scenario."""
    return time.clock_gettime_ns(~process.pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives on Linux


def cpu_seconds_with_children(process: Process) -> float:
    """A child counts once it has ended."""
    after_name = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, after_name[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_mebibytes(process: Process, *, peak: bool = False) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) / 1024


class PeakMemoryMeter:
    """What each process has added at its peak, since this meter was made."""

    def __init__(self, processes: Mapping[str, Process]) -> None:
        self._processes = processes
        self._before = {name: resident_mebibytes(process) for name, process in processes.items()}

    def added_mebibytes(self) -> dict[str, float]:
        return {
            name: resident_mebibytes(process, peak=True) - self._before[name]
            for name, process in self._processes.items()
        }


def written_bytes(process: Process) -> int:
    """The bytes that it has written to disk, its log included, in whole pages."""
    return int(Path(f"/proc/{process.pid}/io").read_text().partition("\nwrite_bytes:")[2].split()[0])


def api_writes(api: Client, plural: str, subresource: str = "") -> Counter[str]:
    """By verb, as the API server counts them. So a write that failed or changed nothing counts too."""
    labels = f'resource="{plural}".*subresource="{subresource}",verb="(POST|PUT|PATCH|APPLY|DELETE)"'
    line, writes = rf"^apiserver_request_total\{{.*,{labels}.*\}} (\d+)$", Counter[str]()
    for verb, count in re.findall(line, api.request_text("GET", "/metrics"), re.MULTILINE):
        writes[verb] += int(count)
    return writes


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory_gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} with "
        f"{memory_gibibytes:.0f} GiB and Python {platform.python_version()}; "
        f"the load average before the run was {os.getloadavg()[0]:.1f}."
    )
