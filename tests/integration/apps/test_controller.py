"""EdgeApp on a real API server, with only the chart's rights. The tests play the Deployment's controller."""

from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lab import argocd
from lab.chart_account import chart_account
from lab.manifests import condition, edge_app
from lab.site import Site
from lab.waiting import until, until_equal
from support.app_checks import CHILDREN, container_of, edit, roll_out, spec_of, wait_reasons

EDGE = "node-role.kubernetes.io/edge"
ENV = [
    {"name": "Z", "value": "1"},
    {"name": "EMPTY", "value": ""},
    {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
    {"name": "CPU", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": 1}}},
]


@pytest.fixture(scope="module")
def cloud(installation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("apps")
    with (
        chart_account(installation.cluster) as kubeconfig,
        Site(installation, folder / "site", kubeconfig=kubeconfig) as site,
    ):
        yield site.cloud


@pytest.fixture
def site(cloud, cluster, namespace):
    """The shared cloudcore, and a namespace for this test's app."""
    yield SimpleNamespace(
        cloud=cloud, cluster=cluster, namespace=namespace, api=cluster.api.within(namespace)
    )
    for kind in ("EdgeApp", *CHILDREN):
        cluster.api.delete_all(kind, namespace)


@pytest.fixture
def app(site):
    """An app whose children exist, and whose Deployment has not rolled out."""
    created = create_app(site)
    wait_reasons(site, Deployment="RollingOut", Service="Applied", Ingress="Applied", Prepull=None)
    return created


def create_app(site):
    expose = {"mode": "Ingress", "ingressDomain": "Shop.example", "ingressClassName": "x", "servicePort": 80}
    return site.api.create(
        edge_app(
            "kiosk",
            "kiosk",
            startCmd=["/kiosk"],
            args=["-v", ""],
            environments=ENV,
            nodeSelector={"region": "north", EDGE: "no"},
            imagePullSecrets=[{"name": "login"}],
            expose=expose | {"nodePort": 30181},
        )
    )


def kubectl(site, *words):
    return site.cluster.kubectl("-n", site.namespace, *words)


def true_conditions(app):
    return {one["type"] for one in app["status"]["conditions"] if one["status"] == "True"}


def requests(site, verbs, resources=("edgeapps", "deployments", "services", "ingresses")):
    """The number of requests, as the API server counts them. So a write that changed nothing counts too."""
    lines = site.api.request_text("GET", "/metrics").splitlines()
    text = "\n".join(line for line in lines if line.startswith("apiserver_request_total{"))
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(s.value for s in samples if s.labels["verb"] in verbs and s.labels["resource"] in resources)


def test_the_children_have_what_the_spec_asks_for(site, app):
    pod, container = spec_of(site, "Deployment")["template"]["spec"], container_of(site)
    assert pod["nodeSelector"] == {"region": "north", EDGE: ""}
    assert (pod["imagePullSecrets"], pod["automountServiceAccountToken"]) == ([{"name": "login"}], False)
    assert [container[key] for key in ("image", "command", "args")] == ["kiosk", ["/kiosk"], ["-v", ""]]
    assert pod["tolerations"] == [{"key": "kubetether.io/edge", "operator": "Exists", "effect": "NoSchedule"}]
    assert container["imagePullPolicy"] == "IfNotPresent"
    assert [one["name"] for one in container["env"]] == ["Z", "EMPTY", "NODE", "CPU"]
    assert container["ports"][0]["containerPort"] == 8080
    (rule,) = spec_of(site, "Ingress")["rules"]
    assert (rule["host"], spec_of(site, "Ingress")["ingressClassName"]) == ("shop.example", "x")
    assert rule["http"]["paths"][0]["backend"]["service"] == {"name": "kiosk", "port": {"number": 80}}
    for kind in CHILDREN:
        (owner,) = site.api.get(kind, "kiosk")["metadata"]["ownerReferences"]
        assert (owner["uid"], owner["controller"]) == (app["metadata"]["uid"], True)


def test_an_object_of_another_owner_stalls_the_app_until_it_is_deleted(site):
    api, ports = site.api, [{"port": 1}]
    foreign = api.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "kiosk"}, "spec": {"ports": ports}}
    )
    create_app(site)
    wait_reasons(site, Deployment="RollingOut", Service="NotOwned", Ingress="Applied", Prepull=None)
    assert true_conditions(wait_reasons(site, Ready="RollingOut", Stalled="NotOwned")) == {
        "Ingress",
        "Stalled",
    }

    roll_out(site)
    assert wait_reasons(site, Deployment="RolledOut", Ready="NotOwned")["status"]["phase"] == "Service"
    assert api.get("Service", "kiosk") == foreign
    api.delete("Service", "kiosk")
    kubectl(site, "wait", "edgeapp/kiosk", "--for=condition=Ready")
    assert kubectl(site, "get", "edgeapps").split()[6:11] == ["kiosk", "Complete", "Success", "1", "1"]


