"""What cloudcore and the relay both put in their answers."""

import msgspec
from aiohttp import web

from cloudcore.trust.refusals import Refused
from proto.join import Refusal

ROOT = "/dashboard/"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Accel-Buffering": "no",  # or an nginx in front would hold the stream back
    "X-Content-Type-Options": "nosniff",
}


def refusal(refused: Refused) -> Refusal:
    return Refusal(refused.code, refused.cause, refused.remedy)


def refuse(refused: Refused) -> web.Response:
    body = msgspec.json.encode(refusal(refused))
    return web.Response(status=refused.status, body=body, content_type="application/json", headers=HEADERS)
