"""Flags that several of edgecore's commands take."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_DATA_DIR = Path("/var/lib/kubetether")

DataDir = Annotated[
    Path,
    typer.Option(
        "--data-dir", metavar="FOLDER", help="The folder that holds this node's identity and store."
    ),
]

JoinUrl = Annotated[
    str | None,
    typer.Option(
        "--join", metavar="URL", help="Join at this address first, unless the data folder has an identity."
    ),
]

TokenFile = Annotated[
    Path | None,
    typer.Option("--token-file", metavar="FILE", help="A file with what `cloudcore token` printed."),
]

RemoveTokenFile = Annotated[
    bool, typer.Option("--remove-token-file", help="Remove the --token-file once the device has joined.")
]

NodeName = Annotated[
    str | None,
    typer.Option(
        "--node",
        metavar="NAME",
        help="The name to join as. Default: the name it last joined as, or else the lower-cased hostname.",
    ),
]

CriEndpoint = Annotated[
    str | None,
    typer.Option(
        "--cri-endpoint",
        metavar="SOCKET",
        help="The container runtime, as unix:///PATH, or `none` for the embedded image store. "
        "Default: the first usual socket that exists, or else the embedded store.",
    ),
]

InsecureRegistry = Annotated[
    list[str] | None,
    typer.Option(
        "--insecure-registry",
        metavar="HOST:PORT",
        help="A registry that the embedded store reads over plain HTTP. Repeat for several.",
    ),
]

PullRate = Annotated[
    str | None,
    typer.Option(
        "--pull-rate",
        metavar="RATE",
        help="The embedded store's download limit in bytes a second, such as 500K or 2MiB. Default: no limit.",
    ),
]

MaxUsedPercent = Annotated[
    float,
    typer.Option(
        "--max-used-percent", metavar="PERCENT", help="A job's cpu, mem and disk checks fail above this."
    ),
]
