"""Whether cloudcore's account has the rights that it needs, and whether it may impersonate too much."""

from collections import defaultdict
from collections.abc import AsyncIterator

from cloudcore.checks.account import NO_ACCOUNT, Account, Right, ServedNamespaces, find_account
from cloudcore.checks.needed_rights import (
    app_rights,
    basic_rights,
    daemon_set_rights,
    kubelet_rights,
    local_read_rights,
    rights_in,
    signer_rights,
)
from cloudcore.checks.result import Finding, Result, some_of
from cloudcore.checks.survey import Survey, full_name
from cloudcore.controllers.pods.impersonation_role import ROLE_NAME
from cloudcore.kube.api import Api
from cloudcore.kube.discovery import ServedKind, match_kind, served_kinds
from cloudcore.kube.errors import ApiError
from cloudcore.kube.impersonation import NODES_GROUP, node_user
from cloudcore.kube.resources import (
    CLUSTER_ROLES,
    CLUSTER_SYNC_POLICIES,
    DAEMON_SETS,
    EDGE_APPS,
    EDGE_ROLLOUTS,
    SYNC_POLICIES,
    Resource,
)
from cloudcore.summaries.wait_status import plural
from proto.json_struct import Json
from proto.work.rights import API_ANNOTATION, LOCAL_API, local_account

_RESOURCES_SHOWN = 10
_TOO_WIDE = {
    Right("impersonate", "users"): "any user",
    Right("impersonate", "serviceaccounts"): "any ServiceAccount",
    Right("impersonate", "groups", name="system:masters"): "the group system:masters",
}


async def check(survey: Survey, result: Result) -> None:
    api = survey.api
    if (account := await find_account(survey)) is None:
        result.skip(NO_ACCOUNT)
        return
    watched = account.watch_namespaces
    await _note_wide_reading(api, account, result)
    if absent := [name for name in sorted(watched) if await survey.lacks_namespace(name)]:
        remedy = (
            "Correct the name in --watch-namespace or the chart's watchNamespaces, or create the namespace."
        )
        result.findings.append(Finding(f"There is no namespace {' or '.join(absent)}.", remedy, absent))
        return

    async def require(rights: list[Right], purpose: str, remedy: str) -> None:
        if lacking := await account.lacks(api, rights):
            lines = _described(lacking)
            message = f"{account.user} lacks rights that {purpose}: {some_of(lines, _RESOURCES_SHOWN)}."
            result.findings.append(Finding(message, _remedy_for(account, remedy), lines))

    await require(
        basic_rights(survey.system_namespace, watched),
        "cloudcore always needs",
        "Upgrade the Helm chart, or grant them.",
    )
    # The chart can leave out the rights for a feature. They are needed if it is in use, or was meant to be granted.
    unused = []
    if await _serves_kubelets(survey, account):
        await require(
            kubelet_rights(watched), "kubelets need", "Set the chart's pods.enabled, or grant them."
        )
        if await account.lacks(api, local_read_rights(watched)) and (
            pods := await _local_pods(survey, account)
        ):
            await require(
                local_read_rights(watched),
                f"pods with {API_ANNOTATION}: {LOCAL_API} need ({some_of(pods)})",
                "Upgrade the Helm chart, or grant them. Until then, no change of RBAC reaches the devices.",
            )
    else:
        unused.append("kubelets")
    if await _serves_apps(api, account):
        await require(app_rights(watched), "EdgeApps need", "Set the chart's apps.enabled, or grant them.")
    else:
        unused.append("EdgeApps")
    named = await _named_kinds(api, watched)
    rollouts = _rollouts_among(named.get(DAEMON_SETS, []))
    if rollouts or await _has_anywhere(api, account, "patch", str(DAEMON_SETS)):
        await require(
            daemon_set_rights(watched),
            "rollouts of DaemonSets need" + (f" ({some_of(rollouts)})" if rollouts else ""),
            "Set the chart's rollouts.daemonSets and pods.enabled, or grant them.",
        )
    else:
        unused.append("rollouts of DaemonSets")
    if account.signer:
        await require(
            signer_rights(account.signer),
            "--kubelet-signer needs",
            "Set the chart's kubectl.signer and kubectl.selfApprove in place of the flags, or grant them.",
        )
    for resource, users in named.items():
        if users == rollouts and resource == DAEMON_SETS:
            continue
        verbs = "get list watch" if _rollouts_among(users) else "list watch"
        await require(
            rights_in({str(resource): verbs}, watched if resource.namespaced else ()),
            f"are needed by {some_of(users)}",
            f"Add {resource.plural} to the chart's syncedKinds"
            + (", with `clusterScoped: true`." if watched and not resource.namespaced else "."),
        )
    if not result.findings:
        but = f" It has none for {' or '.join(unused)}, which are not in use." if unused else ""
        result.summary = f"{account.user} has the rights that it needs in {_scope(watched)}.{but}"


async def _note_wide_reading(api: Api, account: Account, result: Result) -> None:
    reads = rights_in({"secrets": "get list watch"})
    if await account.lacks(api, reads) != reads:
        message = f"{account.user} may read every Secret in the cluster, so treat it as cluster-admin."
        remedy = "Confine it with the chart's watchNamespaces, or with --watch-namespace and a RoleBinding in each."
        result.notes.append(Finding(message, remedy))


def _remedy_for(account: Account, remedy: str) -> str:
    """A right may only seem to be missing, because the check asked in the wrong namespaces."""
    deployed = account.deployed_namespaces
    if deployed is not None and deployed != account.watch_namespaces:
        return f"Leave out --watch-namespace: cloudcore's Deployment watches {_scope(deployed)}."
    if deployed is None and not account.watch_namespaces:
        return f"If cloudcore runs with --watch-namespace, give that flag here too. Otherwise: {remedy}"
    return remedy


