"""Both ends of the replica link, driven together without a network, and the sum of a policy's counts."""

from types import SimpleNamespace

import msgspec
import pytest

from cloudcore.controllers.jobs.dispatch import Dispatcher, WorkItem
from cloudcore.ha import presence as presence_module
from cloudcore.ha.messages import WORK_KINDS, ToFollower, ToLeader
from cloudcore.ha.policy_counts import PolicyCounts, merge
from cloudcore.ha.presence import Follower
from cloudcore.hub.devices import Device
from proto.items import Key
from proto.messages import Report
from proto.names import SHARDS, shard_of
from proto.sync.status_overlay import PODS_COMPLETE
from proto.work.needed_images import NEEDED_IMAGES
from proto.work.runs import RUN_KIND, SCRIPT_KIND
from support.replica import make_replica

SCRIPT, RUN, NEXT = Key(SCRIPT_KIND, "", "job"), Key(RUN_KIND, "", "job.1"), Key(RUN_KIND, "", "job.2")


class Spec(msgspec.Struct):
    text: str = ""


def wire(message, message_type):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=message_type)


class Leader:
    def __init__(self, api, run=RUN):
        replica = make_replica(api)
        self.plan, self.presence, self.state = replica.planned_work, replica.presence, replica.leader
        self.nodes, self.reports = replica.nodes, []
        self.dispatch = Dispatcher(self.plan, "Pipeline job")
        self.presence.reported.add(lambda _, report: self.reports.append(report.body))
        self.presence.open()
        for controller in ("ImagePrePullJob", "Pipeline", "EdgeMachine", "EdgeRollout"):
            self.plan.freeze(set(), controller)  # as each does once it has loaded
        self.place(run)

    def place(self, run):
        self.dispatch.place([WorkItem(SCRIPT, Spec(), {"till"}), WorkItem(run, Spec(), {"till"}, SCRIPT)])


class Replica:
    def __init__(self, api):
        self.parts = make_replica(api)
        self.desired, self.state = self.parts.desired, self.parts.follower
        self.serve(*range(SHARDS))

    def join(self, leader):
        self.leader = leader
        self.follower = Follower(lambda message: self.state.receive(wire(message, ToFollower)))
        self.state.attach(remote=True)
        leader.state.join(self.follower)
        self.report_to_leader()

    def leave(self):
        self.leader.state.leave(self.follower)
        self.state.detach()

    def report_to_leader(self):
        self.leader.state.receive(self.follower, wire(self.state.take(), ToLeader))

    def admit(self):
        self.parts.devices.by_name["till"] = Device(connected=True, store_id="disk")
        self.parts.devices.changed.notify("till")

    def report(self, key, body):
        self.parts.router.dispatch(Report(key.kind, key.name, body), "till")

    def serve(self, *shards):
        self.parts.served.update(frozenset(shards))

    def held(self):
        return {key for key in (SCRIPT, RUN, NEXT) if self.desired.get("till", key)}


async def test_work_and_reports_outlast_a_change_of_leader(offline_api):
    follower, first, touched = Replica(offline_api), Leader(offline_api), []
    assert follower.desired.frozen == WORK_KINDS
    follower.admit()
    follower.join(first)
    assert (follower.held(), follower.desired.frozen) == ({SCRIPT, RUN}, set())
    assert list(follower.desired.prerequisites("till", RUN)) == [SCRIPT]
    assert [claim.owner for claim in follower.desired.assignments_of("till", RUN)] == ["Pipeline job"]
    assert first.presence.devices["till"][:2] == (True, "disk")

    follower.report(NEXT, b"of work that it was never given")
    follower.report(RUN, b"begun")
    follower.report_to_leader()
    follower.leave()
    follower.report(RUN, b"done")
    assert (first.reports, follower.desired.frozen) == ([b"begun"], WORK_KINDS)

    follower.desired.keys_changed.add(lambda _, keys: touched.extend(keys))
    follower.join(second := Leader(offline_api))
    assert (second.reports, touched) == ([b"done"], [])

    follower.leave()
    follower.join(Leader(offline_api, NEXT))
    assert follower.held() == set(follower.desired.items) - {PODS_COMPLETE, NEEDED_IMAGES} == {SCRIPT, NEXT}
    follower.leave()
    follower.join(last := Leader(offline_api, NEXT))
    assert last.reports == []
    last.dispatch.withdraw()
    last.state.flush()
    assert (set(follower.desired.items), follower.desired.kinds_of("till")) == (
        {PODS_COMPLETE, NEEDED_IMAGES},
        set(),
    )


