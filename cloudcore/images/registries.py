"""The registries of --image-registry. Every request to a registry starts here, so no other is contacted."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from bus.registry.errors import ImageError
from bus.registry.repository import Repository
from bus.registry.throttling import StillThrottled
from bus.registry.transport import RegistryTransport, TlsFailed, TransientImageError
from cloudcore.images.flags import DEFAULT_PORTS
from cloudcore.settings import ImageSettings
from proto.work.image_names import ImageReference
from proto.work.prepull import RegistryLogin


class ImageSource(NamedTuple):
    """An image, and the login that reads it."""

    reference: ImageReference
    login: RegistryLogin | None


class ListedRegistries:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._schemes = dict(settings.registries)
        for registry, scheme in settings.registries.items():  # an image's name may spell out the port
            self._schemes.setdefault(f"{registry}:{DEFAULT_PORTS[scheme]}", scheme)
        self._plain_http = frozenset(name for name, scheme in self._schemes.items() if scheme == "http")

    def require(self, reference: ImageReference) -> None:
        if (registry := reference.registry) not in self._schemes:
            raise ImageError(
                f"cloudcore may not read the registry {registry}; "
                f"list it with --image-registry https://{registry}, or in the chart's images.registries"
            )

    @asynccontextmanager
    async def open(self, source: ImageSource) -> AsyncIterator[Repository]:
        reference, settings = source.reference, self._settings
        self.require(reference)
        try:
            async with RegistryTransport(self._plain_http, settings.proxy, settings.ca) as transport:
                yield Repository(transport, reference, source.login, self._schemes[reference.registry])
        except TlsFailed as error:
            raise TransientImageError(f"{error}, with --image-registry http://{reference.registry}") from None
        except StillThrottled as error:
            raise TransientImageError(str(error)) from None
