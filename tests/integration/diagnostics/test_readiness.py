"""What the metrics and /readyz say when cloudcore cannot serve."""

import json

from lab.waiting import until, until_equal
from support.metric_pages import edge_metric

JSON = ["--log-format=json"]


def test_both_programs_report_a_lost_broker(make_site):
    with make_site(cloudcore_flags=JSON) as site:
        cloud, edge = site.cloud, site.add_edge("till-1", flags=JSON)
        site.broker.kill()
        cloud.wait_not_ready("broker")
        until(lambda: cloud.metric("kubetether_broker_failures_total", cause="unreachable") >= 2, "retries")
        until_equal(
            lambda: edge_metric(edge, "kubetether_broker_connected"), 0, "the edge to miss the broker"
        )
        assert cloud.metric("kubetether_broker_connected") == 0
        assert cloud.get("/healthz") == "ok\n"
        for process in (cloud, edge):
            messages = [json.loads(line)["message"] for line in process.log().splitlines()]
            assert sum(message.startswith("lost the broker") for message in messages) == 1


def test_cloudcore_is_not_ready_while_a_cache_cannot_load(site):
    cloud = site.cloud
    # This user may do all but read Nodes, so that cache never loads.
    groups = [
        "kubetether.io",
        "coordination.k8s.io",
        "reliablesyncs.kubeedge.io",
        "operations.kubeedge.io",
    ]
    rules = [
        {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["secrets", "configmaps", "namespaces"], "verbs": ["*"]},
    ]
    site.cluster.grant("nodeless", rules)
    try:
        cloud.command.append(f"--kubeconfig={site.cluster.kubeconfig_for('nodeless')}")
        cloud.restart(wait=False)
        cloud.wait_for_log("cannot follow nodes")
        cloud.wait_not_ready("the caches are not loaded: nodes is forbidden")
    finally:
        for kind in ("ClusterRoleBinding", "ClusterRole"):
            site.cluster.api.delete(kind, "lab-nodeless")
