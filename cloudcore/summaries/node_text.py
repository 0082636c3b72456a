"""The text of `cloudcore status` and `describe`. Whatever came from a node or a Lease passes through `printable`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cloudcore.controllers.nodes.traffic import OBJECTS, Traffic
from cloudcore.controllers.nodes.vitals import PendingObject, Vitals
from cloudcore.summaries.delivery import KnownState
from cloudcore.summaries.node_budget import BudgetUse
from cloudcore.summaries.node_row import STATES, NodeRow
from cloudcore.summaries.rollout import NodeRevision
from cloudcore.summaries.tables import column_widths, table_lines
from kubetether.durations import short_duration
from kubetether.logs import printable
from kubetether.sizes import format_size

PAUSED = "Delivery is paused until you run `cloudcore resume`."

_MAX_HELD_NAMED = 10
_MAX_SECONDS = 253402300799  # the end of the year 9999


def size(count_bytes: int) -> str:
    """One word, for a table."""
    return format_size(count_bytes).replace(" ", "")


def _with_direct(traffic: Traffic, direct_bytes: int) -> str:
    return size(traffic.total) + (f"+{size(direct_bytes)}" if direct_bytes else "")


def _timestamp(at: int, now: float) -> str:
    at = max(0, min(at, _MAX_SECONDS))
    distance = f"in {short_duration(at - now)}" if at > now + 60 else f"{short_duration(now - at)} ago"
    return f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(at))} ({distance})"


def _state_name(state: str) -> str:
    return "in-sync" if state == "in-step" else state


def _counts(known: KnownState) -> tuple[str, ...]:
    """The objects in sync and pending. A ? marks a count that is only the last one known."""
    if last := known.last_counts:
        return f"{last.in_step}?", f"{last.pending}?"
    return tuple("?" if count is None else str(count) for count in (known.in_step, known.pending))


def _contact(row: NodeRow, vitals: Vitals, now: float) -> str:
    return "never" if vitals.last_contact is None else short_duration(now - vitals.last_contact)


class StatusColumn(NamedTuple):
    heading: str
    cell: Callable[[NodeRow, Vitals, float], str]  # its last argument is the present time


# The columns of `cloudcore status` after NODE and STATE. A node without vitals shows "-" in each.
COLUMNS = (
    StatusColumn("CONTACT", _contact),
    StatusColumn("IN-SYNC", lambda row, vitals, now: _counts(row.known)[0]),
    StatusColumn("PENDING", lambda row, vitals, now: _counts(row.known)[1]),
    StatusColumn("AGENT", lambda row, vitals, now: printable(vitals.agent, 40) or "-"),
    StatusColumn(
        "TODAY", lambda row, vitals, now: _with_direct(vitals.ip_bytes_today, vitals.direct_bytes_today)
    ),
    StatusColumn(
        "MONTH",
        lambda row, vitals, now: _with_direct(vitals.ip_bytes_this_month, vitals.direct_bytes_this_month),
    ),
    StatusColumn("BUDGET", lambda row, vitals, now: row.budget.brief if row.budget else "-"),
)
HEADINGS = ("NODE", "STATE", *(column.heading for column in COLUMNS))


def watched_fields(row: NodeRow) -> object:
    """`status -w` appends a row when one of these changes. A heartbeat alone changes none."""
    vitals = row.vitals
    counts = vitals and (vitals.in_step, vitals.pending, vitals.counted_at)
    budget = row.budget and (row.budget.text, row.budget.wait)
    return row.state, counts, budget, vitals and (vitals.agent, vitals.last_error, vitals.work, vitals.pause)


def cells(row: NodeRow, now: float) -> tuple[str, ...]:
    if (vitals := row.vitals) is None:
        return empty_cells(row.name, row.state)
    return (row.name, _state_name(row.state), *(column.cell(row, vitals, now) for column in COLUMNS))


def empty_cells(name: str, state: str) -> tuple[str, ...]:
    return (name, state, *"-" * len(COLUMNS))


def widths_of(lines: Sequence[Sequence[str]]) -> list[int]:
    return column_widths([HEADINGS, *lines])


def table(rows: Sequence[NodeRow], now: float) -> list[str]:
    return table_lines([HEADINGS, *(cells(row, now) for row in rows)])


def state_counts(rows: Sequence[NodeRow]) -> str:
    counts = Counter(row.state for row in rows)
    return (
        ", ".join(f"{counts[state]} {_state_name(state)}" for state in STATES if counts[state])
        or "no edge nodes"
    )


def pause_notice(rows: Sequence[NodeRow]) -> str:
    paused = any(row.vitals and row.vitals.pause and row.state != "unknown" for row in rows)
    return PAUSED if paused else ""


def frozen_summary(known: KnownState) -> str:
    """Empty unless something is known to be frozen."""
    parts = [f"{known.frozen} object{' is' if known.frozen == 1 else 's are'} frozen"] if known.frozen else []
    if known.frozen_kinds:
        parts.append(f"cloudcore cannot read {', '.join(known.frozen_kinds)}, so it sends no updates of them")
    return "; ".join(parts)


def frozen_notice(rows: Sequence[NodeRow]) -> str:
    names = [row.name for row in rows if frozen_summary(row.known)]
    return f"Objects are frozen on {_first_of(names)}: see `cloudcore describe`." if names else ""


def budget_notice(rows: Sequence[NodeRow]) -> str:
    causes = {
        row.name: cause for row in rows if row.budget and (cause := row.budget.wait or row.budget.error)
    }
    if not causes:
        return ""
    first, *others = causes
    more = f" It is the first of {len(causes)} nodes that wait for their budgets." if others else ""
    return f"On {first}, {printable(causes[first], 600)}.{more}"


def direct_notice(rows: Sequence[NodeRow]) -> str:
    counted = [(row.name, row.vitals) for row in rows if row.vitals]
    if not (names := [name for name, vitals in counted if direct_summary(vitals)]):
        return ""
    has_sizes = any(vitals.direct_bytes_this_month for _, vitals in counted)
    return f"Images pulled directly from registries are not counted, on {_first_of(names)}." + (
        " A size after + is what jobs pulled that way." if has_sizes else ""
    )


def direct_summary(vitals: Vitals) -> str:
    """Empty unless the node pulls images directly, or did so this month."""
    if not (vitals.pulls_directly or vitals.direct_bytes_this_month):
        return ""
    today, month = size(vitals.direct_bytes_today), size(vitals.direct_bytes_this_month)
    return f"not counted in the traffic or the budget; jobs pulled {today} today, {month} this month"


def _first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def description(row: NodeRow, now: float, revisions: Sequence[NodeRevision] | None = ()) -> list[str]:
    """`revisions` is None if the rollouts could not be read."""
    labels = ", ".join(f"{name}={value}" for name, value in sorted(row.labels.items()))
    facts = [("Name", row.name), ("Labels", labels or "none"), ("State", _state(row, now))]
    is_held = any(one.held for one in revisions or ())
    if is_held and row.state == "in-step":
        facts[-1] = "State", facts[-1][1].replace("in-sync", "held: in sync only with the revisions below")
    facts += (("" if number else "Rollouts", text) for number, text in enumerate(_rollouts(revisions)))
    facts += (("" if number else "Budget", text) for number, text in enumerate(_budget(row.budget, now)))
    if vitals := row.vitals:
        facts += _facts(row.known, vitals, now, "in sync with its revisions" if is_held else "in sync")
    return [f"{name and name + ':':<15}{printable(text, 2000)}" for name, text in facts]


def _state(row: NodeRow, now: float) -> str:
    if row.vitals is None:
        return "unknown: cloudcore has not reported on this node; check that cloudcore is running"
    if row.state == "unknown":
        age = short_duration(now - row.vitals.written_at)
        return f"unknown: cloudcore last reported on it {age} ago; check that cloudcore is running"
    state = _state_name(row.state)
    return f"{state}; delivery is paused" if row.vitals.pause else state


def _budget(budget: BudgetUse | None, now: float) -> Iterator[str]:
    if budget is None:
        yield "none"
    elif budget.error:
        yield f"invalid: {budget.wait or budget.error}"
    else:
        used = (
            f"{'?' if budget.used_bytes is None else size(budget.used_bytes)} of {size(budget.limit_bytes)}"
        )
        yield f"{used} used, {budget.brief}; the {budget.period} ends {_timestamp(budget.period_end, now)}"
        if budget.wait:
            yield budget.wait


def _rollouts(revisions: Sequence[NodeRevision] | None) -> Iterator[str]:
    if revisions is None:
        yield "not known: you may not list EdgeRollouts in all namespaces"
    for one in revisions or ():
        yield f"given {one.as_text()}"
        if one.held:
            more = f" and {len(one.held) - _MAX_HELD_NAMED} more" if one.held[_MAX_HELD_NAMED:] else ""
            yield f"  {', '.join(one.held[:_MAX_HELD_NAMED])}{more}: {one.hold}"


def _facts(known: KnownState, vitals: Vitals, now: float, in_sync: str) -> list[tuple[str, str]]:
    objects = "not known until the node has compared its store with the desired state"
    if known.pending is not None:
        objects = f"{known.in_step} {in_sync}, {known.pending} pending"
    elif last := known.last_counts:
        objects = f"{last.in_step} {in_sync}, {last.pending} pending as of {_timestamp(last.at, now)}"
        objects += "; not known since"
    pending = [_pending(entry, now) for entry in vitals.oldest_pending]
    if (unnamed := (vitals.pending or 0) - len(pending)) > 0:
        pending.append(f"and {unnamed} more")
    frozen = []
    if vitals.frozen and (summary := frozen_summary(known)):
        frozen = [f"{summary}; `cloudcore why` shows the cause", *vitals.frozen.names]
        if (unnamed := vitals.frozen.count - len(vitals.frozen.names)) > 0:
            frozen.append(f"and {unnamed} more")
    outbox = clock = work = "not known"
    if known.outbox is not None:
        outbox = f"{known.outbox} waiting"
    elif known.last_outbox is not None:
        outbox = f"{known.last_outbox} waiting at the last report"
    if (skew := known.clock_skew_seconds) is not None:
        clock = (
            f"{short_duration(abs(skew))} {'ahead' if skew > 0 else 'behind'}" if abs(skew) > 2 else "correct"
        )
    if known.work is not None:
        work = ", ".join(known.work) or "none"
        work += f", and {known.unnamed_work} more" if known.unnamed_work else ""
    expires = vitals.certificate_expires
    error = (
        f"{_timestamp(vitals.last_error_at or 0, now)}: {vitals.last_error}" if vitals.last_error else "none"
    )
    return [
        ("Last contact", "never" if vitals.last_contact is None else _timestamp(vitals.last_contact, now)),
        ("Heartbeat", f"every {vitals.heartbeat_seconds}s" if vitals.heartbeat_seconds else "not known"),
        ("Agent", vitals.agent or "not known"),
        ("Replica", vitals.replica),
        ("Objects", objects),
        *(("" if number else "Pending", text) for number, text in enumerate(pending)),
        *(("" if number else "Frozen", text) for number, text in enumerate(frozen)),
        ("Outbox", outbox),
        *(("" if number else "Traffic", text) for number, text in enumerate(_traffic(vitals))),
        *([("Direct pulls", direct)] if (direct := direct_summary(vitals)) else []),
        ("Last error", error),
        ("Clock", clock),
        ("Certificate", "not known" if expires is None else f"valid until {_timestamp(expires, now)}"),
        ("Work", work),
    ]


def traffic_rows(vitals: Vitals) -> list[tuple[str, int, int]]:
    """Each cause in words, with its bytes of today and of this month. The month's largest comes first."""
    today, month = _by_cause(vitals.ip_bytes_today), _by_cause(vitals.ip_bytes_this_month)
    rows = [(cause, today.get(cause, 0), month.get(cause, 0)) for cause in month | today]
    return sorted(rows, key=lambda row: -row[2])


