"""What people type in an EdgeRollout either means what they meant to cloudcore, or is refused by the API server."""

import pytest
import yaml

from cloudcore.controllers.rollouts.spec import Wave, parse_manifest
from lab import manifests
from lab.client import ApiError
from proto.selectors import Selector

EVERY_FIELD = """
resources:
  - {apiVersion: v1, kind: ConfigMap, names: [prices]}
  - {apiVersion: apps/v1, kind: DaemonSet, names: [till]}
waves:
  - {selector: {matchLabels: {ring: canary}}}
  - {limit: 25%}
soakSeconds: 300
timeoutSeconds: 600
failureTolerate: "0"
onFailure: Rollback
restartPods: false
window: "01:00-05:00 Europe/Berlin"
"""


@pytest.fixture
def read(installation, cluster):
    """The spec as cloudcore would read it. Like Helm, the client does not ask for strict validation."""

    def read(fields):
        body = manifests.edge_rollout("tills", {"apiVersion": "v1", "kind": "ConfigMap"})
        body["spec"] |= yaml.safe_load(fields)
        path = cluster.api.path("EdgeRollout", "", "default")
        admitted = cluster.api.request("POST", f"{path}?dryRun=All", body)
        admitted["metadata"]["resourceVersion"] = "1"
        return parse_manifest(admitted).spec

    return read


def test_every_field_is_read(read):
    spec = read(EVERY_FIELD)
    canaries = Selector.from_spec({"matchLabels": {"ring": "canary"}})
    assert spec.waves == (Wave(canaries), Wave(limit="25%"), Wave())
    assert [rule.names for rule in spec.rules] == [{"prices"}, {"till"}]
    assert (spec.soak_seconds, spec.window.opens, spec.window.zone.key) == (300, 60, "Europe/Berlin")


def test_by_default_any_failure_is_rolled_back(read):
    spec = read("{}")
    assert (spec.tolerance, spec.rolls_back, spec.restarts_pods, spec.window) == ("0", True, False, None)


@pytest.mark.parametrize(
    ("typed", "share"),
    [
        ("0", 0),
        ("0.0", 0),
        ("0%", 0),
        ("0.1", 0.1),
        ('"0.1"', 0.1),
        ('".5"', 0.5),
        ("10%", 0.1),
        ("2.5%", 0.025),
        ("100%", 1),
        ('"1"', 1),
    ],
)
def test_a_tolerance_is_a_number_a_string_or_a_percentage(read, typed, share):
    assert float(read(f"failureTolerate: {typed}").tolerance) == share


@pytest.mark.parametrize(("typed", "of_ten"), [("3", 3), ('"3"', 3), ("25%", 3), ("100%", 10)])
def test_a_limit_is_a_count_or_a_percentage(read, typed, of_ten):
    assert read(f"waves: [{{limit: {typed}}}]").waves[0].size_among(10) == of_ten


@pytest.mark.parametrize(
    "typed", ["1:00-5:00", "22:00 - 06:00 UTC", "00:00-24:00 Etc/GMT+2", " 01:00-05:00 CET "]
)
def test_a_window_that_a_job_takes_is_admitted(read, typed):
    assert read(f'window: "{typed}"').window.text == typed.strip()


def test_an_empty_window_is_none(read):
    assert read('window: ""').window is None


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ("failureTolerate: 1", "failureTolerate in body should be less than 1"),
        ("failureTolerate: 10", "failureTolerate in body should be less than 1"),
        ("failureTolerate: -0.1", "failureTolerate in body should be greater than or equal to 0"),
        ('failureTolerate: "2"', "failureTolerate in body should match"),
        ("failureTolerate: 0,1", "failureTolerate in body should match"),
        ("failureTolerate: 150%", "failureTolerate in body should match"),
        ("waves: [{limit: 0}]", "limit in body should be greater than or equal to 1"),
        ("waves: [{limit: 0%}]", "limit in body should match"),
        ("waves: [{limit: 0.25}]", "limit in body must be of type integer,string"),
        ("waves: [{}]", "a wave needs a selector, a limit or both"),
        ("waves: [{selector: {ring: canary}}]", "needs matchLabels or matchExpressions"),
        ("waves: [{selector: {ring: canary}, limit: 1}]", "needs matchLabels or matchExpressions"),
        ("waves: [{selector: {matchExpressions: [{key: a, operator: In}]}}]", "In and NotIn need values"),
        ("window: 1am-5am", "must be of the form"),
        ("window: 01:00-25:00", "must be of the form"),
        ("window: 01:00-05:00 +02:00", "must be of the form"),
        ("window: 1:00-01:00", "start and end must differ"),
        ("window: 01:00-05:00 Berlin", "unknown time zone Berlin"),
        ("onFailure: rollback", "supported values: .*Rollback"),
        ("soakSeconds: 5m", "soakSeconds in body must be of type integer"),
        ("timeoutSeconds: 0", "timeoutSeconds in body should be greater than or equal to 1"),
        ("resources: []", "resources in body should have at least 1"),
        ("resources: [{kind: ConfigMap}]", "apiVersion: Required"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(read, fields, complaint):
    with pytest.raises(ApiError, match=complaint):
        read(fields)
