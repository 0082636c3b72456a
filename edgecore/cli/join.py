"""`edgecore join`."""

import asyncio
from typing import Annotated

import typer

from bus.flags import ProxyUrl
from edgecore.cli.options import DEFAULT_DATA_DIR, DataDir, NodeName, RemoveTokenFile, TokenFile
from kubetether.errors import UserError


def join(
    url: Annotated[str, typer.Argument(metavar="URL", help="cloudcore's address, as https://HOST:PORT.")],
    token: Annotated[
        str | None, typer.Option("--token", metavar="TOKEN", help="What `cloudcore token` printed.")
    ] = None,
    token_file: TokenFile = None,
    remove_token_file: RemoveTokenFile = False,
    node: NodeName = None,
    proxy: ProxyUrl = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Join this device to a cluster as a Node. Safe to repeat.

    Example:
      edgecore join https://cloud.example.com:8443 --token "$TOKEN" --node till-1
    """
    from bus.proxy import check_proxy
    from edgecore.identity.join import enroll
    from edgecore.identity.token_file import discard_token_file, read_token_file

    if token is not None and token_file is not None:
        raise UserError("both --token and --token-file are set", "keep one of them")
    if token_file is not None:
        token = read_token_file(token_file)
    if token is None:
        raise UserError("no token is given", "give --token or --token-file what `cloudcore token` printed")
    identity = asyncio.run(enroll(url, token, node, data_dir, check_proxy(proxy)))
    if remove_token_file and token_file:
        discard_token_file(token_file)
    print(f"joined as {identity.node}; the identity is in {data_dir}")
