"""What a real edgecore gets done on a link of 64 kbit/s that keeps going away."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from lab.bench.figures import COUNT, PERCENT, Figure, spread
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import bytes_once_quiet, open_store
from lab.servers.relay import RateLimitedRelay, Relay
from lab.site import Edge
from lab.waiting import LabError, until

_BITS_PER_SECOND = 64_000
_CONTACT_SECONDS = 30
_ABSENCE_SECONDS = 47
_CONTACTS = 3
_CONTACT_BYTES = _BITS_PER_SECOND // 8 * _CONTACT_SECONDS
_WAITING_OBJECTS = 250  # more than all the contacts can carry, so that each is full
_COMMIT_SECONDS = 2  # for what arrived last to reach the disk

_LARGE_BYTES = 900_000
_RESUME_TIMEOUT_SECONDS = 300

_RESET_SECONDS = 5
_RESETS = 22


def contacts(fixture: Fixture) -> Iterator[Figure]:
    absences = {"refused": Relay.refuse, "stalled": Relay.stall}
    edges, links = zip(*(fixture.add_limited_edge(how) for how in absences), strict=True)
    fixture.add_policy()
    for link, leave in zip(links, absences.values(), strict=True):
        link.bits_per_second = _BITS_PER_SECOND
        leave(link)
    first_contact_at = time.monotonic() + _ABSENCE_SECONDS
    fixture.create(range(_WAITING_OBJECTS), 4000)
    _sleep_until(first_contact_at)
    with ThreadPoolExecutor(len(edges)) as threads:
        kept = list(threads.map(_kept_bytes, edges, links, absences.values()))
    for how, link, each in zip(absences, links, kept, strict=True):
        shares = ", ".join(f"{size / _CONTACT_BYTES:.1%}" for size in each)
        yield Figure(
            f"Capacity lost in a {_CONTACT_SECONDS} s contact at 64 kbit/s, after {_ABSENCE_SECONDS} s {how}",
            100 * (1 - min(each) / _CONTACT_BYTES),
            20,
            PERCENT,
            f"worst of {_CONTACTS}; of {_CONTACT_BYTES:,} B each, they stored {shares}; "
            f"{link.bytes_total:,} B spent in all",
        )


def _kept_bytes(edge: Edge, link: RateLimitedRelay, leave: Callable[[Relay], None]) -> list[int]:
    """The compressed size of the objects that each contact added to the store."""
    kept: list[int] = []
    with open_store(edge) as store:
        for number in range(_CONTACTS):
            if number:
                time.sleep(_ABSENCE_SECONDS - _COMMIT_SECONDS)
            link.restore()
            time.sleep(_CONTACT_SECONDS)
            leave(link)
            time.sleep(_COMMIT_SECONDS)
            kept.append(store.compressed_bytes() - sum(kept))
    return kept


def resume(fixture: Fixture) -> Iterator[Figure]:
    edge, link = fixture.add_limited_edge()
    fixture.add_policy()
    bytes_once_quiet(link)
    link.bits_per_second = _BITS_PER_SECOND

    def go_away() -> None:
        link.refuse()
        time.sleep(_ABSENCE_SECONDS)
        link.restore()

    def kill_edgecore() -> None:
        edge.kill()
        edge.start()

    def kill_cloudcore() -> None:
        fixture.site.cloud.kill()
        fixture.site.cloud.start()

    def wait_for_quarters(count: int) -> None:
        goal = before + count * _LARGE_BYTES / 4
        until(lambda: link.bytes_down >= goal, f"{count}/4 of the object to be sent", _RESUME_TIMEOUT_SECONDS)

    before, started = link.bytes_down, time.monotonic()
    large = fixture.create_incompressible("large", _LARGE_BYTES)
    for number, interrupt in enumerate((go_away, kill_edgecore, kill_cloudcore), 1):
        wait_for_quarters(number)
        interrupt()
    with open_store(edge) as store:
        seconds = store.wait_for(large, 0.1, _RESUME_TIMEOUT_SECONDS) - started
        needed = store.compressed_bytes()
    sent = link.bytes_down - before
    yield Figure(
        "A 900 KB object across an absence and a kill of each program: bytes beyond its size",
        100 * (sent / needed - 1),
        10,
        PERCENT,
        f"{sent:,} B sent down for {needed:,} B compressed, in {seconds:.0f} s",
    )


def resets(fixture: Fixture, count: int = _RESETS) -> Iterator[Figure]:
    edge, link = fixture.add_limited_edge()
    fixture.add_policy()
    (name,) = fixture.create(range(1), 100)
    fixture.wait_stored(edge, 1)
    link.bits_per_second = _BITS_PER_SECOND
    delays, connections = [], link.connections_accepted
    with open_store(edge) as store:
        for _ in range(count):
            link.cut()
            reset_at = time.monotonic()
            edited = fixture.write(name, {"edit": random_text(10)})
            with suppress(LabError):  # it is late
                left_seconds = reset_at + _RESET_SECONDS - time.monotonic()
                delays.append(store.wait_for(edited, timeout_seconds=left_seconds) - reset_at)
            _sleep_until(reset_at + _RESET_SECONDS)
    in_time = [seconds for seconds in delays if seconds < _RESET_SECONDS]
    yield Figure(
        f"Edits that miss the next reset, of {count}, with TCP reset every {_RESET_SECONDS} s",
        count - len(in_time),
        2,
        COUNT,
        f"from the reset to the disk: {spread(in_time) if in_time else 'never'}; "
        f"{link.connections_accepted - connections} connections",
    )


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))
