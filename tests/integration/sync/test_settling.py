"""The API calls that the sync controllers make. They run in this process, and their nodes never connect."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from prometheus_client import REGISTRY

from cloudcore import startup
from cloudcore.controllers.objectsync import controller
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from lab.manifests import condition, config_map, pin, sync_policy
from lab.waiting import eventually, until_equal
from proto.items import Key
from proto.names import SHARDS, shard_of_name
from support.replica import SETTINGS, make_replica
from support.sync_checks import rule

NODES = [f"till-{number:02}" for number in range(25)]
OK = 200


class Calls:
    """Logs a client's calls, other than lists and watches. It can also delay them."""

    def __init__(self, api, monkeypatch):
        self.log = []  # (method, path, HTTP status)
        self.before_patch = lambda path: None
        self.stalled_path = None  # watches of paths that end with this deliver nothing
        for method in ("get", "create", "replace", "patch", "delete"):
            monkeypatch.setattr(api, method, self._logged(method, getattr(api, method)))
        monkeypatch.setattr(api, "watch", self._stallable(api.watch))

    def on(self, plural):
        return Counter((method, status) for method, path, status in self.log if f"/{plural}" in path)

    def _logged(self, method, call):
        async def logged(path, *arguments, **keywords):
            if method == "patch":
                self.before_patch(path)
            try:
                reply = await call(path, *arguments, **keywords)
            except ApiError as error:
                self.log.append((method, path, error.status))
                raise
            self.log.append((method, path, OK))
            return reply

        return logged

    def _stallable(self, watch):
        async def unless_stalled(path, events):
            async for event in events:
                if not (self.stalled_path and path.endswith(self.stalled_path)):
                    yield event

        @asynccontextmanager
        async def stallable(path, *arguments, **keywords):
            async with watch(path, *arguments, **keywords) as events:
                yield unless_stalled(path, events)

        return stallable


def backlog():
    return REGISTRY.get_sample_value("kubetether_receipt_backlog")


async def wait_equal(read, expected, what):
    await asyncio.to_thread(until_equal, read, expected, what)


async def wait_objects(admin, policy, count):
    await wait_equal(lambda: admin.get("SyncPolicy", policy)["status"]["objects"], count, "the count")


async def wait_receipts(admin, count):
    await wait_equal(
        lambda: [found["status"]["objectResourceVersion"] for found in admin.list("ObjectSync")],
        ["0"] * count,
        "the receipts",
    )


def add_nodes(admin, names):
    for name in names:
        metadata = {"name": name, "annotations": {KEY_ANNOTATION: "0" * 64}}
        admin.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})


def policy_without_receipts(name):
    policy = sync_policy(name)
    policy["spec"]["receipts"] = False
    return policy


@pytest.fixture
def admin(cluster, namespace, make_site):
    """`make_site` clears the cluster of Nodes, policies and ObjectSyncs, before and after."""
    return cluster.api.within(namespace)


@pytest.fixture
def calls(api, monkeypatch):
    # With no Lease to hold, every write is allowed, and goes through the one client that logs them.
    monkeypatch.setattr(Api, "writing_while", lambda api, _: api)
    return Calls(api, monkeypatch)


@pytest.fixture
async def replica(admin, api, calls):
    replica = make_replica(api)
    replica.served.update(frozenset(range(SHARDS)))
    return replica


@pytest.fixture
def run_controllers(api, replica, start, monkeypatch):
    """Starts the controllers. Returns a list that grows by one at each resync."""

    def run_controllers(resync_seconds=600):
        monkeypatch.setattr(startup, "_RESYNC_SECONDS", resync_seconds)
        starter, resyncs = startup.Startup(api, SETTINGS, replica), []
        resync = starter._resync
        monkeypatch.setattr(starter, "_resync", lambda: resyncs.append(None) or resync())
        start(replica.nodes.informer.run())
        start(replica.events.run())
        start(starter.run_sync())
        start(replica.policy_status.lead(api))
        return resyncs

    return run_controllers