def _scope(watched: frozenset[str]) -> str:
    if not watched:
        return "every namespace"
    return f"the namespace{'s' * (len(watched) > 1)} {', '.join(sorted(watched))}"


async def check_impersonation(survey: Survey, result: Result) -> None:
    api = survey.api
    if (account := await find_account(survey)) is None:
        result.skip(NO_ACCOUNT)
        return
    denied = await account.lacks(api, _TOO_WIDE)
    if allowed := [whom for right, whom in _TOO_WIDE.items() if right not in denied]:
        message = (
            f"{account.user} may impersonate {' and '.join(allowed)}, so it is as good as cluster-admin."
        )
        remedy = "Upgrade the Helm chart, whose account may impersonate only edge nodes, or set its watchNamespaces."
        result.findings.append(Finding(message, remedy))
    if not account.watch_namespaces and await _serves_kubelets(survey, account):
        await _check_node_impersonation(survey, account, result)
    if not result.findings:
        result.summary = (
            f"{account.user} may not impersonate everyone, and lacks no impersonation that it needs."
        )


async def _check_node_impersonation(survey: Survey, account: Account, result: Result) -> None:
    api = survey.api
    remedy = (
        "Check that cloudcore is running, and that the chart's pods.nodeNames is empty or lists these nodes. "
        "Where the cluster forbids impersonation, as GKE Autopilot does, set watchNamespaces."
    )
    users = {
        Right("impersonate", "users", name=node_user(node.name)): node.name
        for node in await survey.edges()
        if node.has_kubelet
    }
    if names := [users[right] for right in await account.lacks(api, users)]:
        message = (
            f"{account.user} may not impersonate {plural(len(names), 'node')} with a kubelet ({some_of(names)}), "
            "so the pods there get no status and no tokens."
        )
        result.findings.append(Finding(message, remedy, names))
    needed = [Right("impersonate", "groups", name=NODES_GROUP)]
    if await api.find(CLUSTER_ROLES.path(name=ROLE_NAME)):
        needed += rights_in({str(CLUSTER_ROLES): "get patch escalate"}, name=ROLE_NAME)
    if lines := _described(await account.lacks(api, needed)):
        message = f"{account.user} lacks rights that it needs to impersonate nodes: {', '.join(lines)}."
        result.findings.append(Finding(message, remedy, lines))


async def _serves_kubelets(survey: Survey, account: Account) -> bool:
    has_kubelets = any(node.has_kubelet for node in await survey.edges())
    return has_kubelets or await _has_anywhere(survey.api, account, "patch", "pods")


async def _local_pods(survey: Survey, account: Account) -> list[str]:
    """The pods whose reads a device answers."""
    served = ServedNamespaces(survey.system_namespace, account.watch_namespaces)
    pods = survey.pods_on({node.name for node in await survey.edges() if node.has_kubelet})
    return [
        full_name(pod)
        async for pod in pods
        if local_account(pod) and served.includes(pod["metadata"]["namespace"])
    ]


async def _serves_apps(api: Api, account: Account) -> bool:
    if await _has_anywhere(api, account, "create", "deployments.apps"):
        return True
    return bool([app async for app in _served_objects(api, EDGE_APPS, account.watch_namespaces)])


async def _has_anywhere(api: Api, account: Account, verb: str, resource: str) -> bool:
    rights = rights_in({resource: verb}, account.watch_namespaces)
    return await account.lacks(api, rights) != rights


async def _named_kinds(api: Api, watched: frozenset[str]) -> dict[Resource, list[str]]:
    """The policies and rollouts that name each kind. A kind that the cluster lacks is left to their own status."""
    kinds: dict[str, list[ServedKind]] = {}
    policies: dict[Resource, dict[str, None]] = defaultdict(dict)
    for resource in (SYNC_POLICIES, CLUSTER_SYNC_POLICIES, EDGE_ROLLOUTS):
        async for policy in _served_objects(api, resource, watched):
            metadata = policy["metadata"]
            name = f"{resource.kind} {metadata.get('namespace', '')}{'/' * resource.namespaced}{metadata['name']}"
            for entry in policy["spec"]["resources"]:
                if (version := entry["apiVersion"]) not in kinds:
                    kinds[version] = await served_kinds(api, version)
                if (kind := match_kind(kinds[version], entry["kind"])) and kind.watchable:
                    policies[kind.resource][name] = None
    return {resource: list(names) for resource, names in policies.items()}


def _rollouts_among(users: list[str]) -> list[str]:
    return [name for name in users if name.startswith(f"{EDGE_ROLLOUTS.kind} ")]


async def _served_objects(api: Api, resource: Resource, watched: frozenset[str]) -> AsyncIterator[Json]:
    """There are none before `cloudcore install`."""
    try:
        for namespace in sorted(watched) if watched and resource.namespaced else [""]:
            async for found in api.list_all(resource.path(namespace)):
                yield found
    except ApiError as error:
        if not error.gone:
            raise


def _described(rights: list[Right]) -> list[str]:
    """One phrase for each resource and namespace, such as `get+list secrets in shop`."""
    verbs = defaultdict(list)
    for right in rights:
        name = f" named {right.name}" if right.name else ""
        verbs[f"{right.resource}{name}{f' in {right.namespace}' if right.namespace else ''}"].append(
            right.verb
        )
    return [f"{'+'.join(listed)} {target}" for target, listed in verbs.items()]
