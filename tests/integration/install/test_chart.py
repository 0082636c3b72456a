"""What the chart renders and refuses, and whether a real API server accepts it."""

import re

import pytest
import yaml

from cloudcore.controllers.pods.impersonation_role import ROLE_NAME, impersonation_rules
from cloudcore.install.admission import load_admission_policies
from cloudcore.install.crds import load_crds
from lab import manifests
from lab.helm import CHART, Helm
from lab.process import run
from lab.servers.cluster import kubectl
from lab.site import CLOUDCORE
from lab.waiting import until

BUNDLED = {"advertise": {"brokers": ["mqtts://edge.example.com:8883"]}}
CLUSTER_SCOPED = {"apiGroup": "", "resources": ["namespaces"], "clusterScoped": True}
OWN_BROKER = {
    "mosquitto": {"enabled": False},
    "broker": {
        "urls": ["wss://mqtt.example.com/mqtt"],
        "username": "cloud: 1",
        "secret": {"name": "login", "password": "pass", "ca": "ca.crt", "cert": "tls.crt", "key": "tls.key"},
    },
    "cloudcore": {
        "service": {
            "type": "LoadBalancer",
            "ipFamilyPolicy": "PreferDualStack",
            "annotations": {"example.com/public": "true"},
        },
        "extraEnv": [{"name": "NO_PROXY", "value": "*"}],
        "podAnnotations": {"example.com/note": "1"},
    },
    "kubectl": {
        "port": 10260,
        "address": "10.96.0.77",
        "idleTimeout": "1h30m",
        "signer": "kubernetes.io/kubelet-serving",
        "selfApprove": True,
    },
    "images": {"registries": ["docker.io"], "sandboxImages": ["pause:3"], "ca": {"secret": "registry-ca"}},
    "syncedKinds": [],
    "watchNamespaces": ["default"],
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"operator": "Exists"}],
    "imagePullSecrets": [{"name": "registry"}],
}


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path, "kubetether")


def one(rendered, kind, name):
    (found,) = (m for m in rendered if (m["kind"], m["metadata"]["name"]) == (kind, f"kubetether-{name}"))
    return found


def pod_of(rendered, name):
    return one(rendered, "Deployment", name)["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", [BUNDLED, OWN_BROKER])
