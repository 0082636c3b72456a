"""The flag of every command that prints a table for people or JSON for scripts."""

import os
import sys
from enum import StrEnum
from typing import Annotated

import typer


class Output(StrEnum):
    table = "table"
    json = "json"


OutputFlag = Annotated[Output, typer.Option("--output", "-o", metavar="FORM", help="table or json.")]


def discard_output() -> None:
    """For a reader that has left, as after `| head`. Python would flush once more at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
