"""What a pod refers to: the objects that a kubelet reads to run it. No I/O."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cloudcore.controllers.annotations import NO_PULL_SECRETS_ANNOTATION
from cloudcore.kube.resources import CONFIG_MAPS, SECRETS
from proto.items import Key
from proto.json_struct import Json

CONFIG_MAP = CONFIG_MAPS.item_kind
SECRET = SECRETS.item_kind
VOLUME_CLAIM = "v1/PersistentVolumeClaim"
VOLUME = "v1/PersistentVolume"


# A CSI volume's other Secrets are for its controller plugin, which does not run on the node.
_NODE_SECRET_FIELDS = ("secretRef", "nodePublishSecretRef", "nodeStageSecretRef", "nodeExpandSecretRef")


class References(NamedTuple):
    needed: set[Key]  # whether or not they exist
    consulted: set[Key]  # a change to one of these may change `needed`


def references(pod: Json, find: Callable[[Key], Json | None]) -> References:
    needed, consulted = _read_by(pod, find)
    return References(needed.union(pull_secrets(pod)), consulted)


def pull_secrets(pod: Json) -> list[Key]:
    """In the pod's order."""
    metadata = pod["metadata"]
    if NO_PULL_SECRETS_ANNOTATION in (metadata.get("annotations") or ()):
        return []
    names = (entry.get("name") for entry in pod["spec"].get("imagePullSecrets") or ())
    return [Key(SECRET, metadata["namespace"], name) for name in names if name]


def only_for_pulls(pod: Json, find: Callable[[Key], Json | None]) -> frozenset[Key]:
    """The pull Secrets that the pod neither mounts nor reads."""
    secrets = frozenset(pull_secrets(pod))
    return secrets and secrets - _read_by(pod, find).needed


def images_of(pod: Json) -> list[str]:
    """Those of its containers and its image volumes, as they are written."""
    spec = pod["spec"]
    names = [container.get("image") for container in _containers(spec)]
    names += [_name(volume, "image", "reference") for volume in spec.get("volumes") or ()]
    return [name for name in names if name]


def _containers(spec: Json) -> Iterator[Json]:
    for group in ("initContainers", "containers", "ephemeralContainers"):
        yield from spec.get(group) or ()


def _read_by(pod: Json, find: Callable[[Key], Json | None]) -> References:
    namespace = pod["metadata"]["namespace"]
    needed = {Key(kind, namespace, name) for kind, name in _named_by(pod) if name}
    consulted = {key for key in needed if key.kind == VOLUME_CLAIM}
    for claim_key in list(consulted):
        claim = find(claim_key)
        if claim is None or not (volume_name := claim["spec"].get("volumeName")):
            continue
        volume_key = Key(VOLUME, "", volume_name)
        consulted.add(volume_key)
        volume = find(volume_key)
        if volume is None:
            needed.add(volume_key)
        elif _is_bound(volume, claim):
            needed.add(volume_key)
            needed.update(_volume_secrets(volume["spec"], namespace))
    return References(needed, consulted)


def _is_bound(volume: Json, claim: Json) -> bool:
    """Any claim can name any volume, so only the volume's `claimRef` counts."""
    owner, metadata = volume["spec"].get("claimRef") or {}, claim["metadata"]
    same_name = all(owner.get(field) == metadata[field] for field in ("namespace", "name"))
    return same_name and owner.get("uid") in (None, metadata["uid"])


def _named_by(pod: Json) -> Iterator[tuple[str, str | None]]:
    spec = pod["spec"]
    for container in _containers(spec):
        for source in container.get("envFrom") or ():
            yield CONFIG_MAP, _name(source, "configMapRef")
            yield SECRET, _name(source, "secretRef")
        for variable in container.get("env") or ():
            source = variable.get("valueFrom") or {}
            yield CONFIG_MAP, _name(source, "configMapKeyRef")
            yield SECRET, _name(source, "secretKeyRef")
    for volume in spec.get("volumes") or ():
        yield CONFIG_MAP, _name(volume, "configMap")
        yield VOLUME_CLAIM, _name(volume, "persistentVolumeClaim", "claimName")
        if "ephemeral" in volume:
            yield VOLUME_CLAIM, f"{pod['metadata']['name']}-{volume['name']}"
        for source in (volume.get("projected") or {}).get("sources") or ():
            yield CONFIG_MAP, _name(source, "configMap")
            yield SECRET, _name(source, "secret")
        for key in _volume_secrets(volume, ""):
            yield SECRET, key.name


def _volume_secrets(volume: Json, namespace: str) -> Iterator[Key]:
    """Every type of volume names its Secret in one of a few fields."""
    for source in volume.values():
        if isinstance(source, dict):
            if name := source.get("secretName"):
                yield Key(SECRET, source.get("secretNamespace") or namespace, name)
            for field in _NODE_SECRET_FIELDS:
                if name := _name(source, field):
                    yield Key(SECRET, source[field].get("namespace") or namespace, name)


def _name(parent: Json, field: str, name_field: str = "name") -> str | None:
    reference = parent.get(field)
    return reference.get(name_field) if isinstance(reference, dict) else None
