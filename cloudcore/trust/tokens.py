"""Stores each join token as a Secret with the token's hash and options, and never the token itself.

A use of a limited token is first reserved for one name and key, and is counted once the Node has that key. So
an interrupted join can continue without a second use, and a finished one cannot be replayed. Each write names
the Secret's resourceVersion, which keeps the count exact with any number of replicas.

In the Secret, the options are stored as `terms` and the usage as `tally`. A token with a restriction that release
0.1.0 does not know has format 2, so that release refuses it and asks for an upgrade.
"""

import base64
import contextlib
import hashlib
import hmac
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import ARCH_LABEL, OS_LABEL
from cloudcore.kube.resources import SECRETS
from cloudcore.kube.secret_records import make_record, read_record
from kubetether.errors import UserError
from proto.json_struct import Json
from proto.token import ID_BYTES, SECRET_BYTES, JoinToken

_SECRET_TYPE = "kubetether.io/join-token"
_NAME_PREFIX = "join-token-"
_LIFETIME = timedelta(days=1)
# For this long after its expiry a token is reported as expired, which is more helpful than unknown.
_KEPT_AFTER_EXPIRY = timedelta(days=7)
_TOKENS_PER_PAGE = 200
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_RESTRICTED_FORMAT = b"2"


class TokenOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a token allows. An unknown field may be a restriction, so it makes the token invalid."""

    uses: int | None = None
    node: str | None = None
    labels: dict[str, str] = {}
    replace: bool = False
    dedicated: bool = False
    no_kubelet: bool = msgspec.field(default=False, name="noKubelet")
    node_prefix: str | None = msgspec.field(default=None, name="nodePrefix")

    @property
    def needs_restricted_format(self) -> bool:
        """A reader of format 1 would let the device's platform override the token's labels."""
        fixes_platform = OS_LABEL in self.labels or ARCH_LABEL in self.labels
        return self.dedicated or self.no_kubelet or self.node_prefix is not None or fixes_platform


class TokenUsage(msgspec.Struct, frozen=True):
    used: int = 0
    reserved: frozenset[str] = frozenset()


@dataclass(frozen=True)
class TokenRecord:
    id: str
    version: str
    sha256: bytes = field(repr=False)
    expires: datetime
    revoked: bool
    options: TokenOptions
    usage: TokenUsage

    def matches(self, token: JoinToken) -> bool:
        return hmac.compare_digest(self.sha256, _hash(token))

    @property
    def expired(self) -> bool:
        return self.expires <= datetime.now(UTC)

    @property
    def used_or_reserved(self) -> int:
        return self.usage.used + len(self.usage.reserved)

    @property
    def used_up(self) -> bool:
        return self.options.uses is not None and self.used_or_reserved >= self.options.uses


async def create_token(
    api: Api, namespace: str, pin: str, lifetime: timedelta = _LIFETIME, options: TokenOptions | None = None
) -> JoinToken:
    token = JoinToken.from_random(secrets.token_bytes(ID_BYTES), secrets.token_bytes(SECRET_BYTES), pin)
    fields = {
        "sha256": _hash(token),
        "expires": (datetime.now(UTC) + lifetime).strftime(_TIME_FORMAT).encode(),
        "terms": msgspec.json.encode(options or TokenOptions()),
    }
    if options and options.needs_restricted_format:
        fields["format"] = _RESTRICTED_FORMAT
    await api.create(SECRETS.path(namespace), make_record(_NAME_PREFIX + token.id, _SECRET_TYPE, fields))
    return token


async def find_token(api: Api, namespace: str, token_id: str) -> TokenRecord | None:
    secret = await api.find(_path(namespace, token_id))
    return None if secret is None else _parse(secret)


async def list_tokens(api: Api, namespace: str) -> AsyncIterator[TokenRecord]:
    selector = f"type={_SECRET_TYPE}"
    async for page in api.list_pages(SECRETS.path(namespace), fieldSelector=selector, limit=_TOKENS_PER_PAGE):
        for record in _readable(page):
            yield record


async def revoke_token(api: Api, namespace: str, token_id: str) -> None:
    """The record stays, so that a device can be told why it is refused."""
    now = datetime.now(UTC).strftime(_TIME_FORMAT).encode()
    await api.patch(_path(namespace, token_id), {"data": {"revoked": base64.b64encode(now).decode()}})


async def write_usage(api: Api, namespace: str, record: TokenRecord, usage: TokenUsage) -> None:
    """Raises 409 if the token has changed since `record` was read."""
    data = {"tally": base64.b64encode(msgspec.json.encode(usage)).decode()}
    change = {"metadata": {"resourceVersion": record.version}, "data": data}
    await api.patch(_path(namespace, record.id), change)


async def sweep_tokens(api: Api, namespace: str) -> None:
    """Deletes tokens that expired long ago. It does nothing for a user who may only create tokens."""
    with contextlib.suppress(ApiError):
        selector = f"type={_SECRET_TYPE}"
        page = await api.get(SECRETS.path(namespace), fieldSelector=selector, limit=_TOKENS_PER_PAGE)
        # The newest creationTimestamp caps the time, so a local clock that is ahead cannot delete a valid token.
        creation_times = (secret["metadata"]["creationTimestamp"] for secret in page.get("items") or ())
        now = datetime.now(UTC)
        cutoff = min(now, max(map(datetime.fromisoformat, creation_times), default=now)) - _KEPT_AFTER_EXPIRY
        for record in _readable(page):
            if record.expires < cutoff:
                await api.delete(_path(namespace, record.id))


def _path(namespace: str, token_id: str) -> str:
    return SECRETS.path(namespace, _NAME_PREFIX + token_id)


def _hash(token: JoinToken) -> bytes:
    # The secret is 160 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.secret.encode()).hexdigest().encode()


def _readable(page: Json) -> list[TokenRecord]:
    records = []
    for secret in page["items"]:
        with contextlib.suppress(UserError):
            if record := _parse(secret):
                records.append(record)
    return records


def _parse(secret: Json) -> TokenRecord | None:
    """None for a damaged record, so that nobody can join with it."""
    metadata = secret["metadata"]
    if secret.get("type") != _SECRET_TYPE or not metadata["name"].startswith(_NAME_PREFIX):
        return None
    data = dict(secret.get("data") or {})
    if data.get("format") == base64.b64encode(_RESTRICTED_FORMAT).decode():
        del data["format"]  # its fields are those of format 1
    fields = read_record(secret | {"data": data})
    try:
        return TokenRecord(
            id=metadata["name"].removeprefix(_NAME_PREFIX),
            version=metadata["resourceVersion"],
            sha256=fields["sha256"],
            expires=datetime.strptime(fields["expires"].decode(), _TIME_FORMAT).replace(tzinfo=UTC),
            revoked="revoked" in fields,
            options=msgspec.json.decode(fields.get("terms", b"{}"), type=TokenOptions),
            usage=msgspec.json.decode(fields.get("tally", b"{}"), type=TokenUsage),
        )
    except (KeyError, ValueError, msgspec.DecodeError):
        return None
