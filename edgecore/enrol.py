"""Joining a cluster.

The device trusts nothing but its token. It fetches the CA bundle from whoever answers, keeps only the CA
that the token pins, and shows the token only to a server which that CA vouches for.
"""

import contextlib
import fcntl
import os
import platform
import re
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import msgspec

from bus.tls import Credentials, client_context
from edgecore.identity import KEY_FILE, Identity, NoIdentity, load_grant, save_identity, unusable_folder
from edgecore.keys import certificate_request, ensure_key, pinned_ca
from kubetether.errors import UserError
from kubetether.files import sync_folder
from proto.join import CA_PATH, JOIN_PATH, MAX_REPLY_BYTES, JoinReply, JoinRequest, Refusal
from proto.names import CLOUD_NAME, is_node_name
from proto.token import Token

_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=15)
_CHECK_ADDRESS = "give the address of cloudcore's --listen port, as https://HOST:PORT"
_GO_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "armv6l": "arm",
    "armv7l": "arm",
    "armv8l": "arm",
    "i386": "386",
    "i686": "386",
    "loongarch64": "loong64",
}


async def enrol(url: str, token_text: str, node: str | None, data_dir: Path) -> Identity:
    """Join, or join again. Without a name, a folder keeps its own and a new one takes the hostname."""
    origin = _parse_url(url)
    try:
        token = Token.parse(token_text)
    except ValueError as error:
        raise UserError(
            f"the token is not valid: {error}", "give --token the whole line that `cloudcore token` printed"
        ) from None
    _choose_name(node, token, data_dir)
    ca = await _fetch_ca(origin, token)
    with _joining(data_dir):
        # Asked again under the lock, since another join may have ended meanwhile.
        node = _choose_name(node, token, data_dir)
        key = ensure_key(data_dir / KEY_FILE)
        csr = certificate_request(key, data_dir / KEY_FILE, node)
        request = JoinRequest(token.reveal(), node, csr, platform.system().lower(), _architecture())
        reply = await _ask_to_join(origin, ca, request)
        credentials = Credentials(reply.bundle.encode(), reply.certificate.encode(), key)
        identity = Identity(node, reply.brokers, reply.topic_prefix, credentials)
        save_identity(data_dir, identity)
    return identity


def _parse_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme == "https" and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        usable = False
    if not usable or parts.path.strip("/") or parts.query or parts.fragment:
        # Not quoted: a token or a password may have been typed in its place.
        raise UserError("the URL is not of the form https://HOST:PORT", _CHECK_ADDRESS)
    return f"https://{parts.netloc}"


def _choose_name(asked: str | None, token: Token, data_dir: Path) -> str:
    """A folder's store holds one node's Secrets, so it never passes to another name or cluster."""
    try:
        grant = load_grant(data_dir)
        same_cluster = pinned_ca(grant.bundle.encode(), token.pin) is not None
    except (NoIdentity, ValueError):
        name = socket.gethostname().lower() if asked is None else asked
        if not is_node_name(name):
            raise UserError(
                f"{'the hostname ' if asked is None else ''}{name!r} is not a valid Node name",
                "give --node up to 253 lower-case letters, digits, and inner dashes or dots",
            ) from None
        return name
    start_afresh = "use another --data-dir, or empty this one to start afresh"
    if not same_cluster:
        raise UserError(f"{data_dir} has joined another cluster than the token's", start_afresh)
    if asked not in (None, grant.node):
        raise UserError(
            f"{data_dir} has already joined as {grant.node}", f"keep --node {grant.node}, {start_afresh}"
        )
    return grant.node


@contextlib.contextmanager
def _joining(data_dir: Path) -> Iterator[None]:
    """Make the folder and keep other joins out. A running edgecore may stay, as its key does not change."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder with other things in it may be shared, and is not ours to close; nor is a volume's root.
        with contextlib.suppress(PermissionError):
            if not any(data_dir.iterdir()):
                data_dir.chmod(0o700)
            sync_folder(data_dir.parent)
        with open(os.open(data_dir / "join.lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        raise UserError(f"another join is at work in {data_dir}", "wait for it to end") from None
    except OSError as error:
        raise unusable_folder(data_dir, error) from None


def _architecture() -> str:
    machine = platform.machine().lower()
    return _GO_ARCHITECTURES.get(machine) or re.sub("[^a-z0-9]", "", machine) or "unknown"


async def _fetch_ca(origin: str, token: Token) -> bytes:
    status, bundle = await _call(origin, CA_PATH, trust=False)
    try:
        ca = pinned_ca(bundle, token.pin)
    except ValueError:
        raise _not_cloudcore(origin, status) from None
    if ca is None:
        raise UserError(
            f"the server at {origin} does not have the CA that the token pins",
            "check the address, and that the token came whole from this cluster's `cloudcore token`",
        )
    return ca


async def _ask_to_join(origin: str, ca: bytes, request: JoinRequest) -> JoinReply:
    status, body = await _call(origin, JOIN_PATH, trust=client_context(ca), body=msgspec.json.encode(request))
    try:
        if status == 200:
            return msgspec.json.decode(body, type=JoinReply)
        refusal = msgspec.json.decode(body, type=Refusal)
    except msgspec.DecodeError:
        raise _not_cloudcore(origin, status) from None
    raise UserError(refusal.cause, refusal.remedy)


async def _call(
    origin: str, path: str, *, trust: ssl.SSLContext | bool, body: bytes | None = None
) -> tuple[int, bytes]:
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, auto_decompress=False) as session,
            session.request(
                "GET" if body is None else "POST",
                origin + path,
                data=body,
                headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
                ssl=trust,
                server_hostname=CLOUD_NAME,
                allow_redirects=False,
            ) as response,
        ):
            answer = b""
            async for piece in response.content.iter_any():
                answer += piece
                if len(answer) > MAX_REPLY_BYTES:
                    raise _not_cloudcore(origin, response.status)
            return response.status, answer
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        raise _explain(origin, error) from None


def _explain(origin: str, error: Exception) -> UserError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return UserError(
            f"the server at {origin} has no certificate from the token's CA, so the token was not sent",
            "reach cloudcore directly, or have the proxy in front of it pass TLS through",
        )
    if isinstance(error, aiohttp.ClientSSLError):
        return UserError(f"the server at {origin} does not speak cloudcore's HTTPS", _CHECK_ADDRESS)
    if isinstance(error, aiohttp.InvalidURL | UnicodeError):
        return UserError(f"{origin} does not name a host", _CHECK_ADDRESS)
    if isinstance(error, TimeoutError):
        reason = "no answer in time"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        reason = "the host name is not known"
    elif isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno)
    else:
        reason = "the connection broke off"
    return UserError(
        f"cannot reach {origin}: {reason}", "check the address and that `cloudcore run` is up, then try again"
    )


def _not_cloudcore(origin: str, status: int) -> UserError:
    return UserError(
        f"the server at {origin} does not answer as cloudcore does (HTTP {status})", _CHECK_ADDRESS
    )
