"""The Role that lets every user read the ConfigMap in which cloudcore publishes its address."""

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import Resource
from proto.json_struct import Json

ADDRESS_MAP = "kubetether-address"
WATCH_NAMESPACES_KEY = "watchNamespaces"  # absent if all are watched

_READERS = "kubetether-address-readers"
_RBAC = "rbac.authorization.k8s.io"


async def install_address_readers(api: Api, namespace: str) -> str:
    """Creates the Role and its binding unless they exist. Returns a line to print."""
    rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [ADDRESS_MAP], "verbs": ["get"]}
    bodies: dict[str, Json] = {
        "Role": {"rules": [rule]},
        "RoleBinding": {
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": _READERS},
            "subjects": [{"apiGroup": _RBAC, "kind": "Group", "name": "system:authenticated"}],
        },
    }
    outcome = "kept"
    for kind, body in bodies.items():
        resource = Resource(f"{_RBAC}/v1", kind, f"{kind.lower()}s", True)
        head = {"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": _READERS}}
        try:
            await api.create(resource.path(namespace), head | body)
            outcome = "created"
        except ApiError as error:
            if error.status == 403:
                return (
                    f"role {namespace}/{_READERS} skipped: this user may not grant it (the chart has its own)"
                )
            if error.status != 409:
                raise
    return f"role {namespace}/{_READERS} {outcome}"
