"""`cloudcore ca`."""

import asyncio
from pathlib import Path
from typing import Annotated, Literal

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace

app = typer.Typer(help="Show or replace the CA that every node trusts.", rich_markup_mode=None)


@app.command()
def status(
    kubeconfig: Kubeconfig = None, system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE
) -> None:
    """Show the CA, and the nodes that still lack it.

    Example:
      cloudcore ca status
    """
    asyncio.run(_step("show", kubeconfig, system_namespace))


@app.command()
def rotate(
    finish: Annotated[
        bool, typer.Option("--finish", help="Drop the old CA, once every node has the new.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Go on although some nodes lack the CA.")] = False,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Move the fleet to a new CA, with no visit and no outage. Safe to repeat while it is under way.

    Example:
      cloudcore ca rotate
      cloudcore ca rotate --finish
    """
    asyncio.run(_step("finish" if finish else "begin", kubeconfig, system_namespace, force=force))


async def _step(
    step: Literal["show", "begin", "finish"], kubeconfig: Path | None, namespace: str, *, force: bool = False
) -> None:
    from cloudcore.kube.api import connect
    from cloudcore.trust import rotation

    async with connect(kubeconfig) as api:
        await api.check()
        if step == "begin":
            await rotation.begin(api, namespace, force=force)
        elif step == "finish":
            await rotation.finish(api, namespace, force=force)
        authority, nodes, lacking = await rotation.read_progress(api, namespace)
    print(f"CA {authority.pin[:8]}, valid until {authority.certificate.not_valid_after_utc:%Y-%m-%d}")
    print(f"{nodes - len(lacking)} of {nodes} nodes have it" + (". These lack it:" if lacking else "."))
    for name in lacking:
        print(f"  {name}")
    if step != "show":
        print(f"Back up the Secret {namespace}/kubetether-ca again: an older copy would strand the fleet.")
    renew_broker = "run `cloudcore broker-config` again and restart the broker, if it uses our certificates"
    if authority.rotating:
        print(f"The old CA is still trusted. Next, {renew_broker}.")
        print("Once no node lacks the new CA, run `cloudcore ca rotate --finish`.")
    elif step == "finish":
        print(f"The old CA is dropped. Last, {renew_broker}.")
