"""The part of JSONPath that printer columns use: fields, indexes, `[*]` and `[?(@.field=="text")]`."""

import re
from collections.abc import Iterator
from typing import Any

_STEP = re.compile(
    r"\[\?\(\s*@(?P<left>[^=!\s]+)\s*(?P<sign>[=!]=)\s*(?P<right>.*?)\s*\)\]"
    r"|\.?\[(?P<index>-?\d{1,9})\]"
    r"|(?P<every>\[\*\]|\.\*)"
    r"""|\.?\[['"](?P<quoted>.*?)['"]\]"""
    r"|\.(?P<field>(?:\\.|[^.\[\\])+)"
)


def find(obj: Any, path: str) -> list[Any]:
    """Every value at the path. Syntax that is not understood finds nothing."""
    values, position = [obj], 0
    while position < len(path):
        step = _STEP.match(path, position)
        if step is None:
            return []
        values = [found for value in values for found in _follow(value, step) if found is not None]
        position = step.end()
    return values


def first(obj: Any, path: str, default: Any = None) -> Any:
    return next(iter(find(obj, path)), default)


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _follow(value: Any, step: re.Match[str]) -> Iterator[Any]:
    if isinstance(value, dict):
        if step["every"]:
            yield from value.values()
        elif name := step["field"] or step["quoted"]:
            yield value.get(name.replace("\\", ""))
    elif isinstance(value, list):
        if step["every"]:
            yield from value
        elif step["index"] and -len(value) <= int(step["index"]) < len(value):
            yield value[int(step["index"])]
        elif step["left"]:
            for member in value:
                equal = as_text(first(member, step["left"], "")) == step["right"].strip("'\"")
                if equal == (step["sign"] == "=="):
                    yield member
