"""The routes that a device calls before it has an identity. Anyone may, so all input is bounded."""

import asyncio
import logging

import msgspec
from aiohttp import web
from prometheus_client import Counter

from cloudcore.kube.api import Api, ApiError
from cloudcore.trust.admission import Refused, admit, bad_request
from cloudcore.trust.certificates import Authority
from kubetether.errors import UserError
from kubetether.logs import Fault
from proto.join import CA_PATH, JOIN_PATH, MAX_REQUEST_BYTES, JoinReply, JoinRequest, Refusal

logger = logging.getLogger(__name__)

_BODY_TIMEOUT_SECONDS = 30
_JOINS = Counter("kubetether_joins", "Join requests, by how they ended.", ["outcome"])


def join_routes(
    api: Api, authority: Authority, namespace: str, broker_urls: list[str], topic_prefix: str
) -> list[web.RouteDef]:
    fault = Fault(logger)

    async def bundle(request: web.Request) -> web.Response:
        return web.Response(body=authority.bundle, content_type="application/x-pem-file")

    async def join(request: web.Request) -> web.Response:
        try:
            asked = await _read(request)
            certificate = await admit(api, authority, namespace, asked)
        except Refused as refused:
            logger.debug("refused a join from %s: %s", request.remote, refused.code)
            return _refuse(refused)
        except (ApiError, UserError) as error:
            # The detail stays here: the caller may not have shown a valid token yet.
            fault.report(f"cannot enrol devices: {error}")
            cause = "cloudcore cannot record the join in its cluster"
            return _refuse(Refused(503, "Unavailable", cause, "see cloudcore's log, then try again"))
        fault.clear("devices can enrol again")
        logger.info("node %s joined from %s", asked.node, request.remote)
        _JOINS.labels("Joined").inc()
        return _json(
            200, JoinReply(certificate.decode(), authority.bundle.decode(), broker_urls, topic_prefix)
        )

    return [web.get(CA_PATH, bundle), web.post(JOIN_PATH, join)]


async def _read(request: web.Request) -> JoinRequest:
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            body = await request.clone(client_max_size=MAX_REQUEST_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        cause = f"the request is larger than {MAX_REQUEST_BYTES} bytes"
        raise Refused(413, "BadRequest", cause, "join with `edgecore join`") from None
    except (OSError, web.RequestPayloadError):
        raise Refused(408, "Unavailable", "the request did not arrive whole", "try again") from None
    try:
        return msgspec.json.decode(body, type=JoinRequest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise bad_request(f"the request is not a join request: {error}") from None


def _refuse(refused: Refused) -> web.Response:
    _JOINS.labels(refused.code).inc()
    return _json(refused.status, Refusal(refused.code, refused.cause, refused.remedy))


def _json(status: int, body: msgspec.Struct) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(body), content_type="application/json")
