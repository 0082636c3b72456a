"""An EdgeMachine's status, from where it stands."""

import msgspec

from cloudcore.kube.api import Json
from cloudcore.kube.conditions import set_condition
from cloudcore.machines.decision import Standing
from cloudcore.machines.machine import Machine, Phase


def status_of(machine: Machine, standing: Standing) -> Json:
    """It equals the present one if there is nothing to write."""
    state, phase, reason, message = standing
    generation = machine.generation
    conditions = (machine.status or {}).get("conditions")
    conditions = set_condition(
        conditions, "Ready", phase is Phase.READY, reason, message, generation=generation
    )
    if isinstance(machine.record, str):
        conditions = set_condition(
            conditions, "RecordCorrupt", True, "Unreadable", machine.record, generation=generation
        )
    else:
        conditions = [condition for condition in conditions if condition["type"] != "RecordCorrupt"]
    status: Json = {
        "phase": phase.value,
        "observedGeneration": generation,
        "conditions": conditions,
        # As text, so that the API server prunes and reorders nothing in it.
        "state": msgspec.json.encode(state).decode(),
    }
    if state.operation:
        failures = {"failure": state.operation.cause}
    elif state.setback:
        failures = {"failure": state.setback.failure, "rollbackFailure": state.setback.rollback_failure}
    else:
        failures = {}
    return status | {name: msgspec.to_builtins(failure) for name, failure in failures.items() if failure}
