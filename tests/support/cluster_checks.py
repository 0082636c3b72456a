"""Runs `cloudcore check`, and makes the objects that it judges."""

import asyncio
import json

from cloudcore.checks.result import CheckName
from cloudcore.checks.runner import run_checks
from cloudcore.checks.survey import Survey
from cloudcore.kube.api import connect
from cloudcore.kube.node_metadata import DEFAULT_LABELS
from lab.process import run
from lab.site import CLOUDCORE

EDGE_LABEL = "node-role.kubernetes.io/edge"
NO_KUBELET = {"key": "kubetether.io/no-kubelet", "effect": "NoSchedule"}
DEDICATED = {"key": "kubetether.io/edge", "effect": "NoSchedule"}
EVERYTHING = [{"operator": "Exists"}]


class Report:
    """The outcome of `cloudcore check -o json`."""

    def __init__(self, kubeconfig, *flags):
        done = run([*CLOUDCORE, "check", "-o", "json", f"--kubeconfig={kubeconfig}", *flags], check=False)
        assert done.stdout, done.stderr
        printed = json.loads(done.stdout)
        self.code, self.stderr, self.fixes = done.returncode, done.stderr, printed["fixes"]
        self.checks = {check["name"]: check for check in printed["checks"]}

    def having(self, verdict):
        return {name for name, check in self.checks.items() if check["verdict"] == verdict}

    def objects(self, check, part="findings"):
        return {name for finding in self.checks[check][part] for name in finding["objects"]}

    def text(self, check, part="findings"):
        return "\n".join(f"{finding['message']} {finding['remedy']}" for finding in self.checks[check][part])


def check_in_process(cluster, name, system_namespace="kubetether", **flags):
    """The Result of one check. It is quicker than the command."""

    async def work():
        async with connect(cluster.kubeconfig) as api:
            return await run_checks(Survey(api, system_namespace, **flags), set(CheckName) - {name})

    return next(result for result in asyncio.run(work()) if result.name == name)


def edge_node(name, *, labels=None, annotations=(), taints=(NO_KUBELET,), conditions=None, **spec):
    """A Node like one that has joined. A label that is None is left out, and `annotations` have no prefix."""
    usual = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    labels = {EDGE_LABEL: "", **DEFAULT_LABELS, **usual, **(labels or {})}
    metadata = {
        "name": name,
        "uid": name,  # the API server replaces it
        "labels": {key: value for key, value in labels.items() if value is not None},
        "annotations": {f"kubetether.io/{key}": "true" for key in ("key-fingerprint", *annotations)},
    }
    conditions = {"Ready": "True"} | (conditions or {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "spec": {"providerID": f"kubetether://{name}", "taints": list(taints), **spec},
        "status": {"conditions": [{"type": kind, "status": status} for kind, status in conditions.items()]},
    }


def daemon_set(name, **pod_spec):
    template = {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "main", "image": "registry.invalid/agent:1"}], **pod_spec},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"namespace": "default", "name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def requiring(*terms):
    return {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    }


def term(key, operator, *values, part="matchExpressions"):
    return {part: [{"key": key, "operator": operator, **({"values": list(values)} if values else {})}]}
