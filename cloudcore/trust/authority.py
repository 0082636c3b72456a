"""The CA's home in the cluster. It is made once and never replaced: every device has it pinned."""

from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from cloudcore.kube.api import Api, ApiError
from cloudcore.kube.resources import NAMESPACES, NODES, SECRETS
from cloudcore.nodes.marks import KEY_ANNOTATION
from cloudcore.trust.certificates import Authority, fingerprint, key_pem
from cloudcore.trust.records import make_record, read_record
from kubetether.errors import UserError

__all__ = ["CA_SECRET", "Authority", "fingerprint", "install_authority", "load_authority"]

CA_SECRET = "kubetether-ca"
_CA_SECRET_TYPE = "kubetether.io/authority"
_NODES_PER_PAGE = 200


async def load_authority(api: Api, namespace: str) -> Authority:
    secret = await api.find(SECRETS.path(namespace, CA_SECRET))
    if secret is None:
        raise UserError(
            f"the cluster has no CA (Secret {namespace}/{CA_SECRET})",
            "run `cloudcore install`, or give the --system-namespace that it was run with",
        )
    return _parse(secret)


async def install_authority(api: Api, namespace: str) -> list[str]:
    """Make the namespace and the CA unless they are there. Returns lines to print."""
    # Nodes are read first: had a rival install and a join both just happened, we would see its CA too.
    joined = await _any_joined_node(api)
    if secret := await api.find(SECRETS.path(namespace, CA_SECRET)):
        _parse(secret)
        return [f"namespace {namespace} kept", f"CA {namespace}/{CA_SECRET} kept"]
    if joined:
        raise UserError(
            f"the CA (Secret {namespace}/{CA_SECRET}) is missing, "
            f"and a new one would strand the nodes that have joined, such as {joined}",
            "check --system-namespace, restore the Secret from a backup, "
            "or delete those Nodes and join each device again in an empty folder",
        )
    authority = Authority.generate()
    fields = {
        "ca.crt": authority.certificate.public_bytes(Encoding.PEM),
        "ca.key": key_pem(authority.key),
        "bundle.crt": authority.bundle,
    }
    home = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
    made_home = await _create(api, NAMESPACES.path(), home)
    made_ca = await _create(api, SECRETS.path(namespace), make_record(CA_SECRET, _CA_SECRET_TYPE, fields))
    return [f"namespace {namespace} {made_home}", f"CA {namespace}/{CA_SECRET} {made_ca}"]


async def _create(api: Api, path: str, body: dict[str, Any]) -> str:
    try:
        await api.create(path, body)
    except ApiError as error:
        if error.status != 409:
            raise
        return "kept"
    return "created"


async def _any_joined_node(api: Api) -> str | None:
    params = {"limit": str(_NODES_PER_PAGE)}
    while True:
        page = await api.get(NODES.path(), **params)
        for node in page["items"]:
            if KEY_ANNOTATION in node["metadata"].get("annotations", {}):
                return str(node["metadata"]["name"])
        if not page["metadata"].get("continue"):
            return None
        params["continue"] = page["metadata"]["continue"]


def _parse(secret: dict[str, Any]) -> Authority:
    def damaged(how: str) -> UserError:
        where = f"{secret['metadata']['namespace']}/{CA_SECRET}"
        return UserError(f"the CA (Secret {where}) is damaged: {how}", "restore the Secret from a backup")

    fields = read_record(secret)
    try:
        certificate = x509.load_pem_x509_certificate(fields["ca.crt"])
        key = load_pem_private_key(fields["ca.key"], password=None)
        trusted = x509.load_pem_x509_certificates(fields["bundle.crt"])
    except KeyError as error:
        raise damaged(f"it has no {error}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise damaged("ca.crt, ca.key or bundle.crt is not readable PEM") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
        raise damaged("ca.key is not the elliptic-curve key of ca.crt")
    if certificate not in trusted:
        raise damaged("bundle.crt does not hold ca.crt")
    # Encoded afresh, since the bundle is public and a hand may have pasted a key beside it.
    return Authority(certificate, key, b"".join(ca.public_bytes(Encoding.PEM) for ca in trusted))
