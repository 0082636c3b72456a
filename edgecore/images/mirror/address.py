"""Where the mirror listens."""

from edgecore.localapi.certificate import HOSTS
from kubetether.addresses import parse_listen
from kubetether.errors import UserError

DEFAULT_MIRROR_ADDRESS = ("127.0.0.1", 10552)
_FLAG = "--mirror-listen"


def parse_mirror_listen(text: str | None, local_api_port: int | None = None) -> tuple[str, int]:
    """An edgecore that picks a free port for its local API shares its machine, so by default it picks this one too."""
    host, port = DEFAULT_MIRROR_ADDRESS
    if text is None:
        return host, 0 if local_api_port == 0 else port
    example = f"{host}:{port}"
    host, port = parse_listen(text, _FLAG, example)
    if host not in HOSTS:  # its certificate has no other name
        raise UserError(
            f"{_FLAG} {text[:80]!r} is not on loopback",
            f"give one of {', '.join(HOSTS)} as its host, such as {example}",
        )
    return host.replace("localhost", DEFAULT_MIRROR_ADDRESS[0]), port
