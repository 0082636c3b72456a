"""The desired state's index, compared with a plain list of assignments."""

import random
import tracemalloc
from itertools import product

import pytest

from cloudcore.desired.state import Assignment, DesiredState
from proto.items import make_item
from proto.names import SHARDS, shard_of_name

KINDS = ("v1/ConfigMap", "v1/Secret")


def put(desired, kind, name, version="1"):
    item = make_item(kind, {"metadata": {"name": name, "uid": name, "resourceVersion": version}})
    desired.put(item)
    return item.key


@pytest.mark.parametrize("seed", range(5))
def test_answers_and_notifications_are_right_whichever_shards_are_indexed(seed):
    rng, desired = random.Random(seed), DesiredState()
    nodes = [f"till-{number}" for number in range(8)]
    keys = [put(desired, kind, f"object-{number}") for kind in KINDS for number in range(4)]
    assignments = [Assignment(str(number)) for number in range(4)]
    notices = []
    desired.keys_changed.add(lambda *notice: notices.append(notice))

    def some(things):
        return set(rng.sample(things, rng.randint(0, len(things))))

    def pairs():
        return {pair for one in assignments for pair in product(one.nodes, one.keys)}

    steps = [
        lambda one: desired.assign(one, some(nodes), some(keys)),
        lambda one: desired.add_key(one, rng.choice(keys)),
        lambda one: desired.remove_key(one, rng.choice(keys)),
        lambda one: desired.add_node(one, rng.choice(nodes)),
        lambda one: desired.remove_node(one, rng.choice(nodes)),
        desired.release,
        lambda _: desired.index_shards(frozenset(some(range(SHARDS)))),
    ]
    for _ in range(100):
        before = pairs()
        notices.clear()
        for _ in range(3):
            rng.choice(steps)(rng.choice(assignments))
        after = pairs()
        # Read only now, as a handler that keeps them does.
        assert before ^ after <= {pair for notice in notices for pair in product(*notice)}
        assert {pair for pair in product(nodes, keys) if desired.get(*pair)} == after
        assert {
            (node, key)
            for node in nodes
            for kind in desired.kinds_of(node)
            for key in desired.keys_of(node, kind)
        } == after
        for node, key in product(nodes, keys):
            covering = {one for one in assignments if node in one.nodes and key in one.keys}
            assert set(desired.assignments_of(node, key)) == covering
            assert desired.is_assigned(key) == any(key in one.keys for one in assignments)


def test_a_policy_costs_one_notification_and_no_memory_for_each_pair():
    desired, notices = DesiredState(), []
    nodes = {f"till-{number}" for number in range(500)}
    keys = {put(desired, KINDS[0], f"menu-{number}") for number in range(500)}
    desired.keys_changed.add(lambda *notice: notices.append(notice))
    tracemalloc.start()
    try:
        desired.assign(Assignment("a policy"), nodes, keys)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert notices == [(nodes, keys)]
    assert peak_bytes < 8 * len(nodes) * len(keys)  # less than a pointer for each


def test_only_the_nodes_of_the_given_shards_are_indexed():
    desired, shards = DesiredState(), frozenset(range(10))
    nodes = {f"till-{number}" for number in range(100)}
    desired.assign(Assignment("a policy"), nodes, {put(desired, KINDS[0], "menu")})
    desired.index_shards(shards)
    assert desired._index.by_node.keys() == {node for node in nodes if shard_of_name(node) in shards}
