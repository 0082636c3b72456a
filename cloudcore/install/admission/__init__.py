"""Our admission policies and their bindings: every YAML file in this folder.

Only the API server knows who writes an object, so it must check the author's rights.
`$(SYSTEM_NAMESPACE)` in a file stands for cloudcore's namespace.
"""

from importlib.resources import files

import yaml

from cloudcore.kube.api import Api
from cloudcore.kube.discovery import served_kinds
from proto.json_struct import Json

_API_VERSION = "admissionregistration.k8s.io/v1"
_UNSUPPORTED = (
    "Admission policies: skipped, as this cluster has no ValidatingAdmissionPolicy (Kubernetes 1.30 has). "
    "Whoever may write an ObjectSync, a sync policy, an ImagePrePullJob, an EdgeApp or an EdgeRollout "
    "can send Secrets to a node, a policy's author can hand it a status, "
    "and a rollout's author can have pods replaced and DaemonSets rolled back. "
    "Nothing but RBAC limits the Helm chart's account: "
    "unless watchNamespaces is set, it is as good as cluster-admin."
)


def load_admission_policies(system_namespace: str) -> list[Json]:
    found = sorted(files(__name__).iterdir(), key=lambda file: file.name)
    texts = [file.read_text("utf-8") for file in found if file.name.endswith(".yaml")]
    texts = [text.replace("$(SYSTEM_NAMESPACE)", system_namespace) for text in texts]
    return [manifest for text in texts for manifest in yaml.safe_load_all(text)]


async def install_admission_policies(api: Api, system_namespace: str) -> list[str]:
    """Returns the lines to print."""
    served = {kind.resource.kind: kind.resource for kind in await served_kinds(api, _API_VERSION)}
    manifests = load_admission_policies(system_namespace)
    if any(manifest["kind"] not in served for manifest in manifests):
        return [_UNSUPPORTED]
    lines = []
    for manifest in manifests:
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        path = served[kind].path(name=name)
        found = await api.find(path)
        applied = await api.patch(path, manifest, "apply")
        outcome = "created" if not found else "unchanged" if found["spec"] == applied["spec"] else "upgraded"
        lines.append(f"{kind} {name}: {outcome}")
    return lines