def test_it_passes_lint(helm, values):
    helm("lint", "--strict", CHART, values=values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "devices need the broker's address"),
        ({"advertise": {"brokers": ["edge.example.com"]}}, "advertise/brokers/0"),
        ({"advertise": {"brokers": ["mqtt://edge.example.com"]}}, "speaks only mqtts://"),
        ({"mosquitto": {"enabled": False}}, "set broker.urls"),
        (BUNDLED | {"broker": {"urls": ["mqtt://other"]}}, "mosquitto.enabled=false"),
        (BUNDLED | {"replicaCount": 2}, "replicaCount"),
        (BUNDLED | {"cloudcore": {"replicas": "two"}}, "cloudcore/replicas"),
        (BUNDLED | {"certificateNames": ["host:8883"]}, "certificateNames/0"),
        (BUNDLED | {"topicPrefix": "shops/#"}, "topicPrefix"),
        (BUNDLED | {"syncedKinds": [{"apiGroup": "", "resources": ["ConfigMap"]}]}, "resources/0"),
        (BUNDLED | {"syncedKinds": [{"apiGroup": "", "resources": ["nodes/proxy"]}]}, "resources/0"),
        (BUNDLED | {"syncedKinds": [{"apiGroup": "", "resources": ["*"]}]}, "resources/0"),
        (BUNDLED | {"watchNamespaces": ["shop", "kubetether"]}, "the release's namespace"),
        (BUNDLED | {"watchNamespaces": ["kube-system"]}, "cannot have kube-system"),
        (BUNDLED | {"cloudcore": {"extraArgs": ["--watch-namespace=shop"]}}, "set watchNamespaces"),
        (BUNDLED | {"cloudcore": {"extraArgs": ["--watch-namespace", "shop"]}}, "set watchNamespaces"),
        (
            BUNDLED | {"cloudcore": {"extraEnv": [{"name": "CLOUDCORE_WATCH_NAMESPACE"}]}},
            "set watchNamespaces",
        ),
        (BUNDLED | {"watchNamespaces": [""]}, "watchNamespaces/0"),
        (BUNDLED | {"watchNamespaces": ["shop"], "pods": {"nodeNames": ["till"]}}, "remove pods.nodeNames"),
        (BUNDLED | {"syncedKinds": [CLUSTER_SCOPED | {"resources": ["secrets"]}]}, "are namespaced"),
        (BUNDLED | {"images": {"registries": ["ghcr.io/shop"]}}, "images/registries/0"),
        (BUNDLED | {"images": {"sandboxImages": ["pause"]}}, "set images.registries"),
        (BUNDLED | {"cloudcore": {"extraArgs": ["--image-registry=ghcr.io"]}}, "set images.registries"),
        (BUNDLED | {"kubectl": {"port": 8443}}, "cloudcore's HTTPS port"),
        (BUNDLED | {"kubectl": {"address": "edge.example.com"}}, "kubectl/address"),
        (BUNDLED | {"kubectl": {"idleTimeout": "soon"}}, "kubectl/idleTimeout"),
        (BUNDLED | {"kubectl": {"selfApprove": True}}, "needs kubectl.signer"),
        (BUNDLED | {"kubectl": {"signer": "kubernetes.io/*"}}, "kubectl/signer"),
        (BUNDLED | {"kubectl": {"signer": "kubernetes.io/kube-apiserver-client"}}, "serving certificates"),
        (BUNDLED | {"kubectl": {"service": {"type": "LoadBalancer"}}}, "needs kubectl.address"),
        (OWN_BROKER | {"broker": {"urls": ["mqtt://b"], "secret": {"name": "s"}}}, "needs both a name"),
        (OWN_BROKER | {"broker": {"urls": ["mqtt://b"], "secret": {"name": "s", "key": "k"}}}, "go together"),
    ],
)
def test_a_bad_value_is_named(helm, values, message):
    result = helm("template", "kubetether", CHART, values=values, check=False)
    assert result.returncode == 1
    assert message in result.stderr


def test_a_listed_registry_gives_cloudcore_a_cache_in_a_larger_volume(helm):
    images = {"registries": ["http://[::1]:5000"], "cacheSize": "2Gi"}
    rendered = helm("template", "kubetether", CHART, values=BUNDLED | {"images": images}).stdout
    pod = pod_of(filter(None, yaml.safe_load_all(rendered)), "cloudcore")
    (container,) = pod["containers"]
    flags = {"--image-registry=http://[::1]:5000", "--cache-size=2Gi", "--cache-dir=/var/cache/kubetether"}
    assert flags <= set(container["args"])
    assert {"name": "cache", "mountPath": "/var/cache/kubetether"} in container["volumeMounts"]
    assert {"name": "cache", "emptyDir": {"sizeLimit": "2253Mi"}} in pod["volumes"]


def test_advertised_names_reach_the_certificates(helm):
    advertise = {"brokers": ["mqtts://[fd00::1]:8883", "mqtts://b.example"], "join": "https://c.example:443"}
    rendered = helm.template({"advertise": advertise, "certificateNames": ["10.0.0.1", "b.example"]})

    def hosts(container):
        return [arg.removeprefix("--host=") for arg in container["args"] if arg.startswith("--host=")]

    broker, cloud = pod_of(rendered, "mosquitto")["initContainers"][0], pod_of(rendered, "cloudcore")
    assert hosts(broker) == ["kubetether-mosquitto.kubetether.svc", "fd00::1", "b.example", "10.0.0.1"]
    assert hosts(cloud["containers"][0])[1:] == ["c.example", "10.0.0.1", "b.example"]


