"""Builds an app's status from the condition of each of its parts. No I/O."""

from typing import NamedTuple

from cloudcore.controllers.apps.spec import APP_LABEL, App
from cloudcore.controllers.jobs.budget_waits import WAITING_FOR_BUDGET
from cloudcore.kube.conditions import Readiness, StandardCondition, set_condition, set_readiness
from kubetether.logs import printable
from proto.json_struct import Json

PARTS = ("Deployment", "Service", "Ingress", "Prepull")
_MAX_MESSAGE_LENGTH = 2000


class PartCondition(NamedTuple):
    """The condition of one of `PARTS`."""

    met: bool
    reason: str
    message: str = ""


def rollout_condition(deployment: Json, budget_waits: str = "") -> PartCondition:
    """`budget_waits` describes the nodes on which a pod's image waits for the budget."""
    status, desired = deployment.get("status", {}), deployment["spec"]["replicas"]
    if status.get("observedGeneration", 0) < deployment["metadata"]["generation"]:
        return PartCondition(False, "RollingOut", "the Deployment's controller has not seen the change yet")
    total, updated, available = (
        status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")
    )
    if total == updated == available == desired:
        return PartCondition(True, "RolledOut", f"{available} of {desired} pods are available")
    faults = {(one["type"], one["status"]): one for one in status.get("conditions", ())}
    late = None if budget_waits else faults.get(("Progressing", "False"))
    if fault := faults.get(("ReplicaFailure", "True")) or late:
        return PartCondition(False, fault.get("reason") or "Stalled", fault.get("message", ""))
    progress = (
        f"{updated} of {desired} pods are up to date, {total - updated} are old, {available} are available"
    )
    if budget_waits:
        return PartCondition(False, WAITING_FOR_BUDGET, f"{progress}; {budget_waits}")
    return PartCondition(False, "RollingOut", progress)


def service_condition(service: Json) -> PartCondition:
    port = service["spec"]["ports"][0]
    where = f"node port {port['nodePort']}" if "nodePort" in port else f"port {port['port']}"
    return PartCondition(True, "Applied", f"on {where}")


def ingress_condition(ingress: Json) -> PartCondition:
    return PartCondition(True, "Applied", f"for {ingress['spec']['rules'][0]['host']}")


def stalling_condition(parts: dict[str, PartCondition]) -> PartCondition | None:
    """The first failure that a person must correct. cloudcore retries any other."""
    # While a new image is pulled, an exceeded deadline is that of the old image.
    replacing = "Prepull" in parts and not parts["Prepull"].met
    reasons = ("NotOwned",) if replacing else ("NotOwned", "ProgressDeadlineExceeded")
    return next((one for one in parts.values() if one.reason in reasons), None)


def app_status(
    app: App, observed: dict[str, PartCondition], image: str | None, deployment: Json | None
) -> Json:
    """Returns a merge patch, in which None removes a field."""
    parts = {
        part: observed[part]._replace(message=printable(observed[part].message, _MAX_MESSAGE_LENGTH))
        for part in PARTS
        if part in observed
    }
    unmet = ((part, one) for part, one in parts.items() if not one.met)
    phase, ready = next(unmet, ("Complete", PartCondition(True, "Success")))
    before = app.status.get("conditions", ())
    conditions = []
    for part, condition in parts.items():
        old = [one for one in before if one["type"] == part]
        conditions += set_condition(old, part, *condition, generation=app.generation)
    conditions += [one for one in before if one["type"] in tuple(StandardCondition)]
    if stalling := stalling_condition(parts):
        readiness = Readiness(StandardCondition.STALLED, stalling.reason, stalling.message)
    else:
        readiness = Readiness(
            StandardCondition.READY if ready.met else StandardCondition.RECONCILING,
            ready.reason,
            ready.message,
        )
    conditions = set_readiness(conditions, readiness, app.generation)
    # Ready names the first part whose condition is not met, even where a later one stalls the app.
    conditions = set_condition(conditions, "Ready", *ready, generation=app.generation)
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
