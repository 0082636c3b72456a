import pytest

from cloudcore.cli.views.explanation import Explanation, NearMiss
from cloudcore.cli.views.why_text import explanation_lines
from proto.items import Key

PRICES = Key("v1/ConfigMap", "shop", "prices")


@pytest.mark.parametrize(
    ("key", "reason", "text"),
    [
        (PRICES, "ObjectSync shop/till.1", "ObjectSync shop/till.1 pins it"),
        (PRICES, "ClusterObjectSync till.1", "ClusterObjectSync till.1 pins it"),
        (PRICES, "SyncPolicy shop/tills", "SyncPolicy shop/tills selects it"),
        (PRICES, "ClusterSyncPolicy tills", "ClusterSyncPolicy tills selects it"),
        (PRICES, "Pod shop/app", "Pod shop/app is bound to the node and needs it"),
        (Key("v1/Pod", "shop", "app"), "Pod shop/app", "the pod is bound to the node"),
        (Key("v1/Service", "shop", "app"), "its kubelet", "the node's kubelet needs it"),
        (Key("v1/Node", "", "till"), "its own Node", "every edge node stores its own Node object"),
    ],
)
def test_each_reason_is_a_sentence(key, reason, text):
    lines = explanation_lines(key, "till", Explanation(reasons=[reason]))
    assert list(lines) == [f"{key} is assigned to till because:", f"  {text}"]


def test_an_obstacle_comes_before_what_it_blocks():
    explanation = Explanation(
        obstacles=["it is absent"], near_misses=[NearMiss("its kubelet", "it would put it there")]
    )
    assert list(explanation_lines(PRICES, "till", explanation)) == [
        "v1/ConfigMap shop/prices is not assigned to till:",
        "  it is absent",
        "Candidates that do not assign it:",
        "  the node's kubelet: it would assign the object, except for the problem above",
    ]


def test_a_problem_of_a_policy_that_assigns_the_object_is_a_warning():
    policy = "SyncPolicy shop/tills"
    explanation = Explanation(reasons=[policy], near_misses=[NearMiss(policy, "it has a problem: too large")])
    assert list(explanation_lines(PRICES, "till", explanation))[2:] == [
        f"Warning: {policy}: it has a problem: too large"
    ]
