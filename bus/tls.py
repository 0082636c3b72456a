"""TLS 1.3: the contexts that both programs use, and the cipher that runs a session in memory."""

import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kubetether.files import read_text
from kubetether.network_errors import describe_tls_error
from proto.errors import ProtocolError
from proto.limits import MIB
from proto.names import CLOUD_NAME

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` has no name for
_RECORD_BYTES = 16 * 1024
_SEALED_RECORD_BYTES = _RECORD_BYTES + 22  # a read that ends within a record costs an exception
_MAX_PEM_BYTES = 4 * MIB


class Credentials(NamedTuple):
    """All PEM: the CAs to trust, our certificate and its key."""

    bundle: bytes
    certificate: bytes
    key: bytes

    def __repr__(self) -> str:
        return "Credentials(...)"


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """OpenSSL loads keys only from a path. A memory file keeps them off the disk, which may be read-only."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("key"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name


def load_certificate(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    with _as_file(certificate + b"\n" + key) as path:
        context.load_cert_chain(path, password="")  # or OpenSSL would ask at the terminal


def ignore_dates(context: ssl.SSLContext) -> None:
    """Turns off the check of certificate dates.

    A device may boot in 1970, so the edge never trusts its clock.
    """
    context.verify_flags |= _NO_CHECK_TIME


def read_pem(path: Path, what: str) -> bytes:
    """Bundles often carry comments that are not ASCII, which `ssl` refuses."""
    return read_text(path, what, _MAX_PEM_BYTES).encode("ascii", "ignore")


def accept_private_cas(context: ssl.SSLContext) -> None:
    """Accepts a user's CA as kubectl and containerd do, on any version of Python.

    Python 3.13 refuses a CA without a key usage extension, which is what `openssl req -x509` makes. Earlier
    versions refuse an intermediate CA that is trusted without its root.
    """
    # As a plain int: `~` on the enum also clears the flags that it has no name for, such as _NO_CHECK_TIME.
    context.verify_flags &= ~int(ssl.VERIFY_X509_STRICT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


def third_party_context(authorities: bytes = b"") -> ssl.SSLContext:
    """For a server that is not ours. Trust these CAs, or else the system's, and check dates."""
    context = ssl.create_default_context(cadata=authorities.decode("ascii", "ignore") or None)
    accept_private_cas(context)
    return context


def client_context(bundle: bytes, credentials: Credentials | None = None) -> ssl.SSLContext:
    """Trusts only the CAs in the bundle, and ignores certificate dates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=bundle.decode())
    ignore_dates(context)
    if credentials:
        load_certificate(context, credentials.certificate, credentials.key)
    return context


def server_context(credentials: Credentials, *, mutual: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(context, credentials.certificate, credentials.key)
    if mutual:
        context.load_verify_locations(cadata=credentials.bundle.decode())
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def session_context(credentials: Credentials, *, cloud: bool) -> ssl.SSLContext:
    """The context for the end-to-end session."""
    if cloud:
        context = server_context(credentials, mutual=True)
        context.num_tickets = 0  # every session proves its key afresh, so tickets would be wasted bytes
    else:
        context = client_context(credentials.bundle, credentials)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_ecdh_curve("prime256v1")  # halves the cost of a handshake
    return context


class TlsCipher:
    """One end of a session: `proto.transport.session.Cipher` over `ssl.MemoryBIO`.

    A BIO keeps its largest buffer for ever, so data passes through a record at a time.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        cloud = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_side=cloud, server_hostname=None if cloud else CLOUD_NAME
        )

    def handshake(self, flight: bytes) -> bytes:
        self._incoming.write(flight)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise ProtocolError(describe_tls_error(error)) from error
        return self._outgoing.read()

    def alert(self) -> bytes:
        return self._outgoing.read()

    def peer_certificate(self) -> bytes:
        return self._tls.getpeercert(binary_form=True) or b""

    def encrypt(self, plain: bytes) -> bytes:
        records = []
        try:
            if 0 < len(plain) <= _RECORD_BYTES:
                self._tls.write(plain)
                return self._outgoing.read()
            view = memoryview(plain)
            for start in range(0, len(plain), _RECORD_BYTES):
                self._tls.write(view[start : start + _RECORD_BYTES])
                records.append(self._outgoing.read())
        except ssl.SSLError as error:
            raise ProtocolError(describe_tls_error(error)) from error
        return b"".join(records)

    def decrypt(self, records: bytes) -> bytes:
        plain = []
        view = memoryview(records)
        for start in range(0, len(records) or 1, _SEALED_RECORD_BYTES):
            self._incoming.write(view[start : start + _SEALED_RECORD_BYTES])
            try:
                while self._incoming.pending and (part := self._tls.read(_RECORD_BYTES)):
                    plain.append(part)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise ProtocolError(describe_tls_error(error)) from error
        return b"".join(plain)
