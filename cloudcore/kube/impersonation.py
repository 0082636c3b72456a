"""Kubernetes' impersonation headers, for a kubeconfig's `as` fields and for calls made as a node."""

from collections.abc import Awaitable, Callable
from urllib.parse import quote

from cloudcore.kube.errors import ApiError
from proto.json_struct import Json

Impersonation = dict[str, list[str]]  # the values of each header

# Takes a node's name, and returns whether its impersonation may be allowed now. Raises ApiError.
Grant = Callable[[str], Awaitable[bool]]

NODES_GROUP = "system:nodes"

_HEADER_NAME_PUNCTUATION = "!#$&'*+-.^_`|~"


def node_user(name: str) -> str:
    return f"system:node:{name}"


def impersonate_node(name: str) -> Impersonation:
    return {"Impersonate-User": [node_user(name)], "Impersonate-Group": [NODES_GROUP]}


def refuses_node(error: ApiError) -> bool:
    """Whether the server refused to let the caller be the node, as opposed to refusing the node."""
    return error.status == 403 and 'cannot impersonate resource "users"' in error.message


def kubeconfig_impersonation(user: Json) -> Impersonation:
    """Raises ValueError with a phrase that follows "the kubeconfig has"."""
    if not user.get("as"):
        for field in ("as-uid", "as-groups", "as-user-extra"):
            if user.get(field):
                raise ValueError(f"{field} without `as`")
        return {}
    headers = {
        "Impersonate-User": [user["as"]],
        "Impersonate-Uid": [user["as-uid"]] if user.get("as-uid") else [],
        "Impersonate-Group": user.get("as-groups"),
    }
    for key, values in user.get("as-user-extra", {}).items():
        headers[f"Impersonate-Extra-{quote(str(key), safe=_HEADER_NAME_PUNCTUATION)}"] = values
    impersonation = {name: [value or "" for value in values] for name, values in headers.items() if values}
    if not all(value.isprintable() for values in impersonation.values() for value in values):
        raise ValueError("a line break or control character in one of its `as` fields")
    return impersonation
