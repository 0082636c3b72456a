"""The views of the fleet, of one node, and of a node's objects. No object's content is ever read for them."""

import asyncio
import logging
import time
from collections.abc import Mapping

import msgspec

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, Vitals, vitals_by_uid
from cloudcore.controllers.syncpolicy.policy import PolicySpec, parse_manifest
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_budget import BudgetWait
from cloudcore.kube.resources import (
    CLUSTER_OBJECT_SYNCS,
    CLUSTER_SYNC_POLICIES,
    LEASES,
    OBJECT_SYNCS,
    SYNC_POLICIES,
)
from cloudcore.summaries.node_budget import budget_use
from cloudcore.summaries.node_row import NodeRow, node_row
from cloudcore.summaries.node_text import frozen_summary, traffic_rows
from cloudcore.web.dashboard.history import NodeHistory
from cloudcore.web.dashboard.objects import object_rows, parse_sync_record
from cloudcore.web.dashboard.on_demand import NotLoaded, OnDemandInformers, ViewReads
from cloudcore.web.dashboard.redaction import without_names
from cloudcore.web.dashboard.snapshot import ViewSnapshot, missing
from kubetether.logs import WarnOnce, printable
from proto.json_struct import Json, JsonStruct
from proto.selectors import Selector

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 60
_PAGE_OBJECTS = 250
_FLEET_CACHE_SECONDS = 0.9  # all viewers share one snapshot of the fleet for this long
_NO_REPORT = "cloudcore has not reported on it lately"


class _Tile(JsonStruct, frozen=True):
    """Leaves out what changes with each heartbeat, so that an idle fleet's stream sends no rows."""

    state: str
    labels: dict[str, str]
    problem: str = ""
    counts: str = ""  # the known object counts, in words
    last_contact: int | None = None
    budget_wait: str = ""


_Leases = Mapping[tuple[str, str], Mapping[str, Vitals]]  # by the Lease's name, then by its Node's UID


def _row(node: Node, leases: _Leases, now: float, *, names: bool) -> NodeRow:
    vitals = leases.get((LEASE_NAMESPACE, node.name), {}).get(node.uid)
    if vitals and not names:
        vitals = without_names(vitals)
    row = node_row({"metadata": {"name": node.name, "labels": node.labels}}, vitals, now)
    if node.budget is None:
        return row
    wait = BudgetWait(node.budget_reason, node.budget_wait)
    return msgspec.structs.replace(row, budget=budget_use(node.budget, wait, row.vitals, now))


def _problem(row: NodeRow) -> str:
    if row.state == "failing" and row.vitals:
        return printable(row.vitals.last_error, 300)
    if row.state == "pending" and row.vitals and row.vitals.pause:
        return "delivery is paused"
    return _NO_REPORT if row.state == "unknown" else printable(frozen_summary(row.known), 300)


def _counts(row: NodeRow) -> str:
    known = row.known
    if known.pending is None:
        return "pending not known"
    if known.pending or known.in_step is None:
        return f"{known.pending:,} pending"
    return f"{known.in_step:,} object{'' if known.in_step == 1 else 's'}"


def _tile(row: NodeRow) -> _Tile:
    wait = printable(row.budget.wait or row.budget.error, 600) if row.budget else ""
    if not (vitals := row.vitals):
        return _Tile(row.state, row.labels, _problem(row), budget_wait=wait)
    last_contact = None if vitals.connected else vitals.last_contact
    counts = _counts(row)
    return _Tile(row.state, row.labels, _problem(row), counts, last_contact, wait)


