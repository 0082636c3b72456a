"""Decides whether a device may join or renew, and creates its Node.

Writing the key's fingerprint to the Node is the one step that takes a name, so the API server decides every
race. If the Node has the device's key already, a join uses up nothing, so it is safe to repeat.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_changes import merge_patch
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.resources import NODES
from cloudcore.trust.certificates import Authority, key_fingerprint
from cloudcore.trust.join_limiter import JoinRateLimiter
from cloudcore.trust.joined_node import joined_node, restricted_node
from cloudcore.trust.name_check import NameCheck
from cloudcore.trust.refusals import (
    NEW_TOKEN_REMEDY,
    RequestRefused,
    bad_request,
    refuse_revoked_or_expired,
    too_many_requests,
    unknown_token,
)
from cloudcore.trust.tokens import TokenOptions, TokenRecord, TokenUsage, write_usage
from kubetether.backoff import Backoff
from proto.join import JoinRequest, RenewRequest
from proto.json_struct import Json
from proto.names import is_node_name, node_id
from proto.token import JoinToken

_MAX_TRIES = 20


class _JoinAttempt(NamedTuple):
    request: JoinRequest
    token: JoinToken
    fingerprint: str
    authority_pin: str

    @property
    def reservation(self) -> str:
        return f"{node_id(self.request.node)}/{self.fingerprint}"


class Enrollment:
    """`join` and `renew` return the device's certificate, or raise RequestRefused."""

    def __init__(self, api: Api, namespace: str, cached_key: Callable[[str], str | None]) -> None:
        self._api = api
        self._namespace = namespace
        self._limiter = JoinRateLimiter(api, namespace, cached_key)
        self._name_check = NameCheck(api)

    async def join(self, authority: Authority, request: JoinRequest) -> bytes:
        try:
            token = JoinToken.parse(request.token)
        except ValueError as error:
            raise RequestRefused(
                401, "TokenUnknown", f"the token is not valid: {error}", NEW_TOKEN_REMEDY
            ) from None
        key = _verified_key(request)
        attempt = _JoinAttempt(request, token, key_fingerprint(key), authority.pin)
        async with self._limiter.joining(token):
            await _retry_on_conflict(lambda: self._enroll(attempt))
        return authority.issue_node(request.node, key)

    async def renew(self, authority: Authority, request: RenewRequest) -> bytes:
        key = _verified_key(request)
        fingerprint = key_fingerprint(key)
        async with self._limiter.renewing(request.node, fingerprint):
            node = await self._api.find(NODES.path(name=request.node))
        # Every case gets the same answer, so that an unknown caller cannot probe for Node names.
        if node is None or node["metadata"].get("deletionTimestamp") or _registered_key(node) != fingerprint:
            cause = f"Node {request.node} was deleted, or now belongs to another device"
            raise RequestRefused(403, "KeyUnknown", cause, "join again with a new token")
        return authority.issue_node(request.node, key)

    async def _enroll(self, attempt: _JoinAttempt) -> None:
        # The token is read before the Node: if a duplicate of this request finished and was counted in
        # between, the token's resourceVersion prevents a second count.
        record = await self._limiter.read(attempt.token)
        if record is None:
            raise unknown_token()
        refuse_revoked_or_expired(record)
        name = attempt.request.node
        _check_name_allowed(name, record.options)
        node = await self._api.find(NODES.path(name=name))
        try:
            if node and node["metadata"].get("deletionTimestamp"):
                raise RequestRefused(
                    503, "Unavailable", f"Node {name} is being deleted", "try again once it is gone"
                )
            if node is None or _registered_key(node) != attempt.fingerprint:
                await self._register_node(attempt, record, node)
        except (RequestRefused, ApiError) as error:
            # The reservation stays after a conflict, which is retried, and after a transient error, when the
            # Node may have been written.
            if isinstance(error, RequestRefused) or not (error.transient or error.status == 409):
                await self._resolve_reservation(attempt, record, used=False)
            raise
        await self._resolve_reservation(attempt, record, used=True)
        # A repeated join may bring a stricter token, and must not succeed without its restrictions.
        if node and _registered_key(node) == attempt.fingerprint:
            await self._update_node(node, restricted_node(node, record.options))

    async def _register_node(self, attempt: _JoinAttempt, record: TokenRecord, node: Json | None) -> None:
        used, reserved = record.usage.used, record.usage.reserved
        must_reserve = record.options.uses is not None and attempt.reservation not in reserved
        if must_reserve and record.used_up:
            cause = f"the token is used up: it allows {record.options.uses} join(s)"
            raise RequestRefused(401, "TokenUsedUp", cause, NEW_TOKEN_REMEDY)
        if node:
            _check_replaceable(node, record)
        elif record.options.node is None:
            await self._check_chosen_name(attempt.request.node)
        if must_reserve:
            await write_usage(
                self._api, self._namespace, record, TokenUsage(used, reserved | {attempt.reservation})
            )
        joined = joined_node(
            node, attempt.request, record.options, attempt.fingerprint, attempt.authority_pin
        )
        await (self._update_node(node, joined) if node else self._api.create(NODES.path(), joined))

    async def _check_chosen_name(self, name: str) -> None:
        if refusal := await self._name_check.refusal(name):
            # If a duplicate of this request has made the Node meanwhile, the pods are its own. A refusal
            # would then release a use that was spent.
            if await self._api.find(NODES.path(name=name)):
                raise ApiError(409, "AlreadyExists", f"Node {name} was created meanwhile")
            raise refusal

    async def _update_node(self, old: Json, new: Json) -> None:
        if patch := merge_patch(old, new):
            await self._api.patch(NODES.path(name=old["metadata"]["name"]), patch)

    async def _resolve_reservation(self, attempt: _JoinAttempt, record: TokenRecord, *, used: bool) -> None:
        """Counts the attempt's reservation as a use or releases it, if there is one."""

        async def write() -> None:
            latest = await self._limiter.read(attempt.token)
            if latest and attempt.reservation in latest.usage.reserved:
                usage = TokenUsage(latest.usage.used + used, latest.usage.reserved - {attempt.reservation})
                await write_usage(self._api, self._namespace, latest, usage)

        if record.options.uses is not None:
            await _retry_on_conflict(write)


