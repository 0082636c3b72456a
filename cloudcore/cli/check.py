"""`cloudcore check`."""

import asyncio
from ipaddress import ip_network
from typing import Annotated

import typer

from cloudcore.checks.result import CheckName, Verdict
from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace, WatchNamespaces
from kubetether.errors import UserError
from kubetether.output import Output, OutputFlag

_FINDING_EXIT_CODE = 3


def check(
    fix: Annotated[
        bool,
        typer.Option(
            "--fix",
            help="Keep the DaemonSets that it names off edge Nodes, and delete their pods that never started there. "
            "Their pods on every worker are replaced.",
        ),
    ] = False,
    skip: Annotated[
        list[CheckName] | None,
        typer.Option(metavar="CHECK", help=f"Leave a check out: {', '.join(CheckName)}. Repeat for several."),
    ] = None,
    user: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The user that cloudcore runs as. Default: its Deployment's ServiceAccount."
        ),
    ] = "",
    group: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A group of that user. Repeat for several.")
    ] = None,
    watch_namespace: WatchNamespaces = None,
    cluster_cidr: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CIDR", help="The range of the Nodes' pod CIDRs, if the cluster does not show it."
        ),
    ] = None,
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Find what in this cluster would harm devices, or be harmed by them.

    Exits with 3 on a finding, and with 1 if there is none but a check could not be made.
    Without --fix it changes nothing.

    Example:
      cloudcore check
      cloudcore check --fix
    """
    from cloudcore.checks import daemon_sets
    from cloudcore.checks.pod_cidrs import RangeNotInUse
    from cloudcore.checks.result import Fix, Result
    from cloudcore.checks.runner import run_checks
    from cloudcore.checks.survey import Survey
    from cloudcore.cli.views import check as view
    from cloudcore.kube.api import connect

    if fix and CheckName.DAEMON_SETS in (skip or ()):
        raise typer.BadParameter(
            "--fix changes only DaemonSets and their pods, so drop one of the two", param_hint="--skip"
        )
    if group and not user:
        raise typer.BadParameter("it describes a user, so add --user", param_hint="--group")
    try:
        ranges = tuple(ip_network(part.strip()) for text in cluster_cidr or () for part in text.split(","))
    except ValueError as error:
        raise typer.BadParameter(
            f"{error}, so write it like 10.244.0.0/16", param_hint="--cluster-cidr"
        ) from None
    fixes: list[Fix] = []

    async def work() -> list[Result]:
        async with connect(kubeconfig) as api:
            await api.check()
            watched = frozenset(watch_namespace or ())
            survey = Survey(api, system_namespace, user, tuple(group or ()), watched, ranges)
            if fix:
                async for outcome in daemon_sets.fix(survey):
                    fixes.append(outcome)
                    # At once, so that a later error cannot hide what was changed.
                    view.print_fix(outcome, output)
            return await run_checks(survey, skip or ())

    try:
        results = asyncio.run(work())
    except RangeNotInUse as error:
        raise typer.BadParameter(str(error), param_hint="--cluster-cidr") from None
    view.print_report(results, fixes, output)
    if any(result.findings for result in results):
        raise typer.Exit(_FINDING_EXIT_CODE)
    if unknown := [result.name for result in results if result.verdict is Verdict.UNKNOWN]:
        raise UserError(
            f"some checks could not be made: {', '.join(unknown)}",
            "use a kubeconfig whose user may read more, or leave them out with --skip",
        )
