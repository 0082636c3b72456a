"""Join tokens in the cluster: one Secret each, which holds a hash and an expiry, never the token."""

import contextlib
import hashlib
import hmac
import secrets
from datetime import UTC, datetime, timedelta

from cloudcore.kube.api import Api, ApiError
from cloudcore.kube.resources import SECRETS
from cloudcore.trust.records import make_record, read_record
from kubetether.errors import UserError
from proto.token import ID_BYTES, SECRET_BYTES, Token

_SECRET_TYPE = "kubetether.io/join-token"
_LIFETIME = timedelta(days=1)
# For this long after its expiry a token is refused as expired, which tells more than unknown.
_KEPT_AFTER_EXPIRY = timedelta(days=7)
_MAX_SWEPT = 200
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


async def create_token(api: Api, namespace: str, pin: str, lifetime: timedelta = _LIFETIME) -> Token:
    token = Token.from_random(secrets.token_bytes(ID_BYTES), secrets.token_bytes(SECRET_BYTES), pin)
    expires = (datetime.now(UTC) + lifetime).strftime(_TIME_FORMAT)
    fields = {"sha256": _hash(token), "expires": expires.encode()}
    await api.create(SECRETS.path(namespace), make_record(_name(token), _SECRET_TYPE, fields))
    return token


async def token_expiry(api: Api, namespace: str, token: Token) -> datetime | None:
    """When the token ends or ended. None if this cluster does not know it."""
    secret = await api.find(SECRETS.path(namespace, _name(token)))
    if secret is None or secret.get("type") != _SECRET_TYPE:
        return None
    fields = read_record(secret)
    return _expiry(fields) if hmac.compare_digest(fields.get("sha256", b""), _hash(token)) else None


async def sweep_tokens(api: Api, namespace: str) -> None:
    """Delete tokens that expired long ago. Someone who may only make tokens leaves this to the next."""
    cutoff = datetime.now(UTC) - _KEPT_AFTER_EXPIRY
    with contextlib.suppress(ApiError):
        selector = f"type={_SECRET_TYPE}"
        page = await api.get(SECRETS.path(namespace), fieldSelector=selector, limit=str(_MAX_SWEPT))
        for secret in page["items"]:
            with contextlib.suppress(UserError):
                if (expires := _expiry(read_record(secret))) and expires < cutoff:
                    await api.delete(SECRETS.path(namespace, secret["metadata"]["name"]))


def _name(token: Token) -> str:
    return f"join-token-{token.id}"


def _hash(token: Token) -> bytes:
    # The secret is 160 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(token.secret.encode()).hexdigest().encode()


def _expiry(fields: dict[str, bytes]) -> datetime | None:
    try:
        return datetime.strptime(fields["expires"].decode(), _TIME_FORMAT).replace(tzinfo=UTC)
    except (KeyError, ValueError):
        return None
