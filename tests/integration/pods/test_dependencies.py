"""What a node with a kubelet holds. No kubelet runs, and cloudcore has only the Helm chart's permissions."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from cloudcore.controllers.annotations import EVICT_AFTER_ANNOTATION
from cloudcore.controllers.pods.eviction import NOT_READY, UNREACHABLE
from cloudcore.kube.node_metadata import DEDICATED_ANNOTATION, EDGE_TAINT, KUBELET_ANNOTATION
from lab import busy_cluster
from lab.helm import Helm
from lab.manifests import pin, sync_policy
from lab.servers.cluster import kubectl
from lab.waiting import until, until_equal
from proto.sync.status_overlay import PODS_COMPLETE
from support.deletion_checks import flush
from support.sync_checks import rule, wait_event

USER = "pod-dependencies"
VALUES = {
    "advertise": {"brokers": ["mqtts://edge.example.com:8883"]},
    "syncedKinds": [],
    "pods": {"nodeNames": ["till"]},
}


@pytest.fixture(scope="module")
def site(module_site, cluster, tmp_path_factory):
    rendered = Helm(tmp_path_factory.mktemp("helm"), "kubetether").template(VALUES)
    roles = [m for m in rendered if m["kind"].endswith("Role") and "cloudcore" in m["metadata"]["name"]]
    with ExitStack() as stack:
        for role in roles:
            namespace = role["metadata"].get("namespace")
            metadata = {"name": USER, **({"namespace": namespace} if namespace else {})}
            binding = {
                "apiVersion": role["apiVersion"],
                "kind": f"{role['kind']}Binding",
                "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role["kind"], "name": USER},
                "subjects": [{"kind": "User", "name": USER}],
            }
            for manifest in (role, binding):
                cluster.api.create(manifest | {"metadata": metadata})
                stack.callback(cluster.api.delete, manifest["kind"], USER, namespace)
        cloud = module_site.cloud
        assert cloud.stop() == 0
        cloud.command = [*cloud.command, f"--kubeconfig={cluster.kubeconfig_for(USER)}"]
        cloud.start()
        yield module_site


@pytest.fixture(scope="module")
def shared_edge(site):
    return site.add_edge("till")


@pytest.fixture
def edge(site, shared_edge):
    """Its Node says that it has a kubelet."""
    annotate(site, "Node", "till", KUBELET_ANNOTATION, "true")
    return shared_edge


@pytest.fixture
def create(site):
    """Creates an object, and removes it afterwards."""
    with ExitStack() as stack:

        def remove(kind, name, namespace):
            if site.api.find(kind, name, namespace):
                site.api.delete(kind, name, namespace)
            if site.api.find(kind, name, namespace):
                site.api.patch(kind, name, {"metadata": {"finalizers": None}}, namespace=namespace)

        def create(api_version, kind, name, metadata=None, **fields):
            head = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **(metadata or {})}}
            made = site.api.create(head | fields)
            stack.callback(remove, kind, name, made["metadata"].get("namespace"))
            return made

        yield create


@pytest.fixture
def pods(create):
    """Two pods on the node, one on another node, and what they refer to. `late` and `data` do not exist yet."""
    for name in ("menu", "unused"):
        create("v1", "ConfigMap", name)
    for name in ("pull", "disk-key", "unused"):
        create("v1", "Secret", name, stringData={"k": "v"})
    menu, absent = {"configMap": {"name": "menu"}}, {"configMap": {"name": "late"}}
    data = {"persistentVolumeClaim": {"claimName": "data"}}
    brief = [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}]
    specs = {
        "till": pod_spec("till", menu, absent, data, imagePullSecrets=[{"name": "pull"}]),
        "second": pod_spec("till", menu, tolerations=brief),
        "elsewhere": pod_spec("other", {"secret": {"secretName": "unused"}}),
    }
    return {name: create("v1", "Pod", name, spec=spec) for name, spec in specs.items()}


def create_volume(create, namespace):
    """The claim `data`, bound to a volume that needs the Secret `disk-key`."""
    modes = {"accessModes": ["ReadWriteOnce"]}
    request = {"resources": {"requests": {"storage": "1Mi"}}, "volumeName": namespace}
    create("v1", "PersistentVolumeClaim", "data", spec=modes | request)
    csi = {"driver": "example.com", "volumeHandle": "1"}
    csi["nodeStageSecretRef"] = {"namespace": namespace, "name": "disk-key"}
    bound = {"capacity": {"storage": "1Mi"}, "claimRef": {"namespace": namespace, "name": "data"}}
    create("v1", "PersistentVolume", namespace, spec=modes | bound | {"csi": csi})


def create_slices(create):
    for name, node in (("here", "till"), ("there", "other")):
        endpoints = [{"addresses": ["10.1.0.1"], "nodeName": node}]
        create("discovery.k8s.io/v1", "EndpointSlice", name, addressType="IPv4", endpoints=endpoints)


def annotate(site, kind, name, annotation, value):
    site.api.patch(kind, name, {"metadata": {"annotations": {annotation: value}}})


def pod_spec(node, *volumes, **fields):
    return {
        "nodeName": node,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "busybox"}],
        "volumes": [{"name": f"v{number}", **volume} for number, volume in enumerate(volumes)],
        **fields,
    }


def wait_holds(edge, **names_by_kind):
    def read():
        return {kind: edge.api.names(kind) for kind in names_by_kind}

    until_equal(read, names_by_kind, f"what {edge.name} holds")


def holds_marker(edge):
    with closing(sqlite3.connect(f"file:{edge.data_dir}/store.db?mode=ro", uri=True)) as store:
        return store.execute("SELECT * FROM objects WHERE kind = ?", [PODS_COMPLETE.kind]).fetchall()


def wait_tolerates(site, name, unreachable, not_ready):
    def read():
        tolerations = site.api.get("Pod", name)["spec"]["tolerations"]
        return {t.get("key"): t.get("tolerationSeconds") for t in tolerations if t.get("key")}

    until_equal(read, {UNREACHABLE: unreachable, NOT_READY: not_ready}, f"the tolerations of {name}")


def test_a_node_gets_its_pods_and_what_they_need_once_it_has_a_kubelet(site, shared_edge, create, pods):
    edge = shared_edge
    annotate(site, "Node", "till", KUBELET_ANNOTATION, None)
    inside = create("v1", "Pod", site.namespace, {"namespace": "kubetether"}, spec=pod_spec("till"))
    create("v1", "Service", "shop", spec={"ports": [{"port": 80}]})
    create_slices(create)
    flush(site, edge)
    assert not holds_marker(edge)

    annotate(site, "Node", "till", KUBELET_ANNOTATION, "true")
    wait_holds(edge, Pod={"till", "second"}, ConfigMap={"menu"}, Secret={"pull"}, Service={"shop"})
    wait_holds(edge, EndpointSlice={"here"}, RuntimeClass=set(), CSIDriver=set(), ServiceCIDR={"kubernetes"})
    until(lambda: holds_marker(edge), "the marker")
    assert "own namespace" in wait_event(site, inside, "PodWithheld")
    assert edge.api.names("Pod", "kubetether") == set()


def test_dependencies_that_are_created_later_follow_with_receipts(site, edge, create, pods):
    wait_holds(edge, Pod={"till", "second"}, ConfigMap={"menu"}, Secret={"pull"})
    create("v1", "Service", "shop", spec={"ports": [{"port": 80}]})
    create("v1", "ConfigMap", "late")
    create_volume(create, site.namespace)
    wait_holds(edge, ConfigMap={"menu", "late"}, Secret={"pull", "disk-key"}, Service={"shop"})
    wait_holds(edge, PersistentVolume={site.namespace})
    until_equal(
        lambda: sorted(found["spec"]["objectName"] for found in site.api.list("ObjectSync", site.namespace)),
        ["data", "disk-key", "late", "menu", "pull", "second", "till"],
        "the receipts",
    )


def test_an_endpoint_slice_leaves_with_its_last_endpoint_on_the_node(site, edge, create):
    create_slices(create)
    wait_holds(edge, EndpointSlice={"here"})
    site.api.patch("EndpointSlice", "here", {"endpoints": [{"addresses": ["10.1.0.1"], "nodeName": "other"}]})
    wait_holds(edge, EndpointSlice=set())


def test_pods_tolerate_an_outage_for_ever_or_as_long_as_their_annotation_says(site, edge, pods):
    wait_tolerates(site, "till", None, 300)
    wait_tolerates(site, "second", None, 300)
    annotate(site, "Pod", "till", EVICT_AFTER_ANNOTATION, "2h")
    wait_tolerates(site, "till", 7200, 300)
    annotate(site, "Pod", "till", EVICT_AFTER_ANNOTATION, "soon")
    assert "'soon' is not a duration" in wait_event(site, pods["till"], "InvalidEvictAfter")
    wait_tolerates(site, "till", None, 300)
    assert site.api.get("Pod", "elsewhere") == pods["elsewhere"]


def test_a_restart_rewrites_nothing_and_a_dependency_leaves_with_its_last_pod(site, edge, create, pods):
    create_volume(create, site.namespace)
    wait_holds(edge, Pod={"till", "second"}, Secret={"pull", "disk-key"}, PersistentVolume={site.namespace})
    wait_tolerates(site, "second", None, 300)
    marker, second = until(lambda: holds_marker(edge), "the marker"), site.api.get("Pod", "second")
    site.cloud.kill()
    site.api.delete("Pod", "till")
    site.cluster.api.delete_all("Lease", "kubetether")
    site.cloud.start()
    wait_holds(edge, Pod={"second"}, ConfigMap={"menu"}, Secret=set(), PersistentVolume=set())
    assert holds_marker(edge) == marker
    assert site.api.get("Pod", "second") == second


def test_a_secret_is_stored_before_its_pod_even_if_its_watch_lags(edge, create):
    """Secrets have their own watch, on which a large one falls behind its pod."""
    until(lambda: holds_marker(edge), "the marker")

    def make_pair(name):
        create("v1", "Secret", name, stringData={"k": name * 50_000})
        create("v1", "Pod", name, spec=pod_spec("till", {"secret": {"secretName": name}}))

    pairs = {f"pair-{number}" for number in range(12)}
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(make_pair, pairs))
    wait_holds(edge, Pod=pairs, Secret=pairs)
    for name in pairs:
        stored = [int(edge.api.get(kind, name)["metadata"]["resourceVersion"]) for kind in ("Secret", "Pod")]
        assert stored == sorted(stored)


def test_a_pod_gets_a_secret_whose_body_was_dropped(site, edge, create):
    create("v1", "Secret", "early", stringData={"k": "v"})
    later = busy_cluster.add_helm_secrets(site.api, site.namespace, 8, 1_000_000)
    create("v1", "Pod", "last", spec=pod_spec("till", {"secret": {"secretName": later[-1]}}))
    wait_holds(edge, Pod={"last"}, Secret={later[-1]})

    create("v1", "Pod", "first", spec=pod_spec("till", {"secret": {"secretName": "early"}}))
    wait_holds(edge, Pod={"first", "last"})
    assert edge.api.get("Secret", "early")["data"] == {"k": "dg=="}
    site.api.delete_all("Secret", site.namespace)


def test_no_policy_or_pin_sends_a_pod_of_cloudcores_namespace(site, edge, create):
    inside = create("v1", "Pod", site.namespace, {"namespace": "kubetether"}, spec=pod_spec("till"))
    create("v1", "Pod", "outside", spec=pod_spec("other"))
    policy = sync_policy(
        "pods", rule("Pod", namespaces=["kubetether", site.namespace]), kind="ClusterSyncPolicy"
    )
    for manifest in (policy, pin("till", inside)):
        metadata = manifest["metadata"]
        made = create(
            manifest["apiVersion"], manifest["kind"], metadata["name"], metadata, spec=manifest["spec"]
        )
        assert "never sync" in wait_event(site, made, "SecretWithheld")
    wait_holds(edge, Pod={"outside"})
    flush(site, edge)
    assert edge.api.names("Pod", "kubetether") == set()


@pytest.fixture
def dedicated(site, edge):
    annotate(site, "Node", "till", DEDICATED_ANNOTATION, "true")
    flush(site, edge)
    yield edge
    annotate(site, "Node", "till", DEDICATED_ANNOTATION, None)


def test_a_dedicated_node_gets_only_pods_that_name_its_taint(site, dedicated, create):
    tolerations = {
        "named": [{"key": EDGE_TAINT["key"], "operator": "Exists"}],
        "blanket": [{"operator": "Exists"}],
    }
    pods = {}
    for name in ("plain", "blanket", "named"):
        create("v1", "Secret", name)
        spec = pod_spec("till", {"secret": {"secretName": name}}, tolerations=tolerations.get(name))
        pods[name] = create("v1", "Pod", name, spec=spec)
    for name in ("plain", "blanket"):
        assert EDGE_TAINT["key"] in wait_event(site, pods[name], "PodWithheld")
    wait_holds(dedicated, Pod={"named"}, Secret={"named"})
    why = site.cloudcore("why", "pod/blanket", "--node=till", f"--namespace={site.namespace}", check=False)
    assert "till is dedicated" in why.stdout


def test_pods_follow_a_change_of_the_dedicated_annotation(site, dedicated, create):
    wait_event(site, create("v1", "Pod", "plain", spec=pod_spec("till")), "PodWithheld")
    annotate(site, "Node", "till", DEDICATED_ANNOTATION, None)
    wait_holds(dedicated, Pod={"plain"})
    annotate(site, "Node", "till", DEDICATED_ANNOTATION, "true")
    wait_holds(dedicated, Pod=set())


def test_the_deletion_of_a_withheld_pod_is_completed_unless_it_has_run(site, dedicated, create):
    for name in ("started", "unsent"):
        create("v1", "Pod", name, spec=pod_spec("till", terminationGracePeriodSeconds=30))
    site.api.patch("Pod", "started", {"status": {"startTime": "2026-01-01T00:00:00Z"}}, subresource="status")
    for name in ("started", "unsent"):
        site.api.delete("Pod", name)
    until_equal(lambda: site.api.names("Pod"), {"started"}, "the pods")
    site.api.request("DELETE", f"{site.api.path('Pod', 'started')}?gracePeriodSeconds=0")


def test_a_running_pod_that_becomes_withheld_is_no_longer_ready(site, dedicated, create):
    annotate(site, "Node", "till", DEDICATED_ANNOTATION, None)
    create("v1", "Pod", "running", spec=pod_spec("till"))
    wait_holds(dedicated, Pod={"running"})
    types = ("Initialized", "ContainersReady", "Ready")
    status = {"phase": "Running", "conditions": [{"type": name, "status": "True"} for name in types]}
    site.api.patch("Pod", "running", {"status": status}, subresource="status")

    annotate(site, "Node", "till", DEDICATED_ANNOTATION, "true")

    def conditions():
        return [
            (c["status"], c.get("reason")) for c in site.api.get("Pod", "running")["status"]["conditions"]
        ]

    until_equal(conditions, [("True", None), *[("False", "PodWithheld")] * 2], "the pod's conditions")


def test_cloudcore_may_impersonate_only_nodes(site):
    def may_read_as(user):
        as_node = (f"--as={user}", "--as-group=system:nodes")
        asked = kubectl(site.cluster.kubeconfig_for(USER), "get", "--raw=/api", *as_node, check=False)
        return asked.returncode == 0

    assert may_read_as("system:node:till")
    assert not may_read_as("system:kube-controller-manager")
