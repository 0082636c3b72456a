"""`cloudcore rollout`."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from cloudcore.cli.pin import ObjectNamespace, check_namespace, is_name
from kubetether.durations import parse_duration
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.output import Output, OutputFlag

if TYPE_CHECKING:
    from cloudcore.controllers.rollouts.requests import Request
    from cloudcore.kube.api import Api
    from cloudcore.summaries.rollout import Rollout
    from cloudcore.summaries.wait_status import WaitStatus

T = TypeVar("T")

_FAILED_EXIT_CODE = 3
_UNFINISHED_EXIT_CODE = 4

app = typer.Typer(help="Show, pause, resume or undo an EdgeRollout.", rich_markup_mode=None)

RolloutName = Annotated[str, typer.Argument(metavar="NAME", help="The EdgeRollout.")]
AnswerTimeout = Annotated[
    str, typer.Option("--timeout", metavar="DURATION", help="How long to wait for cloudcore's answer.")
]


@app.command()
def status(
    name: RolloutName,
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Show a rollout's phase, revisions, waves and failures. To wait for it, use `cloudcore wait`.

    Exits with 0 if the rollout is complete, 3 if it has failed, and 4 if it has not finished.

    Example:
      cloudcore rollout status tills -n shop
    """
    import msgspec

    from cloudcore.cli.views.rollouts import rollout_progress
    from cloudcore.kube.errors import ApiError
    from cloudcore.summaries.rollout_text import status_lines
    from cloudcore.summaries.wait_status import WaitState, WaitStatus

    async def read(api: Api, rollout: Rollout) -> tuple[Rollout, WaitStatus]:
        try:
            return rollout, await rollout_progress(api, rollout, system_namespace)
        except ApiError as error:
            if error.status != 403:
                raise
            message = f"the status may be about earlier versions of the objects: {error.message}"
            return rollout, WaitStatus(WaitState.WAITING, message)

    rollout, progress = _with_rollout(name, namespace, kubeconfig, read)
    if output is Output.json:
        summary = {"state": progress.state, "message": progress.message, "paused": rollout.manifest.paused}
        print(json.dumps(summary | msgspec.to_builtins(rollout.status), indent=2))
    else:
        _print(status_lines(rollout, progress))
    raise typer.Exit(
        {WaitState.DONE: 0, WaitState.FAILED: _FAILED_EXIT_CODE}.get(progress.state, _UNFINISHED_EXIT_CODE)
    )


@app.command()
def history(
    name: RolloutName,
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List the revisions that a rollout keeps, with what each changed and how it ended.

    Example:
      cloudcore rollout history tills -n shop
    """
    import msgspec

    from cloudcore.summaries.rollout_text import history_lines

    async def read(_api: Api, rollout: Rollout) -> Rollout:
        return rollout

    rollout = _with_rollout(name, namespace, kubeconfig, read)
    if output is Output.json:
        entries = [
            {"changes": [], "message": ""} | msgspec.to_builtins(one) for one in rollout.status.history
        ]
        print(json.dumps({"stableRevision": rollout.status.stable_revision, "history": entries}, indent=2))
    elif rollout.status.history:
        _print(history_lines(rollout.status))
    else:
        print(f"{rollout.title} has no revision yet. `cloudcore rollout status` says why.", file=sys.stderr)


@app.command()
def pause(
    name: RolloutName,
    timeout: AnswerTimeout = "30s",
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Give no further node a new revision until `cloudcore rollout resume`. Safe to repeat.

    Exits with 4 if cloudcore does not confirm in time. The pause is still set.

    Example:
      cloudcore rollout pause tills -n shop
    """
    _ask(name, None, timeout, namespace, output, kubeconfig)


@app.command()
def resume(
    name: RolloutName,
    current: Annotated[
        bool,
        typer.Option("--current", help="After a rollback, keep the DaemonSets' templates as they are now."),
    ] = False,
    timeout: AnswerTimeout = "30s",
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
) -> None:
    """End a pause and retry the failed nodes, or try a revision that was rolled back again.

    Exits with 3 if cloudcore refuses, and with 4 if it does not answer in time.

    Example:
      cloudcore rollout resume tills -n shop
    """
    from cloudcore.controllers.rollouts.requests import Request, Verb

    _ask(
        name, Request(Verb.RESUME_CURRENT if current else Verb.RESUME), timeout, namespace, output, kubeconfig
    )


@app.command()
def undo(
    name: RolloutName,
    to_revision: Annotated[
        int | None,
        typer.Option(
            "--to-revision", metavar="N", min=1, max=999_999_999, help="A revision that `history` lists."
        ),
    ] = None,
    timeout: AnswerTimeout = "30s",
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Roll back the revision in progress. If there is none, take the nodes back to the previous stable one.

    Exits with 3 if cloudcore refuses, and with 4 if it does not answer in time.

    Example:
      cloudcore rollout undo tills -n shop --to-revision 3
    """
    from cloudcore.controllers.rollouts.requests import Request, Verb

    _ask(name, Request(Verb.UNDO, to_revision), timeout, namespace, output, kubeconfig)


def _ask(
    name: str, request: Request | None, timeout: str, namespace: str, output: Output, kubeconfig: Path | None
) -> None:
    """A `request` of None is a pause."""
    timeout_seconds = parse_duration(timeout, "--timeout").total_seconds()

    from cloudcore.cli.views import rollout_requests

    async def ask(api: Api, rollout: Rollout) -> tuple[str, bool | None, str]:
        if request:
            answer = await rollout_requests.send(api, rollout, request, timeout_seconds)
        else:
            answer = await rollout_requests.pause(api, rollout, timeout_seconds)
        if answer:
            return rollout.title, answer.accepted, answer.message
        what = "request" if request else "pause"
        message = f"cloudcore has not answered in {timeout}; the {what} stays set, so check that cloudcore is running"
        return rollout.title, None, message

    title, accepted, message = _with_rollout(name, namespace, kubeconfig, ask)
    if output is Output.json:
        print(json.dumps({"accepted": accepted, "message": message}, indent=2))
    else:
        line = f"{title}{' refused' if accepted is False else ''}: {message}"
        print(printable(line, 2000), file=sys.stdout if accepted else sys.stderr)
    raise typer.Exit({True: 0, False: _FAILED_EXIT_CODE, None: _UNFINISHED_EXIT_CODE}[accepted])


def _with_rollout(
    target: str, namespace: str, kubeconfig: Path | None, work: Callable[[Api, Rollout], Awaitable[T]]
) -> T:
    name = target.removeprefix("edgerollout/").removeprefix("edgerollouts/")
    if not is_name(name):
        raise UserError(f"{target!r} is not an EdgeRollout's name", "see `kubectl get edgerollouts`")
    check_namespace(namespace)

    from cloudcore.cli.views.wait import find_target
    from cloudcore.kube.api import connect
    from cloudcore.kube.resources import EDGE_ROLLOUTS
    from cloudcore.summaries.rollout import Rollout

    async def run() -> T:
        async with connect(kubeconfig) as api:
            await api.check()
            return await work(
                api, Rollout.parse(await find_target(api, EDGE_ROLLOUTS, namespace or api.namespace, name))
            )

    return asyncio.run(run())


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line, 2000))
