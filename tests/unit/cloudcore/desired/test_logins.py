"""What a node whose images come over the link is sent of pull work and pull Secrets."""

import json

import pytest

from cloudcore.controllers.pods.references import SECRET
from cloudcore.desired.logins import EMPTY_SECRET_VERSION
from cloudcore.desired.staged import NodeRevisions, StagedObject, Version
from cloudcore.desired.state import Assignment, DesiredState
from proto.items import Key, make_item
from proto.work.items import make_work, read_work
from proto.work.prepull import PULL_KIND, PullWork, RegistryLogin
from support.sessions import connect, drain, names

KEY = Key(SECRET, "shop", "login")


def secret(password, version="1"):
    metadata = {"namespace": "shop", "name": "login", "uid": "u", "resourceVersion": version}
    copy = {"annotations": {"kapp.k14s.io/original": password}, "labels": {"hint": password}}
    return make_item(SECRET, {"metadata": metadata | copy, "immutable": True, "data": {"key": password}})


@pytest.fixture
def desired():
    """A pod of `n` and of `direct` pulls with the Secret. Only `n` has its images over the link."""
    desired = DesiredState()
    desired.is_sent_no_logins = {"n"}.__contains__
    desired.put(secret("sesame"))
    pod = Assignment("a pod")
    pod.pull_secrets = frozenset({KEY})
    desired.assign(pod, {"n", "direct"}, {KEY})
    return desired


def test_a_pull_secret_arrives_empty_and_can_change_again(desired):
    sent = desired.get("n", KEY)
    assert json.loads(sent.body) == {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "namespace": "shop",
            "name": "login",
            "uid": "u",
            "resourceVersion": EMPTY_SECRET_VERSION,
        },
        "type": "kubernetes.io/dockerconfigjson",
        "data": {".dockerconfigjson": "eyJhdXRocyI6e319"},
    }
    assert desired.get("direct", KEY) == secret("sesame")


def test_a_new_password_costs_the_node_nothing(desired):
    sync = connect(desired)
    assert names(drain(sync)) == ["login"]
    desired.put(secret("rotated", "2"))
    assert names(drain(sync)) == []


def test_any_other_assignment_delivers_the_whole_secret_while_it_lasts(desired):
    sync, policy = connect(desired), Assignment("a policy")
    drain(sync)
    desired.assign(policy, {"n"}, {KEY})
    drain(sync)
    assert sync.stored[KEY] == secret("sesame").object_version
    desired.release(policy)
    drain(sync)
    assert sync.stored[KEY].version == EMPTY_SECRET_VERSION


def test_a_secret_that_a_broken_policy_retains_is_not_emptied_until_that_ends(desired):
    sync, policy = connect(desired), Assignment("a policy")
    desired.assign(policy, {"n"}, {KEY})
    drain(sync)
    desired.retainers.append(lambda *_: True)
    desired.release(policy)
    drain(sync)
    assert (sync.stored[KEY].version, sync.unassigned_keys()) == ("1", [KEY])
    desired.retainers.clear()
    sync.touch(KEY)
    drain(sync)
    assert sync.stored[KEY].version == EMPTY_SECRET_VERSION


def test_a_rollouts_revision_of_a_pull_secret_is_withheld_too(desired):
    earlier = secret("earlier", "0")
    desired.stage(KEY, StagedObject(NodeRevisions("a rollout", stable=1), {1: Version.of(earlier)}))
    assert desired.get("direct", KEY) == desired.unfilled("n", KEY) == earlier
    assert desired.get("n", KEY).object_version.version == EMPTY_SECRET_VERSION


def test_pull_work_keeps_all_but_its_logins(desired):
    logins = {"ghcr.io": (RegistryLogin("shop", "sesame"),)}
    item = make_work(PULL_KIND, "job.1", PullWork("job", ("ghcr.io/till:1",), ("disk",), 2, logins, False))
    desired.put(item)
    desired.assign(Assignment("a job"), {"n", "direct"}, {item.key})
    sent = desired.get("n", item.key)
    assert read_work(sent.body, PullWork) == PullWork("job", ("ghcr.io/till:1",), ("disk",), 2, {}, False)
    assert desired.get("direct", item.key) == item
