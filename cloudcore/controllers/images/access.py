"""Which images a node may fetch over the link, and the logins that cloudcore reads them with.

It is decided from the desired state of the replica that serves the node, and from nothing that a device writes.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from bus.registry.documents import digest_of, read_document
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.controllers.pods.ownership import Ownership
from cloudcore.controllers.pods.references import SECRET, images_of, pull_secrets
from cloudcore.controllers.prepull.logins import logins_in
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from proto.items import Key, is_frozen
from proto.json_struct import Json
from proto.sync.status_overlay import POD
from proto.work.image_names import ImageReference, parse_reference
from proto.work.items import read_work
from proto.work.prepull import PULL_KIND, PullWork, RegistryLogin

Logins = list[RegistryLogin | None]  # in the order to try them, where None is no login
# From an image, platforms and logins: its documents, as in `ImageDocuments`. Raises ImageError.
ReadDocuments = Callable[[ImageReference, Sequence[str], Logins], Awaitable[Sequence[bytes]]]

_MAX_RESOLVED_TAGS = 8  # for one request
_MIRROR_POD_ANNOTATION = "kubernetes.io/config.mirror"


class ImageDenied(Exception):
    """Its text is the cause and the remedy. The same request may be granted a moment later."""


class _Grant(NamedTuple):
    image: ImageReference
    logins: Logins


class ImageAccess:
    def __init__(
        self,
        desired: DesiredState,
        nodes: NodeCache,
        ownership: Ownership,
        sandbox_images: Sequence[ImageReference],
        documents_of: ReadDocuments,
    ) -> None:
        self._desired = desired
        self._nodes = nodes
        self._ownership = ownership
        self._sandbox_images = sandbox_images
        self._documents_of = documents_of

    async def logins_for(self, node: str, reference: ImageReference, platforms: Sequence[str]) -> Logins:
        """Raises ImageDenied, or TransientImageError if the registry had to be asked and did not answer.

        A runtime resolves a tag and then asks by digest, so a tag also grants the digests that it has now.
        """
        granted: dict[ImageReference, Logins] = {}
        for image, logins in self._grants(node, reference):
            granted[image] = list(dict.fromkeys([*granted.get(image, ()), *logins]))
        if reference in granted:
            return granted[reference]
        for image in list(granted)[:_MAX_RESOLVED_TAGS]:
            if await self._has_digest(image, platforms, granted[image], reference.digest):
                return granted[image]
        raise ImageDenied(self._why_denied(node, reference))

    def _grants(self, node: str, wanted: ImageReference) -> Iterator[_Grant]:
        """Those that may cover `wanted`."""
        for key in self._desired.keys_of(node, PULL_KIND):
            if item := self._desired.unfilled(node, key):
                pull = read_work(item.body, PullWork)
                for image in _candidates(pull.images, wanted):
                    yield _Grant(image, pull.logins_for(image))
        for pod in self._pods(node):
            for image in _candidates(images_of(pod), wanted):
                yield _Grant(image, self._pod_logins(node, pod, image))
        if self._may_take_pods(node):
            for image in _candidates([str(one) for one in self._sandbox_images], wanted):
                yield _Grant(image, [None])
            if not self._sandbox_images and _is_pause(wanted):
                yield _Grant(wanted, [None])

    def _pods(self, node: str) -> Iterator[Json]:
        """As the node is to run them. A mirror pod's spec is its kubelet's word, so it does not count."""
        for key in self._desired.keys_of(node, POD):
            item = self._desired.get(node, key)
            if item and item.body and self._ownership.find(node, key, item.object_version.uid):
                pod = msgspec.json.decode(item.body)
                if _MIRROR_POD_ANNOTATION not in (pod["metadata"].get("annotations") or ()):
                    yield pod

    def _pod_logins(self, node: str, pod: Json, image: ImageReference) -> Logins:
        """As for a kubelet, a pull Secret that is missing or broken is no failure."""
        found: list[RegistryLogin] = []
        for key in pull_secrets(pod):
            if secret := self._secret(node, key):
                with suppress(ValueError):
                    found += [login for _, login in logins_in(secret, {image.registry})]
        return PullWork("", (), logins={image.registry: tuple(found)}).logins_for(image)

    def _secret(self, node: str, key: Key) -> Json | None:
        """The node's revision of it. The desired state has no Secret of cloudcore's own namespace."""
        item = self._desired.unfilled(node, key)
        is_unknown = key in self._desired.unconfirmed or is_frozen(SECRET, self._desired.frozen)
        if not item.loaded if item else is_unknown:
            raise ImageDenied(
                f"cloudcore has not read the pull Secret {key.namespace}/{key.name} yet: if this lasts, "
                "see `cloudcore check`"
            )
        return msgspec.json.decode(item.body, type=Json) if item else None

    def _may_take_pods(self, node: str) -> bool:
        return (found := self._nodes.edges.get(node)) is not None and not found.no_kubelet

    async def _has_digest(
        self, image: ImageReference, platforms: Sequence[str], logins: Logins, digest: str
    ) -> bool:
        try:
            documents = await self._documents_of(image, platforms, logins)
        except TransientImageError:
            raise
        except ImageError:
            return False
        # The last is the config. An index also names the manifests of other platforms, which a runtime may prefer.
        return any(
            digest_of(body, digest) == digest
            or any(entry.digest == digest for entry in read_document(body).manifests or ())
            for body in documents[:-1]
        )

    def _why_denied(self, node: str, image: ImageReference) -> str:
        if any(is_frozen(kind, self._desired.frozen) for kind in (PULL_KIND, POD)):
            return f"cloudcore has not loaded the jobs and pods of {node} yet: if this lasts, see `cloudcore check`"
        remedy = "name it in a pod on that node, or in an ImagePrePullJob"
        if self._may_take_pods(node):
            remedy += ". If it is the runtime's sandbox image, name it with `cloudcore run --sandbox-image`"
        return f"no job or pod of {node} names {image}: {remedy}"


def _candidates(names: Sequence[str], wanted: ImageReference) -> Iterator[ImageReference]:
    """`wanted` itself, and for a digest also the tags of its repository."""
    for name in names:
        try:
            image = parse_reference(name)
        except ValueError:
            continue
        same_repository = (image.registry, image.repository) == (wanted.registry, wanted.repository)
        if image == wanted or (same_repository and image.tag and wanted.digest):
            yield image


def _is_pause(image: ImageReference) -> bool:
    name = image.repository.rpartition("/")[2]
    return name == "pause" or name.endswith("-pause")
