"""Which images are needed on this device, as far as its store says."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from typing import NamedTuple

import msgspec

from edgecore.images.backend import StoredImage
from edgecore.store import Store, StoreError
from edgecore.store.pods import has_all_pods
from proto.json_struct import JsonStruct
from proto.sync.status_overlay import POD
from proto.work.image_names import parse_reference
from proto.work.items import read_work
from proto.work.needed_images import NEEDED_IMAGES, NeededImages
from proto.work.prepull import KEEP_KIND, PULL_KIND, KeepWork


class _Container(JsonStruct, frozen=True):
    image: str = ""


class _ImageVolume(JsonStruct, frozen=True):
    reference: str = ""


class _Volume(JsonStruct, frozen=True):
    image: _ImageVolume = _ImageVolume()


class _PodSpec(JsonStruct, frozen=True):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    ephemeral_containers: tuple[_Container, ...] = ()
    volumes: tuple[_Volume, ...] = ()


class _Pod(JsonStruct, frozen=True):
    spec: _PodSpec


class Needed(NamedTuple):
    names: frozenset[str]  # normalised
    digest: bytes  # of cloudcore's list


def read_needed(store: Store) -> Needed | None:
    """None unless the store has cloudcore's list, and all of the node's pods."""
    try:
        if (body := store.body(NEEDED_IMAGES)) is None or not has_all_pods(store):
            return None
        if (listed := read_work(body, NeededImages)).images is None:
            return None
        return Needed(normalised([*listed.images, *_own_images(store)]), listed.digest)
    except (StoreError, ValueError):
        return None


def normalised(images: Iterable[str]) -> frozenset[str]:
    """No image has an invalid name, so those are left out."""
    names = set()
    for image in images:
        with suppress(ValueError):
            names.add(str(parse_reference(image)))
    return frozenset(names)


def unneeded(held: Set[str], needed: Set[str], stored: Iterable[StoredImage]) -> set[str]:
    """The held names whose image is not needed under any name, such as its digest or another tag."""
    digests = {image.name: image.digest for image in stored}

    def identity(name: str) -> str:
        return name.partition("@")[2] or digests.get(name) or name

    wanted = set(map(identity, needed))
    return {name for name in held if identity(name) not in wanted}


def _own_images(store: Store) -> Iterator[str]:
    for body in _bodies(store, POD):
        spec = msgspec.json.decode(body, type=_Pod).spec
        yield from (
            one.image for one in (*spec.containers, *spec.init_containers, *spec.ephemeral_containers)
        )
        yield from (volume.image.reference for volume in spec.volumes)
    for kind in (PULL_KIND, KEEP_KIND):
        for body in _bodies(store, kind):
            yield from read_work(body, KeepWork).images  # both specs have that field


def _bodies(store: Store, kind: str) -> Iterator[bytes]:
    return filter(None, (store.body(key) for key, _ in store.object_versions(kind)))