class NodeViews:
    def __init__(self, api: Api, nodes: NodeCache, desired: DesiredState) -> None:
        self._api = api
        self._nodes = nodes
        self._desired = desired
        self._history = NodeHistory()
        self._fleet_cache = dict.fromkeys((False, True), (0.0, ViewSnapshot({})))  # by `names`

    async def run(self, informers: OnDemandInformers) -> None:
        """Feeds the history while no view is open. One list a minute costs far less than watching every heartbeat."""
        fault = WarnOnce(log)
        await self._nodes.informer.loaded.wait()
        while True:
            try:
                # An open view's informer passes every Lease through `_parse_lease` already.
                if not informers.is_live(LEASES, LEASE_NAMESPACE):
                    async for lease in self._api.list_all(LEASES.path(LEASE_NAMESPACE), limit=_PAGE_OBJECTS):
                        self._parse_lease(lease)
                fault.clear("the dashboard's plots get samples again")
            except ApiError as error:
                if not error.transient:  # the informers log an outage
                    fault.report(f"the dashboard's plots stay empty: {error}")
            self._history.keep_only({node.uid for node in self._nodes.edges.values()})
            await asyncio.sleep(_SAMPLE_SECONDS)

    def fleet(self, reads: ViewReads, *, names: bool = False) -> ViewSnapshot:
        leases, now = self._leases(reads), time.time()
        if time.monotonic() - self._fleet_cache[names][0] > _FLEET_CACHE_SECONDS:
            tiles = {
                name: _tile(_row(node, leases, now, names=names)) for name, node in self._nodes.edges.items()
            }
            self._fleet_cache[names] = time.monotonic(), ViewSnapshot({}, tiles)
        return self._fleet_cache[names][1]

    def selected(self, reads: ViewReads, selector: str) -> ViewSnapshot:
        """`selector` is the text in hexadecimal, since `cloudcore dashboard` relays only plain paths."""
        try:
            parsed = Selector.parse(bytes.fromhex(selector).decode())
        except ValueError as error:
            return ViewSnapshot({"invalid": str(error)})
        self._require_nodes()
        edges = self._nodes.edges.items()
        return ViewSnapshot(
            {"invalid": ""}, {name: True for name, node in edges if parsed.matches(node.labels)}
        )

    def node(self, reads: ViewReads, name: str, *, names: bool = False) -> ViewSnapshot:
        leases, now = self._leases(reads), time.time()
        if (node := self._nodes.edges.get(name)) is None:
            return missing("edge node", name)
        row = _row(node, leases, now, names=names)
        head = msgspec.structs.asdict(row.vitals) if row.vitals else {}
        facts = {f.encode_name: head[f.name] for f in msgspec.structs.fields(Vitals) if f.name in head}
        for field in ("oldestPending", "removals", "frozen", "countedPulls"):
            facts.pop(field, None)  # these name objects, which needs another permission
        own: Json = {"state": row.state, "labels": row.labels, "problem": _problem(row), "known": row.known}
        own["held"] = len(self._desired.held_keys(name))
        own["budget"] = row.budget
        own["traffic"] = traffic_rows(row.vitals) if row.vitals else []
        return ViewSnapshot(facts | own | {"history": self._history.plot(node.uid, now)})

    def objects(self, reads: ViewReads, name: str, *, names: bool = False) -> ViewSnapshot:
        records = [
            reads.read(resource, parse_sync_record) for resource in (OBJECT_SYNCS, CLUSTER_OBJECT_SYNCS)
        ]
        policies = [
            reads.read(resource, parse_manifest) for resource in (SYNC_POLICIES, CLUSTER_SYNC_POLICIES)
        ]
        leases = self._leases(reads)
        if (node := self._nodes.edges.get(name)) is None:
            return missing("edge node", name)
        vitals = _row(node, leases, time.time(), names=True).vitals
        all_records = (record for objects in records for record in objects.values())
        specs = [policy.spec for objects in policies for policy in objects.values()]
        silent = sum(
            isinstance(s, PolicySpec) and not s.receipts and s.nodes.matches(node.labels) for s in specs
        )
        unnamed = (vitals.pending or 0) - len(vitals.oldest_pending) if vitals else 0
        head = {"silentPolicies": silent, "unnamed": unnamed}
        return ViewSnapshot(head, object_rows(name, all_records, vitals, self._desired, names=names))

    def _leases(self, reads: ViewReads) -> _Leases:
        leases = reads.read(LEASES, self._parse_lease, LEASE_NAMESPACE)
        reads.require_loaded()
        self._require_nodes()
        return leases

    def _require_nodes(self) -> None:
        if not self._nodes.informer.loaded.is_set():
            raise NotLoaded

    def _parse_lease(self, lease: Json) -> Mapping[str, Vitals]:
        by_uid, node = vitals_by_uid([lease]), self._nodes.edges.get(lease["metadata"]["name"])
        if node and node.uid in by_uid:
            self._history.add_sample(node.uid, by_uid[node.uid])
        return by_uid