def test_the_bundled_mosquitto_is_pinned_to_2_0_21_or_later(helm):
    image = pod_of(helm.template(BUNDLED), "mosquitto")["containers"][0]["image"]
    major, minor, patch = map(int, image.removeprefix("eclipse-mosquitto:").split("."))
    assert (major, minor, patch) >= (2, 0, 21)


def test_an_own_broker_replaces_mosquitto(helm):
    rendered = helm.template(OWN_BROKER)
    assert "mosquitto" not in yaml.safe_dump(rendered)
    arguments = pod_of(rendered, "cloudcore")["containers"][0]["args"]
    assert {"--broker-username=cloud: 1", "--watch-namespace=default", "--listen=[::]:8443"} <= set(arguments)
    # The real program knows every flag, and gets as far as the first mounted file.
    result = run([*CLOUDCORE, "run", *arguments, "--kubeconfig=/nonexistent"], check=False)
    assert result.returncode == 1
    assert "/etc/kubetether/broker/" in result.stderr


def test_the_service_monitor_selects_cloudcore_s_service(helm):
    rendered = helm.template(BUNDLED | {"serviceMonitor": {"enabled": True, "labels": {"release": "p"}}})
    monitor, service = one(rendered, "ServiceMonitor", "cloudcore"), one(rendered, "Service", "cloudcore")
    assert monitor["metadata"]["labels"]["release"] == "p"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def kubelet_flags(rendered):
    return [arg for arg in pod_of(rendered, "cloudcore")["containers"][0]["args"] if "--kubelet" in arg]


def test_the_kubelet_port_is_on_by_default_and_in_no_service(helm):
    rendered = helm.template(BUNDLED)
    assert kubelet_flags(rendered) == ["--kubelet-listen=[::]:10250"]
    targets = [port["targetPort"] for m in rendered if m["kind"] == "Service" for port in m["spec"]["ports"]]
    assert len(targets) == 2
    assert "kubelet" not in targets
    # As `helm upgrade --reuse-values` leaves it.
    assert helm.template(BUNDLED | {"kubectl": None}) == rendered


@pytest.mark.parametrize(
    "off", [{"kubectl": OWN_BROKER["kubectl"] | {"enabled": False}}, {"pods": {"enabled": False}}]
)
def test_without_kubectl_there_is_no_port_service_or_right_for_it(helm, off):
    rendered = [m for m in helm.template(OWN_BROKER | off) if "install" not in m["metadata"]["name"]]
    assert not re.findall("kubelet|certificates.k8s.io", yaml.safe_dump(rendered))


def test_the_kubectl_values_reach_cloudcore(helm):
    assert kubelet_flags(helm.template(OWN_BROKER)) == [
        "--kubelet-listen=[::]:10260",
        "--kubelet-address=10.96.0.77",
        "--kubelet-idle-timeout=1h30m",
        "--kubelet-signer=kubernetes.io/kubelet-serving",
        "--kubelet-self-approve",
    ]


def test_a_load_balancer_gets_the_kubelet_address_by_its_annotations(helm):
    service = {"type": "LoadBalancer", "annotations": {"example.com/address": "fd00::7"}}
    rendered = helm.template(BUNDLED | {"kubectl": {"address": "fd00::7", "service": service}})
    made = one(rendered, "Service", "kubelet")
    assert made["metadata"]["annotations"] == service["annotations"]
    assert (made["spec"]["type"], made["spec"]["ipFamilies"]) == ("LoadBalancer", ["IPv6"])
    assert "clusterIP" not in made["spec"]


def resources_of(role, verb):
    return {name for rule in role["rules"] if verb in rule["verbs"] for name in rule["resources"]}


