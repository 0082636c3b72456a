"""One repository of a registry: logging in, and finding the manifest for a platform.

A credential is sent only in answer to a challenge from the registry itself. Any request may be challenged,
which also renews a token that runs out during a long pull.
"""

import base64
import contextlib
import itertools
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

import aiohttp
import msgspec
from yarl import URL

from bus.registry import documents
from bus.registry.documents import digest_of
from bus.registry.errors import ImageError
from bus.registry.throttling import THROTTLING_STATUSES, Throttled, WaitBudget
from bus.registry.transport import (
    RegistryTransport,
    TransientImageError,
    parse_url,
    read_all,
    same_origin,
)
from proto.work.image_names import DOCKER_HUB, ImageReference
from proto.work.prepull import RegistryLogin

_DOCKER_HUB_HOST = "registry-1.docker.io"
_MAX_INDEX_DEPTH = 4
_MAX_TOKEN_ANSWER_BYTES = 1 << 18
_CHALLENGE_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]*))')


class ResolvedImage(NamedTuple):
    manifest: bytes
    blobs: list[documents.Descriptor]
    source_digest: str
    indexes: tuple[bytes, ...] = ()  # that lead to the manifest, the outermost first


class _TokenResponse(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class Repository:
    def __init__(
        self,
        transport: RegistryTransport,
        reference: ImageReference,
        login: RegistryLogin | None,
        scheme: str | None = None,
    ) -> None:
        """Without a `scheme`, `resolve` finds it out."""
        self._knows_scheme = scheme is not None
        self._transport = transport
        self._reference = reference
        self._login = login or RegistryLogin()
        self._authorization: dict[str, str] = {}
        self._wait_budget = WaitBudget()
        self._host = _DOCKER_HUB_HOST if reference.registry == DOCKER_HUB else reference.registry
        self._root = parse_url(f"{scheme or 'https'}://{self._host}/v2/", reference.registry)

    async def resolve(self, platforms: Sequence[str]) -> ResolvedImage:
        await self._choose_scheme()
        body = await self._manifest(self._reference.digest or self._reference.tag)
        source_digest = self._reference.digest or digest_of(body)
        indexes: list[bytes] = []
        for _ in range(_MAX_INDEX_DEPTH):
            document = documents.read_document(body)
            if document.config:
                return ResolvedImage(body, document.blobs, source_digest, tuple(indexes))
            indexes.append(body)
            entry = documents.choose_manifest(document, platforms)
            body = await self._manifest(entry.digest)
            if len(body) != entry.size:
                raise ImageError(f"the manifest {entry.digest} does not have the size that its index gives")
        raise ImageError("the image's indexes are nested too deeply")

    async def read_config(self, config: documents.Descriptor) -> bytes:
        async with self.get(f"blobs/{config.digest}", {}) as response:
            if response.status != 200:
                raise self.error_for_status(response.status, f"the blob {config.digest}")
            body = await read_all(response, documents.MAX_DOCUMENT_BYTES, "the image's config")
        if (digest_of(body, config.digest), len(body)) != (config.digest, config.size):
            raise ImageError(f"the config does not match its digest {config.digest} and its size")
        return body

    async def require_blob(self, digest: str) -> None:
        """Asks for its first byte. Blob hosts sign an address for one method, and some refuse a HEAD."""
        async with self.get(f"blobs/{digest}", {"Range": "bytes=0-0"}) as response:
            if response.status not in (200, 206, 416):
                raise self.error_for_status(response.status, f"the blob {digest}")

    @contextlib.asynccontextmanager
    async def get(self, path: str, headers: Mapping[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        """After a 429 or 503 it starts over, since a token or a signed redirect may run out during the wait."""
        for earlier_tries in itertools.count():
            async with contextlib.AsyncExitStack() as stack:
                try:
                    response = await stack.enter_async_context(self._authorized_get(path, headers))
                    self._raise_if_throttled(response, "the image")
                except Throttled as error:
                    throttled = error
                else:
                    yield response
                    return
            await self._wait_budget.wait(throttled, earlier_tries)

    def _raise_if_throttled(self, response: aiohttp.ClientResponse, what: str) -> None:
        if response.status in THROTTLING_STATUSES:
            raise Throttled(str(self.error_for_status(response.status, what)), response.headers)

    @contextlib.asynccontextmanager
    async def _authorized_get(
        self, path: str, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._root.with_path(f"/v2/{self._reference.repository}/{path}")
        async with self._transport.request(url, {**headers, **self._authorization}) as response:
            if response.status != 401 or not same_origin(response.url, url):
                yield response
                return
            challenges = response.headers.getall("WWW-Authenticate", [])
        self._authorization = {"Authorization": await self._answer_challenge(challenges)}
        async with self._transport.request(url, {**headers, **self._authorization}) as response:
            yield response

    def error_for_status(self, status: int, what: str) -> ImageError:
        """The answer's body is left out: it could echo a credential."""
        registry = self._reference.registry
        if status in (401, 403):
            if self._login == RegistryLogin():
                cause = "wants a login and no pull secret has one for it, or the image does not exist"
            else:
                cause = "refused the login, or has no such image for it"
            return ImageError(f"unauthorized: {registry} {cause} (HTTP {status})")
        if status == 404:
            return ImageError(f"{what} was not found at {registry} (HTTP 404)")
        if status == 429:
            return ImageError(f"{registry} has had too many requests (HTTP 429)")
        return (TransientImageError if status >= 500 else ImageError)(
            f"{registry} answered HTTP {status} for {what}"
        )

    async def _choose_scheme(self) -> None:
        """Where plain HTTP is allowed, finds out whether the server speaks it or HTTPS. No credential is
        sent.
        """
        plain = URL(f"http://{self._host}/v2/", encoded=True)
        if self._knows_scheme or not self._transport.allows_plain_http(plain):
            return
        try:
            async with self._transport.request(plain, {}) as response:
                # A TLS port answers 400 or hangs up; a plain one may redirect to it.
                if response.status != 400 and response.url.scheme == "http":
                    self._root = plain
        except TransientImageError as plain_error:
            try:
                async with self._transport.request(self._root, {}):
                    pass
            except TransientImageError:
                raise plain_error from None

    async def _manifest(self, version: str) -> bytes:
        async with self.get(f"manifests/{version}", {"Accept": ", ".join(documents.MEDIA_TYPES)}) as response:
            if response.status != 200:
                raise self.error_for_status(response.status, "the image")
            body = await read_all(response, documents.MAX_DOCUMENT_BYTES, "the manifest")
            digest = version if ":" in version else response.headers.get("Docker-Content-Digest", "")
        if re.match(documents.DIGEST_PATTERN, digest) and digest_of(body, digest) != digest:
            documents.read_document(body)  # schema 1 is hashed differently, and this raises the clearer error
            raise ImageError(f"the manifest does not match its digest {digest}")
        return body

    async def _answer_challenge(self, challenges: Sequence[str]) -> str:
        if self._login.registry_token:
            return _bearer(self._login.registry_token, "the pull secret's registry token")
        for challenge in challenges:
            if bearer := re.search(r"(?:^|,)\s*bearer\s(.*)", challenge, re.IGNORECASE):
                found = reversed(_CHALLENGE_PARAMETER.findall(bearer[1]))
                return await self._fetch_token({name.lower(): quoted or bare for name, quoted, bare in found})
        if self._basic and any(challenge.lower().startswith("basic") for challenge in challenges):
            return self._basic
        raise self.error_for_status(401, "the image")

    @property
    def _basic(self) -> str:
        pair = f"{self._login.username}:{self._login.password}"
        return "" if pair == ":" else f"Basic {base64.b64encode(pair.encode()).decode()}"

    async def _fetch_token(self, challenge: Mapping[str, str]) -> str:
        service = f"the token service of {self._reference.registry}"
        realm = parse_url(challenge.get("realm", ""), service)
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        if "service" in challenge:
            query["service"] = challenge["service"]
        if self._login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": self._login.identity_token}
            request = self._transport.request(realm, {}, query | grant | {"client_id": "kubetether"})
        else:
            headers = {"Authorization": self._basic} if self._basic else {}
            request = self._transport.request(realm.update_query(query), headers)
        async with request as response:
            self._raise_if_throttled(response, "a token")
            if response.status != 200:
                # OAuth refuses a grant with 400.
                refused = response.status == 400 and self._login.identity_token
                raise self.error_for_status(401 if refused else response.status, "a token")
            body = await read_all(response, _MAX_TOKEN_ANSWER_BYTES, f"the answer of {service}")
        try:
            answer = msgspec.json.decode(body, type=_TokenResponse)
        except (ValueError, RecursionError):
            answer = _TokenResponse()
        return _bearer(answer.token or answer.access_token or "", f"the answer of {service}")


def _bearer(token: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", token.strip()):
        raise ImageError(f"{source} is not a usable token")
    return f"Bearer {token.strip()}"
