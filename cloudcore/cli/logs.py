"""`cloudcore logs`."""

import asyncio
import codecs
import sys
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote, urlencode

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, Server, SystemNamespace
from kubetether.errors import UserError
from kubetether.output import discard_output


def logs(
    pod: Annotated[str, typer.Argument(metavar="POD", help="A pod on an edge node.")],
    namespace: Annotated[
        str,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="The pod's namespace. Default: the namespace of the kubeconfig's context.",
            show_default=False,
        ),
    ] = "",
    container: Annotated[
        str | None,
        typer.Option(
            "--container", "-c", metavar="NAME", help="Default: the pod's only or default container."
        ),
    ] = None,
    tail: Annotated[
        int,
        typer.Option(
            metavar="N", min=-1, max=999_999_999, help="Print only the last N lines; -1 prints all."
        ),
    ] = -1,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stream the log until the container exits.")
    ] = False,
    previous: Annotated[
        bool, typer.Option("--previous", "-p", help="Print the log from before the container's last restart.")
    ] = False,
    server: Server = None,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Print the log of a container on an edge node. You need permission to get pods/log.

    Example:
      cloudcore logs kiosk-7d9f-x2x4q -n shop --tail 20 -f
    """
    name = pod.removeprefix("pod/").removeprefix("pods/")
    if not name or not (name + namespace + (container or "")).isascii():
        raise UserError("that is not the name of a pod, namespace or container", "see `kubectl get pods`")
    query = {"container": container, "tail": tail >= 0 and str(tail), "follow": follow and "true"}
    query["previous"] = previous and "true"

    import aiohttp

    from cloudcore.web.remote import find_cloud

    async def work() -> None:
        cloud = await find_cloud(kubeconfig, system_namespace, server)
        path = f"/v1/logs/{quote(namespace or cloud.namespace, safe='')}/{quote(name, safe='')}"
        async with cloud.get(f"{path}?{urlencode({k: v for k, v in query.items() if v})}") as response:
            try:
                await _show(response.content.iter_any())
            except aiohttp.ClientError:
                cause = (
                    "the log was cut off: the node or cloudcore disconnected, or the file became unreadable"
                )
                raise UserError(cause, "try again") from None

    try:
        asyncio.run(work())
    except BrokenPipeError:
        discard_output()


async def _show(pieces: AsyncIterator[bytes]) -> None:
    """Writes the exact bytes. On a terminal it escapes control characters, so a container cannot control it."""
    out, on_terminal = sys.stdout.buffer, sys.stdout.isatty()
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def escaped(piece: bytes) -> bytes:
        text = decoder.decode(piece, final=not piece).replace("\r\n", "\n")
        shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
        return shown.encode(sys.stdout.encoding, "backslashreplace")

    async for piece in pieces:
        out.write(escaped(piece) if on_terminal else piece)
        out.flush()
    out.write(escaped(b""))