def test_without_apps_the_account_creates_no_workload(helm):
    def created(enabled):
        rendered = helm.template(BUNDLED | {"apps": {"enabled": enabled}})
        return resources_of(one(rendered, "ClusterRole", "cloudcore"), "create")

    assert created(True) - created(False) == {"deployments", "services", "ingresses", "imageprepulljobs"}
    # As `helm upgrade --reuse-values` leaves it.
    assert one(helm.template(BUNDLED | {"apps": None}), "ClusterRole", "cloudcore") == one(
        helm.template(BUNDLED), "ClusterRole", "cloudcore"
    )


def test_the_right_to_patch_daemon_sets_can_be_left_out(helm):
    def patched(values, role="cloudcore"):
        return resources_of(one(helm.template(BUNDLED | values), "ClusterRole", role), "patch")

    assert patched({}) - patched({"rollouts": {"daemonSets": False}}) == {"daemonsets"}
    assert "daemonsets" in patched({"rollouts": None})  # as `helm upgrade --reuse-values` leaves it
    assert "daemonsets" not in patched({"pods": {"enabled": False}})
    confined = {"watchNamespaces": ["shop"]}
    assert "daemonsets" in patched(confined, "watched") - patched(confined)


def test_with_watch_namespaces_only_cluster_scoped_kinds_are_synced_cluster_wide(helm):
    kinds = [CLUSTER_SCOPED, {"apiGroup": "apps", "resources": ["statefulsets"]}]
    rendered = helm.template(BUNDLED | {"watchNamespaces": ["shop"], "syncedKinds": kinds})
    for role, expected in (("cloudcore", "namespaces"), ("watched", "statefulsets")):
        listed = resources_of(one(rendered, "ClusterRole", role), "list")
        assert listed & {"namespaces", "statefulsets"} == {expected}


def test_the_users_own_affinity_is_kept(helm):
    pool = {"key": "pool", "operator": "Exists"}
    nodes = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [pool]}]
        },
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {}}],
    }
    affinity = {"nodeAffinity": nodes, "podAntiAffinity": {}}
    rendered = helm.template(BUNDLED | {"affinity": affinity})
    (term,) = nodes["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    term["matchExpressions"].append({"key": "node-role.kubernetes.io/edge", "operator": "DoesNotExist"})
    assert [pod_of(rendered, name)["affinity"] for name in ("cloudcore", "mosquitto")] == [affinity] * 2


def test_the_install_job_may_write_exactly_what_we_ship(helm):
    rules = one(helm.template(BUNDLED), "ClusterRole", "install")["rules"]
    allowed = {name for rule in rules for name in rule.get("resourceNames", ())}
    assert allowed == {
        manifest["metadata"]["name"] for manifest in (*load_crds(), *load_admission_policies("edge"))
    }
    assert [rule["verbs"] for rule in rules if "resourceNames" not in rule] == [["get", "list"]]


@pytest.mark.parametrize("values", [BUNDLED, OWN_BROKER])
def test_the_plain_manifests_pass_the_restricted_level(cluster, namespace, tmp_path, values):
    level = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    cluster.api.patch("Namespace", namespace, {"metadata": {"labels": level}})
    dry_run = ("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")
    lax = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lax", "namespace": namespace}}
    lax["spec"] = {"containers": [{"name": "lax", "image": "lax"}]}
    until(
        lambda: (
            "PodSecurity"
            in kubectl(cluster.kubeconfig, *dry_run, stdin=yaml.safe_dump(lax), check=False).stderr
        ),
        "the level to be enforced",
    )
    cluster.kubectl(*dry_run, stdin=yaml.safe_dump_all(Helm(tmp_path, namespace).template(values)))


@pytest.fixture(scope="module")
def applied(make_cluster, tmp_path_factory):
    """An empty cluster to which the plain manifests were applied twice, and the last of those manifests."""
    helm = Helm(tmp_path_factory.mktemp("helm"), "kubetether")
    values = BUNDLED | {"syncedKinds": [{"apiGroup": "apps", "resources": ["deployments"]}]}
    values["pods"] = {"enabled": False}
    with make_cluster() as cluster:
        cluster.api.create(manifests.namespace("kubetether"))
        for tag in ("first", "second"):
            rendered = helm.template(values | {"image": {"tag": tag}})
            cluster.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(rendered))
        yield cluster, rendered


