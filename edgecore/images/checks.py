"""A job's `checkItems`: whether the device has enough free CPU, memory and disk for a pull."""

import asyncio
import math
from collections.abc import Iterable
from pathlib import Path

from bus.registry.errors import ImageError
from edgecore.images.backend import ImageBackend
from edgecore.images.disk import used_and_total_bytes
from kubetether.logs import printable

_PROC = Path("/proc")
_CPU_SAMPLE_SECONDS = 1.0


async def run_checks(names: Iterable[str], backend: ImageBackend, max_used_percent: float) -> str:
    """Returns every failure as one text, which is empty if all pass. A check that cannot be measured fails."""
    failures = []
    for name in dict.fromkeys(names):
        try:
            used_percent, what = await _measure(name, backend)
        except (ImageError, OSError, ValueError, LookupError) as error:
            failures.append(f"{printable(name, 40)} check failed: {error}")
            continue
        if used_percent > max_used_percent:
            # Rounded up, so that the figure never reads as equal to the threshold.
            figure = math.ceil(used_percent * 10) / 10
            failures.append(
                f"{name} check failed: {what} is {figure:g}% used, above the limit of {max_used_percent:g}%"
            )
    return "; ".join(failures)


async def _measure(name: str, backend: ImageBackend) -> tuple[float, str]:
    match name:
        case "cpu":
            before = (_PROC / "stat").read_text()
            await asyncio.sleep(_CPU_SAMPLE_SECONDS)
            return cpu_used_percent(before, (_PROC / "stat").read_text()), "the CPU"
        case "mem":
            return memory_used_percent((_PROC / "meminfo").read_text()), "memory"
        case "disk":
            folder = await backend.folder()
            return await asyncio.to_thread(disk_used_percent, folder), f"the disk of {folder}"
    raise ValueError("this node knows only the checks cpu, mem and disk")


def cpu_used_percent(stat_before: str, stat_after: str) -> float:
    """Over all cores, between two readings of /proc/stat. Waiting for a disk counts as idle."""
    # The columns after the eighth, for guests, are already counted in the first two.
    before, after = (map(int, text.split()[1:9]) for text in (stat_before, stat_after))
    ticks = [max(late - early, 0) for early, late in zip(before, after, strict=True)]
    return _percent(sum(ticks) - ticks[3] - ticks[4], sum(ticks))


def memory_used_percent(meminfo: str) -> float:
    """Cache that the kernel can drop counts as free."""
    sizes = dict(line.split()[:2] for line in meminfo.splitlines())
    total = int(sizes["MemTotal:"])
    return _percent(total - int(sizes["MemAvailable:"]), total)


def disk_used_percent(folder: Path) -> float:
    return _percent(*used_and_total_bytes(folder))


def _percent(used: int, total: int) -> float:
    if total <= 0:
        raise ValueError("the system gives no figure for it")
    return 100 * used / total
