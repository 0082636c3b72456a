"""Whether the admission policies of `cloudcore install` are in force."""

from cloudcore.checks.result import Finding, Result, some_of
from cloudcore.checks.survey import Survey
from cloudcore.install.admission import load_admission_policies
from cloudcore.kube.discovery import served_kinds

_PURPOSE = "The policies limit who may send a Secret to a device, and what cloudcore's own account may write."


async def check(survey: Survey, result: Result) -> None:
    manifests = load_admission_policies(survey.system_namespace)
    kinds = await served_kinds(survey.api, manifests[0]["apiVersion"])
    served = {kind.resource.kind: kind.resource for kind in kinds}
    if any(manifest["kind"] not in served for manifest in manifests):
        message = f"This cluster has no ValidatingAdmissionPolicy, so kubetether's are missing. {_PURPOSE}"
        result.findings.append(Finding(message, "Upgrade to Kubernetes 1.30, and run `cloudcore install`."))
        return
    missing, changed = [], []
    for manifest in manifests:
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        found = await survey.api.find(served[kind].path(name=name))
        if found is None:
            missing.append(f"{kind}/{name}")
        elif not _has_all_of(found["spec"], manifest["spec"]):
            changed.append(f"{kind}/{name}")
    # Some policies name the system namespace, so under a mistyped one they would all seem changed.
    if len(missing) < len(manifests) and await survey.lacks_namespace(survey.system_namespace):
        message = (
            f"There is no namespace {survey.system_namespace}, though kubetether's policies are installed."
        )
        result.findings.append(Finding(message, "Name cloudcore's namespace with --system-namespace."))
        return
    for state, names in (("Missing", missing), ("Not as this version installs it", changed)):
        if names:
            message = f"{state}: {some_of(names, 2)}. {_PURPOSE}"
            result.findings.append(Finding(message, "Run `cloudcore install`.", names))
    if not result.findings:
        result.summary = "The admission policies are installed."


def _has_all_of(found: object, wanted: object) -> bool:
    """Whether `found` equals `wanted`, but for the fields that the server adds as defaults."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return all(_has_all_of(found.get(key), value) for key, value in wanted.items())
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_has_all_of, found, wanted))
    return found == wanted
