"""Reads a rollout's objects from the API server, so that no lagging cache can make or split a revision."""

from collections.abc import AsyncIterator, Iterable, Mapping, Set
from dataclasses import replace

from cloudcore.controllers.rollouts.candidates import read_candidates
from cloudcore.controllers.rollouts.pods import POD_HASH_LABEL
from cloudcore.controllers.rollouts.snapshots import DAEMON_SET, MAX_BYTES, MAX_OBJECTS, Snapshot, template_of
from cloudcore.controllers.rollouts.staging import Rollout, Rules, matches
from cloudcore.controllers.rollouts.status import observed_version
from cloudcore.desired.kinds import LOADING, Problem
from cloudcore.desired.staged import Version, content_digest, template_authors
from cloudcore.kube.api import FIELD_MANAGER, Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import CONTROLLER_REVISIONS, DAEMON_SETS, Resource
from proto.items import Item, Key, make_item
from proto.json_struct import Json
from proto.limits import MIB

_MAX_SINGLE_READS = 20  # of one kind; for more, one list is cheaper
_MAX_ATTEMPTS = 10
_TOO_LARGE = Problem(
    "TooLarge", f"a rollout stages at most {MAX_OBJECTS:,} objects, of {MAX_BYTES // MIB} MiB in all"
)


class CannotCapture(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


async def require_cached(api: Api, resource: Resource, rollout: Rollout) -> None:
    """A first revision that lacked an object of this kind would stage it as a creation, which an undo deletes."""
    namespace = rollout.name[0]
    for rule in rollout.spec_rules.get(resource.item_kind, ()):
        async for obj in read_candidates(api, resource, namespace, rule):
            key = Key(resource.item_kind, namespace, obj["metadata"]["name"])
            is_cached = key in rollout.keys or key in rollout.shared
            if not is_cached and rule.matches(key, obj["metadata"].get("labels") or {}):
                message = f"cloudcore has not loaded the {resource.kind} {key.name} yet"
                raise CannotCapture(Problem(LOADING, message))


async def read_objects(
    api: Api, resources: Mapping[str, Resource], keys: Set[Key], rules: Rules
) -> dict[Key, Version]:
    """Those of the keys that exist, in one namespace. `resources` is by kind.

    The limits apply to what `rules` select, so that a rollout which is too large can be narrowed.
    """
    found: dict[Key, Version] = {}
    count = size_bytes = 0
    for kind, resource in resources.items():
        wanted = {key for key in keys if key.kind == kind}
        async for obj in _read(api, resource, wanted):
            if (item := make_item(kind, obj)).key in wanted:
                if matches(rules, item.key, obj["metadata"].get("labels") or {}):
                    count, size_bytes = count + 1, size_bytes + len(item.body)
                if size_bytes > MAX_BYTES or count > MAX_OBJECTS or not item.body:
                    raise CannotCapture(_TOO_LARGE)
                found[item.key] = _version(item, obj)
    return found


async def _read(api: Api, resource: Resource, keys: Set[Key]) -> AsyncIterator[Json]:
    if len(keys) > _MAX_SINGLE_READS:
        async for obj in api.list_all(resource.path(min(keys).namespace)):
            yield obj
        return
    for key in keys:
        if found := await api.find(resource.path(key.namespace, key.name)):
            yield found


async def read_pod_hashes(api: Api, snapshot: Snapshot, daemon_sets: Iterable[Key]) -> dict[str, str]:
    """Only the DaemonSet controller can compute the hash that labels a template's pods. It uses the latest."""
    wanted = {(snapshot[key].item.object_version.uid, snapshot[key].digest): key for key in daemon_sets}
    recorded: list[tuple[int, str, str]] = []
    for namespace in {key.namespace for key in wanted.values()}:
        async for found in api.list_all(CONTROLLER_REVISIONS.path(namespace), labelSelector=POD_HASH_LABEL):
            for owner in found["metadata"].get("ownerReferences") or ():
                if owner["kind"] == DAEMON_SETS.kind:
                    found["data"]["spec"]["template"].pop("$patch", None)
                    if key := wanted.get((owner["uid"], content_digest(DAEMON_SET, found["data"]))):
                        pod_hash = found["metadata"]["labels"][POD_HASH_LABEL]
                        recorded.append((found["revision"], key.name, pod_hash))
    hashes = {name: pod_hash for _, name, pod_hash in sorted(recorded)}
    if missing := sorted(key.name for key in wanted.values() if key.name not in hashes):
        message = f"waiting for kube-controller-manager to record the template of the DaemonSet {missing[0]}"
        raise CannotCapture(Problem(LOADING, message))
    return hashes


async def set_template(api: Api, live: Version, wanted: Version) -> Version:
    """As `kubectl rollout undo` does. Raises 409 if the DaemonSet has changed since it was read."""
    key = live.item.key
    values = {
        "/metadata/resourceVersion": live.item.object_version.version,
        "/spec/template": template_of(wanted),
    }
    patch = [{"op": "replace", "path": path, "value": value} for path, value in values.items()]
    path = DAEMON_SETS.path(key.namespace, key.name)
    written = await _give_up_fields(api, path, await api.patch(path, patch, "json"))
    return _version(make_item(key.kind, written), written)


async def _give_up_fields(api: Api, path: str, written: Json) -> Json:
    """While we own a field, a server-side apply of its correction fails with a conflict.

    Returns the DaemonSet as we left it. Its controller writes the status at this moment, so a conflict is likely.
    """
    current = written
    for _ in range(_MAX_ATTEMPTS):
        metadata = current["metadata"]
        entries = metadata.get("managedFields") or []
        others = [entry for entry in entries if entry.get("manager") != FIELD_MANAGER]
        if not others or others == entries:
            break
        try:
            fields = {"resourceVersion": metadata["resourceVersion"], "managedFields": others}
            return await api.patch(path, {"metadata": fields})
        except ApiError as error:
            if error.status != 409:
                raise
        current = await api.get(path)
        if observed_version(DAEMON_SET, current) != observed_version(DAEMON_SET, written):
            break  # someone else has written the template
    return written


def _version(item: Item, obj: Json) -> Version:
    return replace(Version.of(item), authors=template_authors(item.key.kind, obj))
