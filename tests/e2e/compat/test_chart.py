"""No value of a released Helm chart is gone, and either release of cloudcore works with the other's rights."""

import json
import re

import pytest
import yaml

from cloudcore.controllers.pods.impersonation_role import ROLE_NAME, impersonation_rules
from kubetether import __version__
from lab import manifests
from lab.chart_account import chart_account
from lab.helm import CHART, Helm
from lab.releases import TODAY
from lab.waiting import until, until_equal
from support.account_attempts import pod
from support.app_checks import CHILDREN
from support.compat_breaks import schema_breaks
from support.kubelet_calls import call_as_kubelet, wait_event

CHART_PATH = CHART.relative_to(TODAY.source)


def schema_of(build):
    whole = json.loads((build.source / CHART_PATH / "values.schema.json").read_text())

    def resolve(part):
        return whole["definitions"][part["$ref"].rpartition("/")[2]] if "$ref" in part else part

    # Each pass replaces one level of references.
    while '"$ref"' in (text := json.dumps(whole)):
        whole = json.loads(text, object_hook=resolve)
    return whole


def chart_breaks(old, new):
    # values.yaml may supply a newly required value. Helm itself tells whether it does, in the test below.
    return sorted(schema_breaks("values", old, new, check_required=False))


def test_no_chart_value_is_gone_or_narrowed(released):
    assert chart_breaks(schema_of(released), schema_of(TODAY)) == []


def test_todays_chart_makes_the_released_objects_from_the_released_values(released, tmp_path):
    values = yaml.safe_load((released.source / CHART_PATH / "values.yaml").read_text())
    values["advertise"]["brokers"] = ["mqtts://edge.example.com:8883"]
    helm = Helm(tmp_path, "kubetether")

    def selectors(build):
        """A Deployment's selector cannot be changed, so another would fail `helm upgrade`."""
        text = helm("template", "kubetether", build.source / CHART_PATH, values=values).stdout
        made = filter(None, yaml.safe_load_all(text))
        return {
            (found["kind"], found["metadata"]["name"]): found["spec"]["selector"]
            for found in made
            if found["kind"] in ("Deployment", "Service")
        }

    old, new = selectors(released), selectors(TODAY)
    assert old
    assert {key: new.get(key) for key in old} == old


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ([], []),
        (["--reuse-values"], []),
        (["--reuse-values", "--set=kubectl.address=10.96.0.78"], ["--kubelet-address=10.96.0.78"]),
    ],
)
def test_helm_upgrade_turns_the_kubelet_port_on(released, cluster, namespace, tmp_path, flags, added):
    """No controller runs here, so there is no install Job and no pod."""
    helm = Helm(tmp_path, namespace, cluster.kubeconfig)
    values = {"advertise": {"brokers": ["mqtts://edge.example.com:8883"]}, "installJob": {"enabled": False}}
    helm("install", "kubetether", released.source / CHART_PATH, values=values)
    try:
        helm("upgrade", "kubetether", CHART, *flags, values=None if flags else values)
        deployment = cluster.api.get("Deployment", "kubetether-cloudcore", namespace)
    finally:
        helm("uninstall", "kubetether")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert [arg for arg in container["args"] if "--kubelet" in arg] == ["--kubelet-listen=[::]:10250", *added]
    assert container["image"] == f"kubetether:{__version__}"


@pytest.mark.parametrize(
    "newer", ["only the policies", "the policies and the chart", "the policies and cloudcore"]
)
def test_a_mix_of_releases_joins_and_serves_a_kubelet_and_an_app(released, make_site, cluster, newer):
    """The states of a rollback, of an upgrade, and of a new image in the released chart."""
    chart = CHART if "chart" in newer else released.source / CHART_PATH
    with chart_account(cluster, chart=chart) as kubeconfig, make_site(kubeconfig=kubeconfig) as site:
        if "cloudcore" not in newer:
            site.cloud.stop()
            site.cloud.use_program(released.cloudcore)
            site.cloud.start()
        if "chart" in newer:  # the first new pod does this
            site.api.patch("ClusterRole", ROLE_NAME, {"rules": impersonation_rules({"till"})})

        call_as_kubelet(site.add_edge("till"), "started")
        web = pod("web", site.namespace, "till")
        site.api.create(web | {"spec": web["spec"] | {"tolerations": [], "terminationGracePeriodSeconds": 0}})
        expose = {"mode": "Ingress", "ingressDomain": "shop.example"}
        site.api.create(manifests.edge_app("kiosk", "kiosk:1", expose=expose))

        wait_event(site, "started")
        until(
            lambda: any(
                "tolerationSeconds" not in one for one in site.api.get("Pod", "web")["spec"]["tolerations"]
            ),
            "the pod's lasting toleration",
        )
        until_equal(
            lambda: [site.api.names(kind) for kind in CHILDREN], [{"kiosk"}] * 3, "the app's children"
        )
        refusals = re.findall(".*(?:forbidden|impersonat).*", site.cloud.log(), re.IGNORECASE)
        # Today's cloudcore starts each site, and must warn that the released chart hides rollouts from it.
        of_rollouts = [line for line in refusals if "cannot follow edgerollouts" in line]
        assert refusals == of_rollouts and bool(of_rollouts) == ("chart" not in newer)
    for kind in CHILDREN:
        site.api.delete_all(kind)


def value(schema, *path):
    for name in path:
        schema = schema["properties"][name]
    return schema


BREAKS = {
    "values.mosquitto.service: the field nodePort is gone": lambda it: value(it, "mosquitto", "service")[
        "properties"
    ].pop("nodePort"),
    "the value json is gone": lambda it: value(it, "cloudcore", "logFormat")["enum"].remove("json"),
    "replicas: maximum is stricter": lambda it: value(it, "cloudcore", "replicas").update(maximum=8),
    "affinity: additionalProperties is stricter": lambda it: value(it, "affinity").update(
        additionalProperties=False
    ),
}


@pytest.mark.parametrize("message", BREAKS)
def test_the_check_of_chart_values_can_fail(released, message):
    broken = schema_of(released)
    BREAKS[message](broken)
    assert message in "\n".join(chart_breaks(schema_of(released), broken))