def account(name):
    return f"system:serviceaccount:kubetether:kubetether-{name}"


def test_plain_manifests_grant_enough_to_install(applied):
    cluster, rendered = applied
    # Without our label, as KubeEdge's is.
    foreign = next(crd for crd in load_crds() if crd["spec"]["names"]["kind"] == "ObjectSync")
    foreign = cluster.api.create(foreign | {"metadata": {"name": foreign["metadata"]["name"]}})
    job = next(m for m in rendered if m["kind"] == "Job")["spec"]["template"]["spec"]
    for container in job["containers"]:
        run(
            [
                *CLOUDCORE,
                *container["command"][1:],
                "--kubeconfig",
                cluster.kubeconfig_for(account("install")),
            ]
        )
    assert cluster.api.names("CustomResourceDefinition") == {crd["metadata"]["name"] for crd in load_crds()}
    assert (
        "labels" not in cluster.api.get("CustomResourceDefinition", foreign["metadata"]["name"])["metadata"]
    )


def test_plain_manifests_grant_little_else(applied):
    cluster, _ = applied

    def may(name, question):
        asked = ("auth", "can-i", *question.split(), f"--as={account(name)}")
        return {"yes": True, "no": False}[kubectl(cluster.kubeconfig, *asked, check=False).stdout.split()[0]]

    until(lambda: may("cloudcore", "watch deployments.apps -A"), "the roles to take effect")
    for question in ("watch leases", "update leases/cloudcore-seat-0", "update leases/cloudcore-shard-31"):
        assert may("cloudcore", f"{question} -n kubetether"), question
    for name, question in [
        ("cloudcore", "update leases/another -n kubetether"),
        ("cloudcore", "get secrets -n default"),
        ("cloudcore", "list secrets -A"),
        ("cloudcore", "patch pods -A"),
        ("cloudcore", "impersonate users"),
        ("cloudcore", "delete nodes"),
        ("cloudcore", "patch customresourcedefinitions"),
        ("cloudcore", "patch leases -n kube-system"),
        ("mosquitto", "list secrets -n kubetether"),
        ("install", "create customresourcedefinitions"),
    ]:
        assert not may(name, question), (name, question)


def test_an_upgrade_and_an_apply_keep_the_list_of_nodes(cluster, namespace, tmp_path):
    helm, values = Helm(tmp_path, namespace, cluster.kubeconfig), BUNDLED | {"installJob": {"enabled": False}}
    rules = impersonation_rules({"till"})
    helm("install", "kubetether", CHART, values=values)
    try:
        cluster.api.patch("ClusterRole", ROLE_NAME, {"rules": rules})
        helm("upgrade", "kubetether", CHART, values=values | {"image": {"tag": "next"}})
        role = yaml.safe_dump(one(helm.template(values), "ClusterRole", "impersonation"))
        for flags in ([], [], ["--server-side", "--force-conflicts"]):
            cluster.kubectl("apply", *flags, "-f", "-", stdin=role)
        assert cluster.api.get("ClusterRole", ROLE_NAME)["rules"] == rules
    finally:
        helm("uninstall", "kubetether")


def test_a_second_release_is_refused(cluster, namespace, tmp_path):
    first = Helm(tmp_path, namespace, cluster.kubeconfig)
    first("install", "one", CHART, values=BUNDLED | {"installJob": {"enabled": False}})
    try:
        second = Helm(tmp_path, "default", cluster.kubeconfig)
        result = second("install", "two", CHART, "--timeout=5s", values=BUNDLED, check=False)
        assert 'ClusterRole "kubetether-cloudcore"' in result.stderr
        assert not cluster.api.names("Job", "default")
    finally:
        first("uninstall", "one")
