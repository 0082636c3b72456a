"""The three kinds of certificate that exist: the CA's, cloudcore's and a node's. All keys are P-256."""

import hashlib
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from bus.tls import Credentials
from proto.names import CLOUD_NAME, node_id

_CA_LIFETIME = timedelta(days=30 * 365)
_CLOUD_LIFETIME = timedelta(days=2 * 365)
_NODE_LIFETIME = timedelta(days=365)
# A broker whose clock is behind ours must still accept a new certificate.
_BACKDATING = timedelta(hours=1)


@dataclass(frozen=True)
class Authority:
    """The CA that signs, and the bundle of all CAs that are trusted, which includes it."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey = field(repr=False)
    bundle: bytes

    @classmethod
    def generate(cls) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        # Two CAs in one bundle must not share a name.
        name = _name(f"kubetether CA {key_fingerprint(key.public_key())[:8]}")
        certificate = (
            _draft(name, key.public_key(), _CA_LIFETIME, is_ca=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate, key, certificate.public_bytes(Encoding.PEM))

    @property
    def pin(self) -> str:
        return key_fingerprint(self.certificate.public_key())

    def issue_cloud(self, common_name: str, hosts: Iterable[str] = ()) -> Credentials:
        key = ec.generate_private_key(ec.SECP256R1())
        names = [_alternative_name(host) for host in dict.fromkeys([CLOUD_NAME, *hosts])]
        draft = _draft(_name(common_name), key.public_key(), _CLOUD_LIFETIME).add_extension(
            x509.SubjectAlternativeName(names), critical=False
        )
        certificate = self._sign(draft, ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH)
        return Credentials(bundle=self.bundle, certificate=certificate, key=key_pem(key))

    def issue_node(self, node: str, key: ec.EllipticCurvePublicKey) -> bytes:
        return self._sign(_draft(_name(node_id(node)), key, _NODE_LIFETIME), ExtendedKeyUsageOID.CLIENT_AUTH)

    def _sign(self, draft: x509.CertificateBuilder, *uses: x509.ObjectIdentifier) -> bytes:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            draft.issuer_name(self.certificate.subject)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )


def fingerprint(certificate_der: bytes) -> str:
    """What a Node's annotation holds. It names the key, so it outlasts any one certificate."""
    return key_fingerprint(x509.load_der_x509_certificate(certificate_der).public_key())


def key_fingerprint(key: CertificatePublicKeyTypes) -> str:
    info = key.public_bytes(Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(info).hexdigest()


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta, *, is_ca: bool = False
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