async def test_a_policy_without_receipts_queues_no_object_sync(admin, replica, run_controllers):
    add_nodes(admin, NODES)
    for number in range(20):
        admin.create(config_map(f"menu-{number}", {}))
    admin.create(policy_without_receipts("counts"))
    backlogs = []
    replica.changes.applied.add(lambda _, keys: backlogs.extend([backlog()] * len(keys)))
    run_controllers(resync_seconds=0.2)

    await wait_objects(admin, "counts", 20)
    status = admin.get("SyncPolicy", "counts")["status"]
    assert (status["nodes"], status["nodesInSync"], status["laggingNodes"]) == (25, 0, NODES[:20])
    assert len(backlogs) >= 25 * 20
    assert set(backlogs) == {0}


async def test_a_resync_of_a_settled_system_makes_no_call(admin, replica, calls, run_controllers):
    def has_seen_its_writes():
        versions = [entry.object_sync.stored_version for entry in replica.object_sync_index.entries.values()]
        policies = replica.policies.all()
        return versions == ["0"] * 50 and all(policy.manifest.status.get("objects") for policy in policies)

    add_nodes(admin, NODES)
    for number in range(3):
        admin.create(config_map(f"menu-{number}", {}))
    admin.create(policy_without_receipts("counts"))
    admin.create(sync_policy("receipts", rule("configmaps", names=["menu-0", "menu-1"])))
    resyncs = run_controllers(resync_seconds=0.2)
    await wait_receipts(admin, 50)
    await wait_objects(admin, "receipts", 2)
    await wait_objects(admin, "counts", 3)
    # Until its own writes have come back through the watches, a resync may repeat one.
    await eventually(has_seen_its_writes, "the caches")
    await eventually(lambda: backlog() == 0, "the backlog")
    calls.log.clear()
    resyncs.clear()
    await eventually(lambda: len(resyncs) > 12, "resyncs that span two rounds of writes")
    assert calls.log == []


async def test_a_receipt_costs_one_create_and_one_status_write(admin, calls, run_controllers):
    add_nodes(admin, NODES)
    admin.create(config_map("menu", {}))
    admin.create(policy_without_receipts("counts"))
    run_controllers()
    await wait_objects(admin, "counts", 1)  # by now the check of all shards at the start is over
    admin.create(sync_policy("all"))
    await wait_receipts(admin, 25)
    await wait_objects(admin, "all", 1)
    await eventually(lambda: backlog() == 0, "the backlog")
    assert calls.on("objectsyncs") == {("create", OK): 25, ("patch", OK): 25}
    assert calls.on("syncpolicies").keys() == {("patch", OK)}


async def test_the_receipts_of_a_large_policy_are_queued_a_few_at_a_time(
    admin, api, replica, run_controllers, monkeypatch
):
    monkeypatch.setattr(controller, "_MAX_DIRTY_KEYS", 4)
    monkeypatch.setattr(controller, "_MAX_WRITES_FOR_NODES", 10)
    create, queued = api.create, []

    async def count_and_create(*arguments):
        reconciler = replica.object_syncs
        queued.append(len(reconciler._missing_receipts) + sum(map(len, reconciler._dirty_keys.values())))
        return await create(*arguments)

    monkeypatch.setattr(api, "create", count_and_create)
    add_nodes(admin, NODES[:5])
    for number in range(20):
        admin.create(config_map(f"menu-{number}", {}))
    admin.create(sync_policy("all"))
    run_controllers()
    await wait_receipts(admin, 100)
    assert max(queued) <= 10 + 5 * 4


async def test_receipts_that_cannot_be_created_hold_up_no_others(admin, api, run_controllers, monkeypatch):
    monkeypatch.setattr(controller, "_MAX_WRITES_FOR_NODES", 2)
    monkeypatch.setattr(controller, "_MAX_WRITES_FOR_KEYS", 2)
    create = api.create

    async def refuse_most(path, body):
        if body["kind"] == "ObjectSync" and body["spec"]["objectName"] != "menu-0":
            raise ApiError(403, "Forbidden", "exceeded quota")
        return await create(path, body)

    monkeypatch.setattr(api, "create", refuse_most)
    add_nodes(admin, NODES[:3])
    for number in range(4):
        admin.create(config_map(f"menu-{number}", {}))
    admin.create(sync_policy("all"))
    run_controllers()
    await wait_receipts(admin, 3)


