"""The views of the fleet, of one node, and of a node's objects. No object's content is ever read for them."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from cloudcore.kube.api import Api, ApiError, Json
from cloudcore.kube.resources import (
    CLUSTER_OBJECT_SYNCS,
    CLUSTER_SYNC_POLICIES,
    LEASES,
    OBJECT_SYNCS,
    SYNC_POLICIES,
)
from cloudcore.nodes.fleet import Fleet, Node
from cloudcore.sight.rows import Row, node_row
from cloudcore.sight.vitals import LEASE_NAMESPACE, Vitals, read_vitals
from cloudcore.sync.policy import Spec, parse_manifest
from cloudcore.sync.records import NOT_HELD, parse_record
from cloudcore.web.dashboard.history import History
from cloudcore.web.dashboard.picture import Picture, missing
from cloudcore.web.dashboard.watches import Look, NotLoaded
from kubetether.logs import Fault, printable

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 60
_PAGE_OBJECTS = 250
_SHARE_SECONDS = 0.9  # of one drawing of the fleet, among all who look
_NO_REPORT = "cloudcore has not reported on it lately"


class _Tile(msgspec.Struct, rename="camel", omit_defaults=True):
    """Leaves out what changes with each heartbeat, so that a quiet fleet sends nothing."""

    state: str
    labels: dict[str, str]
    problem: str = ""
    in_step: int | None = None
    pending: int | None = None
    last_contact: int | None = None


class _Held(NamedTuple):
    node: str
    kind: str
    name: str
    version: str
    is_receipt: bool


def _parse_held(obj: Json) -> _Held:
    record = parse_record(obj)
    version = "" if record.held_version == NOT_HELD else record.held_version
    return _Held(record.node, record.kind, record.object_name, version, record.is_receipt)


def _row(node: Node, vitals: Vitals | None, now: float) -> Row:
    return node_row({"metadata": {"name": node.name, "labels": node.labels}}, vitals, now)


def _problem(row: Row) -> str:
    if row.state == "failing" and row.vitals:
        return printable(row.vitals.last_error, 300)
    if row.state == "pending" and row.vitals and row.vitals.pause:
        return "delivery is paused"
    return _NO_REPORT if row.state == "unknown" else ""


def _tile(row: Row) -> _Tile:
    if not (vitals := row.vitals):
        return _Tile(row.state, row.labels, _problem(row))
    last_contact = None if vitals.connected else vitals.last_contact
    return _Tile(row.state, row.labels, _problem(row), vitals.in_step, vitals.pending, last_contact)


class NodeViews:
    def __init__(self, api: Api, fleet: Fleet) -> None:
        self._api = api
        self._fleet = fleet
        self._history = History()
        self._shared = 0.0, Picture({})

    async def run(self) -> None:
        """Feeds the history while nobody looks. One list a minute costs far less than a watch of every heartbeat."""
        fault = Fault(log)
        await self._fleet.informer.loaded.wait()
        while True:
            params: dict[str, str | int] = {"limit": _PAGE_OBJECTS}
            try:
                while params.get("continue") != "":
                    page = await self._api.list_page(LEASES.path(LEASE_NAMESPACE), params)
                    for lease in page.get("items") or ():
                        self._parse_lease(lease)
                    params["continue"] = page["metadata"].get("continue", "")
                fault.clear("the dashboard's plots are fed again")
            except ApiError as error:
                if not error.transient:  # other parts tell of an outage
                    fault.report(f"the dashboard's plots stay empty: {error}")
            self._history.keep_only(self._fleet.edges)
            await asyncio.sleep(_SAMPLE_SECONDS)

    def fleet(self, look: Look) -> Picture:
        vitals, now = self._vitals(look), time.time()
        if time.monotonic() - self._shared[0] > _SHARE_SECONDS:
            edges = self._fleet.edges.items()
            tiles = {
                name: _tile(_row(node, vitals.get((LEASE_NAMESPACE, name)), now)) for name, node in edges
            }
            self._shared = time.monotonic(), Picture({}, tiles)
        return self._shared[1]

    def node(self, look: Look, name: str) -> Picture:
        vitals, now = self._vitals(look).get((LEASE_NAMESPACE, name)), time.time()
        if (node := self._fleet.edges.get(name)) is None:
            return missing("edge node", name)
        row = _row(node, vitals, now)
        head = msgspec.structs.asdict(row.vitals) if row.vitals else {}
        facts = {f.encode_name: head[f.name] for f in msgspec.structs.fields(Vitals) if f.name in head}
        facts.pop("oldestPending", None)  # names of objects, which take a right of their own
        facts.pop("removals", None)
        own = {"state": row.state, "labels": row.labels, "problem": _problem(row)}
        return Picture(facts | own | {"history": self._history.plot(name, now)})

    def objects(self, look: Look, name: str) -> Picture:
        records = [look.read(resource, _parse_held) for resource in (OBJECT_SYNCS, CLUSTER_OBJECT_SYNCS)]
        policies = [
            look.read(resource, parse_manifest) for resource in (SYNC_POLICIES, CLUSTER_SYNC_POLICIES)
        ]
        vitals = self._vitals(look).get((LEASE_NAMESPACE, name))
        if (node := self._fleet.edges.get(name)) is None:
            return missing("edge node", name)
        rows: dict[str, Json] = {}

        def row(kind: str, namespace: str, object_name: str) -> Json:
            kind, path = kind.rpartition("/")[2], f"{namespace}/{object_name}".lstrip("/")
            return rows.setdefault(f"{kind.lower()} {path}", {"kind": kind, "name": path})

        for objects in records:
            for (namespace, _), held in objects.items():
                if held.node == name:
                    record = "receipt" if held.is_receipt else "pin"
                    row(held.kind, namespace, held.name).update(version=held.version, record=record)
        oldest = vitals.oldest_pending if vitals else ()
        for one in oldest:
            row(one.kind, one.namespace, one.name).update(
                since=one.since, removal=one.removal, refusal=one.refusal
            )
        specs = [policy.spec for objects in policies for policy in objects.values()]
        silent = sum(isinstance(s, Spec) and not s.receipts and s.nodes.matches(node.labels) for s in specs)
        unnamed = ((vitals and vitals.pending) or 0) - len(oldest)
        return Picture({"silentPolicies": silent, "unnamed": unnamed}, rows)

    def _vitals(self, look: Look) -> Mapping[tuple[str, str], Vitals | None]:
        vitals = look.read(LEASES, self._parse_lease, LEASE_NAMESPACE)
        look.settle()
        if not self._fleet.informer.loaded.is_set():
            raise NotLoaded
        return vitals

    def _parse_lease(self, lease: Json) -> Vitals | None:
        name, vitals = lease["metadata"]["name"], read_vitals(lease)
        if vitals and name in self._fleet.edges:
            self._history.note(name, vitals)
        return vitals
