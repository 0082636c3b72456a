"""What a node's page says to a viewer who may not read the Leases that hold the vitals, or the rollouts."""

from msgspec.structs import replace

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, Vitals
from cloudcore.kube.resources import EDGE_MACHINES, EDGE_ROLLOUTS, PIPELINES, PRE_PULL_JOBS

UNNAMED_HOLD = f"the cause needs the right to list {EDGE_ROLLOUTS.plural}"

# The words that mark an error, and what is shown in its place. No part of the error itself is ever shown.
_SUMMARIES = {
    f"{PIPELINES.kind} ": "a Pipeline failed",
    f"{PRE_PULL_JOBS.kind} ": "a pre-pull job failed",
    f"{EDGE_MACHINES.kind} ": "an EdgeMachine failed",
    "the store is failing": "the store is failing",
    " is not delivered: ": "an object is not delivered",
    " session": "a session ended with an error",
}


def without_names(vitals: Vitals) -> Vitals:
    """Takes the names of objects and jobs out of the last error and the running work."""
    error = vitals.last_error
    if error:
        summary = next((text for words, text in _SUMMARIES.items() if words in error), "an error occurred")
        error = f"{summary}; the cause needs the right to list leases in {LEASE_NAMESPACE}"
    return replace(vitals, last_error=error, work=tuple(title.partition(" ")[0] for title in vitals.work))
