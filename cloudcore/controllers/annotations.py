"""The `kubetether.io/` annotations that apply to each of our kinds, and a Warning Event for any other.

The API server does not validate annotations, so a misplaced or misspelt one would be ignored silently.
"""

from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher, get_close_matches
from functools import lru_cache
from itertools import islice
from typing import TypeVar

from cloudcore.kube import resources
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.node_budget import BUDGET_ANNOTATION
from cloudcore.kube.resources import Resource
from proto.json_struct import Json
from proto.work.rights import API_ANNOTATION

T = TypeVar("T")

FAILURE_ANNOTATION = "kubetether.io/last-failure"
KEEP_ANNOTATION = "kubetether.io/keep"
PAUSE_ANNOTATION = "kubetether.io/pause"
PIN_ANNOTATION = "kubetether.io/pin-images"
REQUEST_ANNOTATION = "kubetether.io/request"
WINDOW_ANNOTATION = "kubetether.io/window"
# These names are stored in clusters, so they never change.
RECORD_ANNOTATION = "kubetether.io/instance-status"
NAME_ANNOTATION = "kubetether.io/machine-name"
NODE_ANNOTATION = "kubetether.io/node"
EVICT_AFTER_ANNOTATION = "kubetether.io/evict-after"
# On the pods of an EdgeApp that names no pull Secret. Any that such a pod has are not its author's to send.
NO_PULL_SECRETS_ANNOTATION = "kubetether.io/no-pull-secrets"

# It lists those that users set and those that cloudcore writes.
ANNOTATIONS_BY_KIND: dict[Resource, tuple[str, ...]] = {
    resources.SYNC_POLICIES: (),
    resources.CLUSTER_SYNC_POLICIES: (),
    resources.OBJECT_SYNCS: (NODE_ANNOTATION,),
    resources.CLUSTER_OBJECT_SYNCS: (NODE_ANNOTATION,),
    resources.PRE_PULL_JOBS: (KEEP_ANNOTATION, PIN_ANNOTATION, WINDOW_ANNOTATION, FAILURE_ANNOTATION),
    resources.PIPELINES: (PAUSE_ANNOTATION, WINDOW_ANNOTATION),
    resources.TASKS: (),
    resources.EDGE_MACHINES: (RECORD_ANNOTATION, NAME_ANNOTATION),
    resources.EDGE_APPS: (),
    resources.EDGE_ROLLOUTS: (PAUSE_ANNOTATION, REQUEST_ANNOTATION),
    resources.PODS: (EVICT_AFTER_ANNOTATION, API_ANNOTATION, NO_PULL_SECRETS_ANNOTATION),
    resources.NODES: (BUDGET_ANNOTATION,),  # without cloudcore's own, so only its misspellings are reported
}

_PREFIX = "kubetether.io"
_MISSPELT_PREFIX_RATIO = 0.8  # matches kubetether.com and kubeteher.io, but not kubernetes.io
_MAX_WARNINGS = 5  # for each object


def with_annotation_warnings(
    events: EventRecorder, resource: Resource, parse: Callable[[Json], T]
) -> Callable[[Json], T]:
    """Wraps an informer's `parse` to record the Warning Events, so that the check needs no watch of its own."""

    def check_and_parse(obj: Json) -> T:
        metadata = obj["metadata"]
        for warning in annotation_warnings(resource, metadata.get("annotations") or ()):
            reference = ObjectReference(
                resource, metadata.get("namespace", ""), metadata["name"], metadata["uid"]
            )
            events.record(reference, "AnnotationIgnored", warning)
        return parse(obj)

    return check_and_parse


def annotation_warnings(resource: Resource, names: Iterable[str]) -> Iterator[str]:
    return islice(filter(None, (warning_for(resource, name) for name in names)), _MAX_WARNINGS)


@lru_cache(maxsize=1024)
def warning_for(resource: Resource, name: str) -> str:
    """The warning's text. Empty if the annotation applies to this kind, or belongs to another project."""
    prefix, _, word = name.lower().rpartition("/")
    if name in ANNOTATIONS_BY_KIND[resource] or not is_our_prefix(prefix):
        return ""
    warning = f"the annotation {name} does not apply to this {resource.kind}"
    by_word = {known.rpartition("/")[2]: known for names in ANNOTATIONS_BY_KIND.values() for known in names}
    if not (close := get_close_matches(word, by_word, 1)):
        return warning
    if (meant := by_word[close[0]]) in ANNOTATIONS_BY_KIND[resource]:
        return f"{warning}; did you mean {meant}?"
    kinds = ", ".join(other.kind for other, names in ANNOTATIONS_BY_KIND.items() if meant in names)
    return f"{warning}; {'it' if meant == name else meant} is for {kinds}"


def is_our_prefix(prefix: str) -> bool:
    return (
        prefix.endswith(_PREFIX) or SequenceMatcher(None, prefix, _PREFIX).ratio() >= _MISSPELT_PREFIX_RATIO
    )
