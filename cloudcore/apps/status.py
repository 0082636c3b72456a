"""An app's status, from what became of each of its parts. Pure."""

from typing import NamedTuple

from cloudcore.apps.spec import APP_LABEL, App
from cloudcore.kube.api import Json
from cloudcore.kube.conditions import set_condition
from kubetether.logs import printable

_ORDER = ("Deployment", "Service", "Ingress", "Prepull")
_MAX_MESSAGE_LENGTH = 2000


class Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str = ""


def rollout_verdict(deployment: Json) -> Verdict:
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    if status.get("observedGeneration", 0) < deployment["metadata"]["generation"]:
        return Verdict(False, "RollingOut", "the Deployment's controller has not seen the change yet")
    total, updated, available = (
        status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")
    )
    if total == updated == available == wanted:
        return Verdict(True, "RolledOut", f"{available} of {wanted} pods are available")
    faults = {(one["type"], one["status"]): one for one in status.get("conditions", ())}
    if fault := faults.get(("ReplicaFailure", "True")) or faults.get(("Progressing", "False")):
        return Verdict(False, fault.get("reason") or "Stalled", fault.get("message", ""))
    tally = f"{updated} of {wanted} pods are up to date, {total - updated} are old, {available} are available"
    return Verdict(False, "RollingOut", tally)


def service_verdict(service: Json) -> Verdict:
    port = service["spec"]["ports"][0]
    where = f"node port {port['nodePort']}" if "nodePort" in port else f"port {port['port']}"
    return Verdict(True, "Applied", f"on {where}")


def ingress_verdict(ingress: Json) -> Verdict:
    return Verdict(True, "Applied", f"for {ingress['spec']['rules'][0]['host']}")


def app_status(app: App, verdicts: dict[str, Verdict], image: str | None, deployment: Json | None) -> Json:
    """As a merge patch, in which None removes a field."""
    parts = {
        part: verdicts[part]._replace(message=printable(verdicts[part].message, _MAX_MESSAGE_LENGTH))
        for part in _ORDER
        if part in verdicts
    }
    unmet = ((part, verdict) for part, verdict in parts.items() if not verdict.holds)
    phase, ready = next(unmet, ("Complete", Verdict(True, "Success")))
    conditions = []
    for part, verdict in (parts | {"Ready": ready}).items():
        old = [one for one in app.status.get("conditions", ()) if one["type"] == part]
        conditions += set_condition(old, part, *verdict, generation=app.generation)
    counts = deployment.get("status", {}) if deployment else {}
    return {
        "observedGeneration": app.generation,
        "phase": phase,
        "reason": ready.reason,
        "message": ready.message or None,
        "image": image,
        "replicas": counts.get("replicas", 0),
        "availableReplicas": counts.get("availableReplicas", 0),
        "selector": f"{APP_LABEL}={app.name}",
        "conditions": conditions,
    }
