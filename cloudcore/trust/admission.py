"""Whether a device may join, and the Node that it becomes.

Creating the Node is the one step that claims a name, so the API server settles every race. Nothing else
is written, which makes a join safe to repeat.
"""

from datetime import UTC, datetime
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from cloudcore.kube.api import Api, ApiError
from cloudcore.kube.resources import NODES
from cloudcore.nodes.marks import EDGE_LABEL, KEY_ANNOTATION, NO_KUBELET_TAINT
from cloudcore.trust.certificates import Authority, key_fingerprint
from cloudcore.trust.tokens import token_expiry
from kubetether.errors import UserError
from proto.join import JoinRequest
from proto.names import is_node_name, node_id
from proto.token import Token

_MAX_LABEL_LENGTH = 63
_NEW_TOKEN = "make a new one with `cloudcore token`"


class Refused(UserError):
    def __init__(self, status: int, code: str, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status
        self.code = code


def bad_request(cause: str) -> Refused:
    return Refused(400, "BadRequest", cause, "join with `edgecore join`")


async def admit(api: Api, authority: Authority, namespace: str, request: JoinRequest) -> bytes:
    """Register the device and return its certificate, or raise Refused."""
    await _check_token(api, namespace, request.token)
    if not is_node_name(request.node):
        raise bad_request("the name is not a valid Node name")
    key = _proven_key(request.csr)
    await _claim_name(api, request, key_fingerprint(key))
    return authority.issue_node(request.node, key)


async def _check_token(api: Api, namespace: str, text: str) -> None:
    try:
        token = Token.parse(text)
    except ValueError as error:
        raise Refused(401, "TokenUnknown", f"the token is not valid: {error}", _NEW_TOKEN) from None
    expires = await token_expiry(api, namespace, token)
    if expires is None:
        raise Refused(401, "TokenUnknown", "the token is mistyped, deleted or long expired", _NEW_TOKEN)
    if expires <= datetime.now(UTC):
        raise Refused(401, "TokenExpired", f"the token expired at {expires:%Y-%m-%d %H:%M} UTC", _NEW_TOKEN)


def _proven_key(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        csr = x509.load_pem_x509_csr(pem.encode())
        key, signed = csr.public_key(), csr.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise bad_request("the certificate request is not readable") from None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise bad_request("the key is not a P-256 key")
    if not signed:
        raise bad_request("the certificate request is not signed by its own key")
    return key


async def _claim_name(api: Api, request: JoinRequest, fingerprint: str) -> None:
    name = request.node
    try:
        await api.create(NODES.path(), _node(request, fingerprint))
        return
    except ApiError as error:
        if error.status != 409:
            raise
    node = await api.find(NODES.path(name=name))
    if node is None or node["metadata"].get("deletionTimestamp"):
        raise Refused(503, "Unavailable", f"Node {name} is being deleted", "try again once it is gone")
    holder = node["metadata"].get("annotations", {}).get(KEY_ANNOTATION)
    if holder is None:
        cause = f"the name {name} is taken by a Node that did not join through kubetether"
        raise Refused(409, "NameTaken", cause, "choose another with --node")
    if holder != fingerprint:
        remedy = f"choose another with --node or, to replace that device, run `kubectl delete node {name}`"
        raise Refused(409, "NameTaken", f"the name {name} is taken by a device with another key", remedy)


def _node(request: JoinRequest, fingerprint: str) -> dict[str, Any]:
    name = request.node
    labels = {
        EDGE_LABEL: "",
        "kubernetes.io/hostname": name if len(name) <= _MAX_LABEL_LENGTH else node_id(name),
        "kubernetes.io/os": request.os,
        "kubernetes.io/arch": request.arch,
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": {KEY_ANNOTATION: fingerprint}},
        "spec": {"taints": [NO_KUBELET_TAINT]},
    }