async def test_a_replica_caches_all_pins_and_the_receipts_of_its_shards(
    admin, replica, calls, run_controllers
):
    async def serve(shards):
        replica.served.update(frozenset(shards))
        own = {node for node in NODES if shard_of_name(node) in shards} | {NODES[0]}
        index = replica.object_sync_index
        await eventually(lambda: index.loaded_shards == set(shards) and index.nodes() == own, "the receipts")
        assert len(index.informers[0].objects) == len(own)

    add_nodes(admin, NODES)
    admin.create(pin(NODES[0], admin.create(config_map("menu", {}))))
    admin.create(sync_policy("all"))
    run_controllers()
    await wait_receipts(admin, 25)
    await eventually(lambda: backlog() == 0, "the backlog")
    await serve(set(range(SHARDS // 2)) - {shard_of_name(NODES[0])})
    assert replica.desired.assignments_of(NODES[0], Key("v1/ConfigMap", admin.namespace, "menu"))[1:]

    # The next owner of a shard writes the one receipt that is missing, and tries no other.
    node = next(node for node in NODES[1:] if not replica.served.serves(node))
    admin.delete("ObjectSync", next(name for name in admin.names("ObjectSync") if name.startswith(node)))
    calls.log.clear()
    await serve(range(SHARDS))
    await wait_receipts(admin, 25)
    await eventually(lambda: backlog() == 0, "the backlog")
    assert calls.on("objectsyncs") == {("create", OK): 1, ("patch", OK): 1}


async def test_a_status_write_that_conflicts_is_retried_quietly(admin, calls, run_controllers, caplog):
    edited = set()

    def edit_first(path):
        if path.endswith("/status") and path not in edited:
            edited.add(path)
            kind = "SyncPolicy" if "/syncpolicies/" in path else "ObjectSync"
            admin.patch(kind, path.split("/")[-2], {"metadata": {"labels": {"edited": "true"}}})

    add_nodes(admin, NODES[:1])
    admin.create(config_map("menu", {}))
    admin.create(sync_policy("all"))
    calls.before_patch = edit_first
    run_controllers()
    await wait_receipts(admin, 1)
    await wait_objects(admin, "all", 1)
    assert calls.on("objectsyncs")["patch", 409] and calls.on("syncpolicies")["patch", 409]
    assert [record.getMessage() for record in caplog.records if record.levelname != "INFO"] == []


async def test_a_policys_status_follows_its_objects_while_the_policy_watch_lags(
    admin, calls, run_controllers
):
    admin.create(policy_without_receipts("all"))
    calls.stalled_path = "/syncpolicies"
    run_controllers()
    for count in (1, 2):
        admin.create(config_map(f"menu-{count}", {}))
        await wait_objects(admin, "all", count)
    assert calls.on("syncpolicies").keys() == {("patch", OK)}


async def test_a_pins_status_follows_its_object_while_the_object_sync_watch_lags(
    admin, calls, run_controllers
):
    def reason():
        return condition(admin.get("ObjectSync", name), "Ready")["reason"]

    add_nodes(admin, NODES[:1])
    name = admin.create(pin(NODES[0], admin.create(config_map("menu", {}))))["metadata"]["name"]
    calls.stalled_path = "/objectsyncs"
    run_controllers()
    await wait_equal(reason, "NotDelivered", "the pin's condition")
    admin.delete("ConfigMap", "menu")
    await wait_equal(reason, "ObjectMissing", "the pin's condition")
    assert calls.on("objectsyncs").keys() == {("patch", OK)}


async def test_an_object_is_matched_against_policies_before_its_item_is_announced(
    admin, replica, run_controllers
):
    """`PolicyController.on_item` needs this order, to put a new object in the policy's digest."""
    add_nodes(admin, NODES[:1])
    admin.create(policy_without_receipts("all"))
    run_controllers()
    await eventually(lambda: replica.policies.all() and replica.sources.none_loading.is_set(), "the policy")
    assigned = {}
    replica.sources.item_changed.add(
        lambda key: assigned.setdefault(key[1:], bool(replica.desired.get(NODES[0], key)))
    )
    menu = admin.create(config_map("menu", {}))["metadata"]
    await eventually(lambda: (menu["namespace"], "menu") in assigned, "the ConfigMap")
    assert assigned[menu["namespace"], "menu"]
