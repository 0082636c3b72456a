"""The answers that turn a device away. Programs read their codes, so those never change."""

from cloudcore.trust.tokens import TokenRecord
from kubetether.errors import UserError

NEW_TOKEN = "make a new one with `cloudcore token`"


class Refused(UserError):
    def __init__(self, status: int, code: str, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status
        self.code = code


def bad_request(cause: str) -> Refused:
    return Refused(400, "BadRequest", cause, "join with `edgecore join`")


def too_many() -> Refused:
    return Refused(429, "TooManyRequests", "cloudcore is asked more often than it allows", "try again later")


def unknown_token() -> Refused:
    return Refused(401, "TokenUnknown", "the token is mistyped, deleted or long expired", NEW_TOKEN)


def refuse_ended(record: TokenRecord) -> None:
    """Neither of these is ever undone, so an old copy of the record may decide."""
    if record.revoked:
        raise Refused(401, "TokenRevoked", "the token was revoked", NEW_TOKEN)
    if record.expired:
        cause = f"the token expired at {record.expires:%Y-%m-%d %H:%M} UTC"
        raise Refused(401, "TokenExpired", cause, NEW_TOKEN)
