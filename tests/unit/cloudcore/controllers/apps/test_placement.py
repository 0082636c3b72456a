import pytest

from cloudcore.controllers.apps.placement import could_run
from cloudcore.desired.nodes import parse_node
from cloudcore.kube.node_metadata import EDGE_TAINT, KEY_ANNOTATION, KUBELET_ANNOTATION


def node(spec, annotations=(KEY_ANNOTATION, KUBELET_ANNOTATION)):
    metadata = {"name": "till", "uid": "1", "labels": {"region": "north"}}
    return parse_node(
        {"metadata": metadata | {"annotations": dict.fromkeys(annotations, "true")}, "spec": spec}
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, True),
        ({"taints": [EDGE_TAINT, {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]}, True),
        ({"taints": [{"key": "team", "effect": "PreferNoSchedule"}]}, True),
        ({"taints": [{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]}, False),
        ({"taints": [{"key": "team", "effect": "NoExecute"}]}, False),
        ({"unschedulable": True}, False),
    ],
)
def test_a_taint_or_a_cordon_keeps_an_app_away(spec, expected):
    assert could_run(node(spec), {"region": "north"}) == expected


def test_an_app_needs_its_labels_and_a_kubelet():
    assert not could_run(node({}), {"region": "south"})
    assert not could_run(node({}, [KEY_ANNOTATION]), {})