def _by_cause(traffic: Traffic) -> dict[str, int]:
    return {
        f"{OBJECTS}: {printable(kind, 400)}" if kind else cause: count
        for cause, kind, count in traffic.parts()
    }


def _traffic(vitals: Vitals) -> list[str]:
    today, month = size(vitals.ip_bytes_today.total), size(vitals.ip_bytes_this_month.total)
    rows = [(cause, size(today), size(month)) for cause, today, month in traffic_rows(vitals)]
    lines = [("CAUSE", "TODAY", "MONTH"), *rows] if rows else []
    width = max((len(line[0]) for line in lines), default=0)
    return [
        f"{today} today, {month} this month (estimated IP bytes; days in UTC)",
        *(f"{line[0]:<{width}} {line[1]:>10} {line[2]:>10}" for line in lines),
    ]


def _pending(entry: PendingObject, now: float) -> str:
    what = f"{entry.kind.rpartition('/')[2]} {'/'.join(filter(None, (entry.namespace, entry.name)))}"
    detail = f", refused: {entry.refusal}" if entry.refusal else ""
    if entry.unsent_bytes:
        detail = f", {size(entry.unsent_bytes)} left to send"
    return f"{'removal of ' if entry.removal else ''}{what}, since {_timestamp(entry.since, now)}{detail}"