def test_changed_added_and_removed_fields_are_put_back_and_the_annotations_of_others_stay(site, app):
    api, container = site.api, container_of(site)
    before = {kind: spec_of(site, kind) for kind in CHILDREN}
    containers = [
        container | {"image": "other", "env": ENV[::-1], "stdin": True},
        {"name": "x", "image": "x"},
    ]
    template = {"spec": {"containers": containers, "nodeSelector": {EDGE: None, "a": "b"}, "hostPID": True}}
    strategy = {"type": "Recreate", "rollingUpdate": None}
    for kind, spec in [
        ("Deployment", {"template": template, "paused": True, "replicas": 7, "strategy": strategy}),
        ("Deployment", {"template": {"spec": {"imagePullSecrets": None}}}),
        ("Service", {"type": "NodePort", "selector": {"a": "b"}, "ports": [{"name": "app", "port": 81}]}),
        ("Ingress", {"tls": [{"hosts": ["a.example"]}], "rules": [{"host": "a.example"}]}),
    ]:
        api.patch(
            kind, "kiosk", {"metadata": {"annotations": {"note": "mine"}, "labels": None}, "spec": spec}
        )
        until_equal(lambda kind=kind: spec_of(site, kind), before[kind], f"the {kind}'s repair", 20)
        metadata = api.get(kind, "kiosk")["metadata"]
        assert (metadata["annotations"]["note"], metadata["labels"]) == (
            "mine",
            {"kubetether.io/app": "kiosk"},
        )


def test_a_deleted_child_is_created_again(site, app):
    before = spec_of(site, "Deployment")
    site.api.delete("Deployment", "kiosk")
    until_equal(lambda: spec_of(site, "Deployment"), before, "a new Deployment")


def test_the_children_follow_a_restart_a_scale_and_a_change_of_mode(site, app):
    api = site.api
    kubectl(site, "rollout", "restart", "deployment/kiosk")
    kubectl(site, "scale", "edgeapp/kiosk", "--replicas=3")
    edit(site, args=None, expose={"mode": "NODEPORT"})
    wait_reasons(site, Ingress=None, Ready="RollingOut")
    assert api.find("Ingress", "kiosk") is None and "args" not in container_of(site)
    assert spec_of(site, "Service")["ports"][0]["nodePort"] == 30181
    assert "restartedAt" in str(spec_of(site, "Deployment")["template"]["metadata"]["annotations"])
    stalled = {"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}
    roll_out(site, replicas=4, conditions=[stalled])
    assert true_conditions(wait_reasons(site, Ready="ProgressDeadlineExceeded")) == {"Service", "Stalled"}
    scale = api.request("GET", api.path("EdgeApp", "kiosk") + "/scale")
    assert scale["status"] == {"replicas": 4, "selector": "kubetether.io/app=kiosk"}


def test_a_refused_child_blocks_no_other_and_recovers_with_the_spec(site, app):
    before = {kind: spec_of(site, kind) for kind in CHILDREN}
    edit(site, replicas=0, expose={"mode": "NODEPORT", "nodePort": 80})
    assert "range" in condition(wait_reasons(site, Service="WriteFailed"), "Service")["message"]
    assert spec_of(site, "Deployment")["replicas"] == 0
    edit(site, expose={"mode": "ingress"})
    wait_reasons(site, Service="Applied", Ingress="Applied")
    assert all(spec_of(site, kind) == before[kind] for kind in ("Service", "Ingress"))
    roll_out(site, conditions=None)
    ready = wait_reasons(site, Ready="Success")
    assert true_conditions(ready) == {*CHILDREN, "Ready"} and argocd.health(ready)["status"] == "Healthy"


def test_a_restart_of_cloudcore_writes_nothing(site, app):
    roll_out(site)
    wait_reasons(site, Ready="Success")
    site.cloud.stop()
    writing = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
    writes, reads = requests(site, writing), requests(site, ["GET"], ["ingresses"])
    site.cloud.start()
    # A reconcile reads the Ingress once, so the second read shows that the first has ended.
    until(lambda: requests(site, ["GET"], ["ingresses"]) >= reads + 2, "two reconciles")
    assert requests(site, writing) == writes
