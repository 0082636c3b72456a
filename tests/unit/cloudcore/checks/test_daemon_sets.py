"""Which DaemonSets count as reaching devices by accident, and what the fix does to their affinity."""

import pytest

from cloudcore.checks.account import ServedNamespaces
from cloudcore.checks.daemon_sets import Fleet, terms_without_edges
from cloudcore.checks.nodes import NodeFacts, parse_node
from cloudcore.checks.placement import Placement
from support.cluster_checks import DEDICATED, EDGE_LABEL, EVERYTHING, daemon_set, edge_node, requiring, term

LINUX = {"kubernetes.io/os": "linux"}
WORKER = NodeFacts("worker", LINUX | {"kubernetes.io/arch": "amd64", "logs": "on"})
TILL = parse_node(edge_node("till", labels={"region": "north", "logs": "on", "kubernetes.io/arch": "arm64"}))


def stray(nodes, **pod_spec):
    return Fleet(nodes, ServedNamespaces("kubetether")).stray(
        daemon_set("agent", **{"tolerations": EVERYTHING} | pod_spec)
    )


@pytest.mark.parametrize(
    "pod_spec",
    [
        {},
        {"nodeSelector": LINUX},
        {"nodeSelector": {"kubernetes.io/arch": "arm64"}},
        {"nodeSelector": {"logs": "on"}},
        {"affinity": requiring(term("eks.amazonaws.com/compute-type", "NotIn", "fargate"))},
        {"affinity": requiring(term(EDGE_LABEL, "Exists"), term("kubernetes.io/os", "Exists"))},
    ],
)
def test_one_that_does_not_ask_for_devices_is_named(pod_spec):
    assert stray([WORKER, TILL], **pod_spec).edges == ["till"]


@pytest.mark.parametrize(
    "pod_spec",
    [
        {"nodeSelector": {EDGE_LABEL: ""}},
        {"nodeSelector": {"region": "north"}},
        {"nodeSelector": {"kubernetes.io/hostname": "till"}},
        {"nodeName": "till"},
        {"affinity": requiring(term(EDGE_LABEL, "Exists"), term("kubernetes.io/hostname", "In", "worker"))},
        {"tolerations": [*EVERYTHING, DEDICATED]},
    ],
)
def test_one_that_is_meant_for_devices_is_not_named(pod_spec):
    assert Placement({"tolerations": EVERYTHING} | pod_spec).runs_on(TILL)
    assert stray([WORKER, TILL], **pod_spec) is None


def test_before_any_join_it_is_judged_against_a_new_node():
    assert stray([WORKER]).edges == []
    assert stray([WORKER], nodeSelector={"kubernetes.io/arch": "arm64"})
    assert stray([WORKER], nodeSelector={"beta.kubernetes.io/os": "linux"})
    assert not stray([WORKER], nodeSelector={"kubernetes.io/os": "windows"})
    assert not stray([WORKER], tolerations=[])


def test_an_offline_device_counts_as_it_will_when_it_connects():
    unreachable = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
    assert stray([parse_node(edge_node("till", taints=[unreachable]))], tolerations=[]).edges == ["till"]


@pytest.mark.parametrize(
    "terms",
    [
        [term("logs", "Exists")],
        [term("region", "Exists"), term("kubernetes.io/os", "In", "linux")],
        [term("metadata.name", "NotIn", "other", part="matchFields")],
        [{}, term("region", "Exists")],
    ],
)
def test_the_fix_drops_the_devices_and_changes_nothing_for_a_worker(terms):
    before = {"affinity": requiring(*terms)}
    after = {"affinity": requiring(*terms_without_edges(before))}

    assert (Placement(before).selects(TILL), Placement(after).selects(TILL)) == (True, False)
    assert Placement(after).selects(WORKER) == Placement(before).selects(WORKER)
    assert requiring(*terms_without_edges(after)) == after["affinity"]


def test_the_fix_keeps_a_term_that_asks_for_devices():
    wanted = term(EDGE_LABEL, "Exists")
    assert terms_without_edges({"affinity": requiring(wanted, term("logs", "Exists"))})[0] == wanted