async def _retry_on_conflict(step: Callable[[], Awaitable[None]]) -> None:
    backoff = Backoff(0.01, 0.3)
    for _ in range(_MAX_TRIES):
        try:
            return await step()
        except ApiError as error:
            if error.status != 409:
                raise
        await asyncio.sleep(backoff.next())
    raise too_many_requests()


def _verified_key(request: JoinRequest | RenewRequest) -> ec.EllipticCurvePublicKey:
    if not is_node_name(request.node):
        raise bad_request("the name is not a valid Node name")
    try:
        csr = x509.load_pem_x509_csr(request.csr.encode())
        key, signed = csr.public_key(), csr.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise bad_request("the certificate request is not readable") from None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise bad_request("the key is not a P-256 key")
    if not signed:
        raise bad_request("the certificate request is not signed by its own key")
    return key


def _registered_key(node: Json) -> str | None:
    fingerprint: str | None = node["metadata"].get("annotations", {}).get(KEY_ANNOTATION)
    return fingerprint


def _check_name_allowed(name: str, options: TokenOptions) -> None:
    if options.node not in (None, name):
        cause, example = f"the token is only for the node {options.node}", options.node
    elif options.node_prefix and not name.startswith(options.node_prefix):
        cause = f"the token is only for names that begin with {options.node_prefix}, and {name} does not"
        example = f"{options.node_prefix}NAME"
    else:
        return
    raise RequestRefused(403, "TokenForOtherNode", cause, f"give --node {example}, or another token")


def _check_replaceable(node: Json, record: TokenRecord) -> None:
    name = node["metadata"]["name"]
    if _registered_key(node) is None:
        cause = f"the name {name} is taken by a Node that did not join through kubetether"
        raise RequestRefused(409, "NameTaken", cause, "choose another with --node")
    if not (record.options.replace and record.options.node == name):
        remedy = f"choose another with --node, or replace that device with `cloudcore token --replace --node {name}`"
        raise RequestRefused(
            409, "NameTaken", f"the name {name} is taken by a device with another key", remedy
        )