async def test_what_a_leader_has_not_loaded_stays_frozen_and_is_reported_again(offline_api):
    follower, leader = Replica(offline_api), Leader(offline_api)
    leader.plan.freeze({RUN_KIND})
    follower.admit()
    follower.join(leader)
    for number in range(300):
        follower.report(Key(RUN_KIND, "", f"other.{number}"), b"unknown")
    follower.report(RUN, b"done")
    follower.report_to_leader()
    assert (follower.desired.frozen, leader.reports.count(b"unknown")) == ({RUN_KIND}, 256)
    leader.reports.clear()
    leader.plan.freeze(set())
    leader.state.flush()
    follower.report_to_leader()
    assert (follower.desired.frozen, leader.reports) == (set(), [b"done"])


async def test_a_replica_that_gains_a_shard_catches_up_before_it_touches_work(offline_api):
    follower, leader = Replica(offline_api), Leader(offline_api)
    follower.serve()
    follower.join(leader)
    leader.place(NEXT)
    follower.serve(shard_of("till"))
    assert follower.desired.frozen == WORK_KINDS
    follower.report_to_leader()
    assert (follower.held(), follower.desired.frozen) == ({SCRIPT, NEXT}, set())


async def test_a_node_is_unseen_through_a_hand_over_and_offline_only_later(offline_api, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(presence_module, "time", clock)
    leader, old, new, told, errors = Leader(offline_api), Replica(offline_api), Replica(offline_api), [], []
    presence = leader.presence
    leader.nodes.edges["till"] = None
    presence.changed.add(told.append)
    new.parts.devices.failed.add(lambda *error: errors.append(error))

    def after(seconds):
        clock.now += seconds
        presence.tick()
        return (
            "online"
            if presence.is_connected("till")
            else "unseen"
            if presence.is_unseen("till")
            else "offline"
        )

    new.serve()
    old.admit()
    old.join(leader)
    new.join(leader)
    assert after(100) == "online"
    old.leave()
    assert after(29) == "unseen"
    new.serve(shard_of("till"))
    new.report_to_leader()
    assert after(9) == "unseen"
    told.clear()
    assert (after(2), told) == ("offline", ["till"])
    new.admit()
    new.report_to_leader()
    assert (after(0), presence.devices["till"].first_seen_at) == ("online", 140)
    presence.note_error("till", "it failed")
    assert errors == [("till", "it failed")]
    new.leave()
    assert (after(29), after(2)) == ("unseen", "offline")


@pytest.mark.parametrize(
    ("change", "in_step", "lagging"),
    [
        ({}, 2, ["a", "d", "e"]),
        ({"generation": 1}, 1, ["a", "c", "d", "e"]),
        ({"digests": {"nodes": "other"}}, 1, ["a", "c", "d", "e"]),
        ({"shards": frozenset({0, 1})}, 1, ["a", "c", "d", "e"]),
    ],
)
def test_counts_are_added_only_for_the_same_selection_and_only_once(change, in_step, lagging):
    own = PolicyCounts(2, {"nodes": "same"}, frozenset({0}), 1, ["a"], [])
    other = msgspec.structs.replace(
        PolicyCounts(2, {"nodes": "same"}, frozenset({1}), 1, ["d"], []), **change
    )
    whole = merge(own, [other, other], {0: {"a", "b"}, 1: {"c", "d"}, 2: {"e"}})
    assert (whole.in_step, whole.lagging) == (in_step, lagging)
