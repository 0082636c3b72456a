"""`cloudcore wait`."""

import asyncio
import json
import logging
import sys
from typing import Annotated

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from cloudcore.cli.pin import ObjectNamespace, split_target
from kubetether.durations import parse_duration
from kubetether.output import Output, OutputFlag


def wait(
    target: Annotated[
        str,
        typer.Argument(
            metavar="KIND/NAME",
            help="A SyncPolicy, ClusterSyncPolicy, ImagePrePullJob, Pipeline, EdgeMachine, EdgeApp or EdgeRollout.",
        ),
    ],
    timeout: Annotated[
        str, typer.Option("--timeout", metavar="DURATION", help="How long to wait, such as 90s or 2h.")
    ] = "10m",
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Wait until a policy's objects are on its nodes, or a job, pipeline, machine, app or rollout has finished.

    Exits with 0 on success, 3 on failure, 4 on timeout, and 5 if the object was deleted.

    Example:
      cloudcore wait syncpolicy/tills -n shop --timeout 5m
    """
    kind_ref, name = split_target(target, namespace)
    timeout_seconds = parse_duration(timeout, "--timeout").total_seconds()

    from cloudcore.cli.views.progress_bar import ProgressBar
    from cloudcore.cli.views.wait import Waiter
    from cloudcore.kube import informer
    from cloudcore.kube.api import connect
    from cloudcore.summaries.wait_status import WaitState, WaitStatus

    informer.logger.setLevel(logging.CRITICAL)  # the progress bar shows the same errors
    bar = ProgressBar(target, sys.stderr if output is Output.json else sys.stdout)

    async def work() -> WaitStatus:
        async with connect(kubeconfig) as api:
            waiting = Waiter(api, system_namespace, bar.show)
            return await waiting.run(kind_ref, namespace or api.namespace, name, timeout_seconds)

    try:
        progress = asyncio.run(work())
    finally:
        bar.erase()
    if output is Output.json:
        print(json.dumps(progress.as_json(), indent=2))
    else:
        bar.show(progress)
    raise typer.Exit(
        {WaitState.DONE: 0, WaitState.FAILED: 3, WaitState.TIMED_OUT: 4, WaitState.DELETED: 5}[progress.state]
    )
