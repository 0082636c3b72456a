"""The orders in which a write's answer and the watch can come. Only the node's own status is kept from it."""

import pytest

from cloudcore.controllers.devicestatus.echoes import EchoFilter
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.state import Assignment, DesiredState
from proto.items import make_item
from proto.messages import Ack, Summary
from proto.sync.cloud import CloudSync


def chiller(version, celsius, target=-18):
    metadata = {"name": "a", "namespace": "shop", "uid": "1", "resourceVersion": str(version)}
    obj = {"metadata": metadata, "spec": {"target": target}, "status": {"celsius": celsius}}
    return make_item("lab.example/v1/Chiller", obj)


KEY = chiller(1, 0).key


class Owner:
    """A node that stores version 1."""

    def __init__(self):
        desired = self.desired = DesiredState()
        self.echoes = EchoFilter(desired)
        desired.put(chiller(1, 0))
        desired.assign(Assignment("a policy"), {"till"}, {KEY})
        self.sync = CloudSync(NodeView(desired, "till"), desired.packer, Summary("store", ()))
        self.sync.receive(Ack(self.sync.step()[0].number))
        desired.keys_changed.add(lambda *_: self.sync.touch(KEY))

    def writing(self):
        return self.echoes.writing("till", self.sync, self.desired.items[KEY])

    def watch(self, item):
        self.desired.put(item)
        self.echoes.on_item(KEY)

    def write(self, version):
        with self.writing() as write:
            write.written_version = str(version)
        self.watch(chiller(version, version))

    def is_pending(self):
        return self.sync.is_pending(KEY)


@pytest.fixture
def owner():
    return Owner()


def test_own_writes_are_not_sent_whether_the_watch_or_the_answer_comes_first(owner):
    with owner.writing() as write:
        owner.watch(chiller(2, 5))
        assert not owner.is_pending()
        write.written_version = "2"
    owner.write(3)
    assert not owner.is_pending()


def test_another_writers_status_is_sent_once_the_write_has_failed(owner):
    with pytest.raises(ConnectionError), owner.writing():
        owner.watch(chiller(2, 40))
        raise ConnectionError
    assert owner.is_pending()


def test_another_writers_status_is_sent_if_it_follows_ours_before_the_answer(owner):
    with owner.writing() as write:
        owner.watch(chiller(2, 5))
        owner.watch(chiller(3, 40))
        write.written_version = "2"
    assert owner.is_pending()


def test_a_new_spec_is_sent_at_once_and_a_later_status_does_not_hide_it(owner):
    with owner.writing():
        owner.watch(chiller(2, 0, target=-25))
        assert owner.is_pending()
    with owner.writing() as write:
        write.written_version = "3"
    owner.watch(chiller(3, 5, target=-25))
    assert owner.is_pending()


def test_a_refused_write_leaves_the_earlier_ones_unsent(owner):
    owner.write(2)
    with owner.writing():
        pass
    assert not owner.is_pending()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_version_that_no_node_was_sent_is_not_kept_as_a_base(owner, is_shared):
    if is_shared:
        owner.desired.assign(Assignment("another policy"), {"office"}, {KEY})
    owner.write(2)
    owner.write(3)

    def is_base(item):
        return bool(owner.desired.packer.pack(chiller(3, 3), item.object_version.hash).base)

    assert (is_base(chiller(1, 0)), is_base(chiller(2, 2))) == (True, is_shared)
