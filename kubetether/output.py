"""The flag of every command that prints a table for people or JSON for scripts."""

from enum import StrEnum
from typing import Annotated

import typer


class Output(StrEnum):
    table = "table"
    json = "json"


OutputFlag = Annotated[Output, typer.Option("--output", "-o", metavar="FORM", help="table or json.")]
