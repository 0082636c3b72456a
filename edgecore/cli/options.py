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
