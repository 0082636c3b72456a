"""When a node whose pods read from its store learns of a kind. Until then they are refused that kind."""

import os

import pytest

from cloudcore.desired.node_view import NodeView
from cloudcore.desired.state import Assignment, DesiredState
from lab.simulation.fakes import Disk
from proto.items import KindInfo, make_item
from proto.limits import KIB
from proto.sync.cloud import CloudSync
from proto.sync.edge import EdgeSync
from proto.work.items import work_info
from proto.work.rights import RIGHTS_KIND, Account, AccountRights, make_rights

KIND = "example.com/v1/Catalog"
LARGE = make_item(KIND, {"metadata": {"name": "all", "uid": "1"}, "data": os.urandom(100 * KIB).hex()})


class Node:
    """It has an account's rights, and a policy has just selected the large object for it."""

    def __init__(self):
        self.desired, self.disk, self.policy = DesiredState(), Disk(), Assignment("policy")
        desired, rights = self.desired, make_rights(Account("shop", "till"), AccountRights())
        for info, item in ((work_info(RIGHTS_KIND), rights), (KindInfo(KIND, "catalogs", False), LARGE)):
            desired.register_kind(info)
            desired.put(item)
        desired.assign(Assignment("pod"), {"n"}, {rights.key})
        self.edge = EdgeSync(self.disk, self.disk)
        self.sync = CloudSync(
            NodeView(desired, "n"), desired.packer, self.edge.summary("store"), has_transfers=True
        )
        while self.step():
            pass
        desired.declare_kinds(self.policy, {KIND})
        desired.assign(self.policy, {"n"}, {LARGE.key})
        self.sync.touch_kinds()
        self.sync.touch(LARGE.key)

    def step(self):
        batches = self.sync.step(wire_bytes=16 * KIB) if self.sync.may_have_messages() else []
        for batch in batches:
            if batch.part:
                self.disk.write(batch.part)
            commit = self.edge.prepare(batch)
            self.disk.apply(commit.changes)
            self.sync.receive(commit.ack)
        return bool(batches)

    @property
    def holds(self):
        return KIND in self.disk.described, LARGE.key in self.disk.items


@pytest.fixture
def node():
    return Node()


def test_a_kind_is_not_empty_while_its_first_object_is_on_the_way(node):
    seen = set()
    while node.step():
        seen.add(node.holds)
    assert seen == {(False, False), (True, True)}


def test_it_is_empty_once_that_object_is_deleted(node):
    node.step()
    node.desired.drop(LARGE.key)
    node.sync.touch(LARGE.key)
    while node.step():
        pass
    assert node.holds == (True, False)
