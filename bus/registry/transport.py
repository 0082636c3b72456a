"""The HTTP transport for every request of a pull.

It decides which hosts may be reached over plain HTTP, follows redirects so that a credential goes only to the
origin that it was meant for, and turns network errors into `ImageError`. An error names a host and never a
URL, whose query may be a signature.
"""

import contextlib
import datetime
import ipaddress
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Self

import aiohttp
from yarl import URL

from bus.proxy import Proxy, proxy_for
from bus.registry.destinations import DestinationGuard
from bus.registry.errors import ImageError
from bus.tls import third_party_context
from kubetether import __version__
from kubetether.logs import printable
from kubetether.network_errors import describe_network_error, describe_tls_error
from kubetether.threads import on_thread

STALL_SECONDS = 60.0

_CONNECT_SECONDS = 30.0
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_CERTIFICATE_DATE_CODES = (9, 10)  # OpenSSL's "not yet valid" and "has expired"


class TransientImageError(ImageError):
    """An error that may be transient, so a retry is worthwhile."""


class TlsFailed(TransientImageError):
    """The server may speak only plain HTTP."""


class RegistryTransport:
    """Serves one pull. The first request must go to the registry."""

    def __init__(self, plain_http: frozenset[str], proxy: str | None = None, ca: bytes = b"") -> None:
        """`ca` has certificates to trust besides the system's."""
        self._ca = ca
        self._chosen_proxy = proxy
        self._plain_http = plain_http
        self._tls: ssl.SSLContext | None = None

    async def __aenter__(self) -> Self:
        self._guard = DestinationGuard()
        self._direct = _new_session(aiohttp.TCPConnector(resolver=self._guard))
        self._proxied = _new_session(aiohttp.TCPConnector())  # it dials only the proxy, which may be local
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._direct.close()
        await self._proxied.close()

    def allows_plain_http(self, url: URL) -> bool:
        host = url.host or ""
        if {_address(url), f"{url.host_subcomponent}:{url.port}"} & self._plain_http:
            return True
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @contextlib.asynccontextmanager
    async def request(
        self, url: URL, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A GET, or with `form` a POST. The form and the Authorization header stay with `url`'s origin."""
        first = url
        for _ in range(_MAX_REDIRECTS + 1):
            if not same_origin(url, first):
                if form:
                    raise ImageError(f"{_address(first)} redirects the login to another server")
                headers = {name: value for name, value in headers.items() if name != "Authorization"}
            async with await self._send(url, headers, form) as response:
                if response.status not in _REDIRECTS:
                    yield response
                    return
                url = url.join(parse_url(response.headers.get("Location", ""), f"{_address(url)}'s redirect"))
        raise ImageError(f"{_address(first)} redirects more than {_MAX_REDIRECTS} times")

    async def _send(
        self, url: URL, headers: Mapping[str, str], form: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        if url.scheme not in ("http", "https") or not url.host:
            raise ImageError("the registry points to an address that is not HTTP or HTTPS")
        if url.scheme == "http" and not self.allows_plain_http(url):
            raise ImageError(
                f"the registry points to {_address(url)} over plain HTTP, "
                "which is only for loopback and listed registries"
            )
        if url.scheme == "https" and self._tls is None:
            # Read for each pull, so that a CA added to the system counts without a restart.
            self._tls = await on_thread(_tls_context, self._ca)
        proxy = proxy_for(url.raw_host or "", url.port or 0, self._chosen_proxy)
        await self._guard.check(url.raw_host or "", proxy)
        if proxy and proxy.authorization and url.scheme == "http":  # there is no CONNECT to carry it
            headers = {**headers, "Proxy-Authorization": proxy.authorization}
        with _translate_errors(url, proxy):
            response = await (self._proxied if proxy else self._direct).request(
                "POST" if form else "GET",
                url,
                headers=headers,
                data=form,
                allow_redirects=False,
                ssl=self._tls or True,
                **(proxy.aiohttp_options() if proxy else {}),
            )
        if proxy and response.status == 407:
            response.close()
            raise _proxy_error(proxy, url, response.status)
        return response


def _tls_context(ca: bytes) -> ssl.SSLContext:
    context = third_party_context()
    if ca:
        context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
    return context


def _new_session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        headers={"User-Agent": f"kubetether/{__version__}", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=STALL_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


def parse_url(text: str, what: str) -> URL:
    """Does not normalise the URL, since a signature covers its exact text."""
    with contextlib.suppress(ValueError):
        url = URL(text, encoded=True)
        if text and text.isascii() and text.isprintable() and url.port != 0 and "@" not in url.raw_authority:
            return url
    raise ImageError(f"{what} is not a usable address")


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


async def read_some(response: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    with _translate_errors(response.url):
        return await response.content.read(limit_bytes)


async def read_all(response: aiohttp.ClientResponse, limit_bytes: int, what: str) -> bytes:
    body = bytearray()
    while chunk := await read_some(response, 1 << 16):
        body += chunk
        if len(body) > limit_bytes:
            raise ImageError(f"{what} is larger than {limit_bytes:,} bytes")
    return bytes(body)


def _address(url: URL) -> str:
    return printable(url.host_port_subcomponent or "")


def _proxy_error(proxy: Proxy, url: URL, status: int) -> ImageError:
    return (TransientImageError if status >= 500 else ImageError)(
        proxy.describe_status(status, _address(url))
    )


@contextlib.contextmanager
def _translate_errors(url: URL, proxy: Proxy | None = None) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientHttpProxyError as error:
        assert proxy
        raise _proxy_error(proxy, url, error.status) from None
    except aiohttp.ClientConnectorCertificateError as error:
        fault = error.certificate_error
        cause = f"the certificate of {_address(url)} is refused: {getattr(fault, 'verify_message', fault)}"
        if getattr(fault, "verify_code", 0) in _CERTIFICATE_DATE_CODES:
            now = datetime.datetime.now(datetime.UTC)
            cause += f"; this machine's clock says {now:%Y-%m-%d %H:%M} UTC, and may be wrong"
        raise ImageError(cause) from None
    except aiohttp.ClientSSLError as error:
        raise TlsFailed(
            f"cannot speak TLS with {_address(url)} ({describe_tls_error(error.os_error)}); "
            "a registry that uses plain HTTP must be listed as such"
        ) from None
    except aiohttp.ClientConnectorError as error:
        whom = f"the proxy {proxy}" if proxy and (error.host, error.port) == proxy[:2] else _address(url)
        raise TransientImageError(f"cannot reach {whom}: {describe_network_error(error)}") from None
    except aiohttp.ConnectionTimeoutError:
        raise TransientImageError(
            f"cannot reach {_address(url)}: no answer in {_CONNECT_SECONDS:g} s"
        ) from None
    except TimeoutError:
        raise TransientImageError(f"{_address(url)} sent nothing for {STALL_SECONDS:g} s") from None
    except aiohttp.ClientResponseError:
        raise TransientImageError(f"the answer of {_address(url)} is not HTTP") from None
    except ValueError:
        raise ImageError(f"{_address(url)} is not a usable address") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        raise TransientImageError(f"the connection to {_address(url)} was cut") from None
