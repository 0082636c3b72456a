"""Splits a text into literal text and lookups.

Every `{{` starts an expression, so that a mistyped one is an error and never reaches a node as text.
"""

import re
from collections.abc import Iterator

from cloudcore.templates.values import DEVICE_ANNOTATIONS, Lookup
from kubetether.logs import printable

_SHOWN_CHARS = 60

# In `{{{`, the first brace is text.
_START = re.compile(r"\{\{(?!\{)")
_EXPRESSION = re.compile(
    r"""\{\{ \s* (?:
        (?P<text> "[^"\n]*" | '[^'\n]*' | `[^`]*` )
        | node\.name
        | node\.(?P<source>label|annotation)s (?:
            \.(?P<word>[\w-]{1,63})
            | \[ \s* (?P<quote>["']) (?P<key>[\w./-]{1,317}) (?P=quote) \s* \]
        )
    ) \s* \}\}""",
    re.VERBOSE | re.ASCII,
)
_DOTTED_KEY = re.compile(r"\{\{\s*(node\.(?:labels|annotations))\.([\w./-]{1,317})\s*\}\}", re.ASCII)
_REMEDY = (
    'write node.name, node.labels.KEY, node.labels["KEY"] or the same with annotations, '
    'and {{ "{{" }} for literal braces'
)


class TemplateSyntaxError(ValueError):
    pass


def parse_text(text: str) -> Iterator[str | Lookup]:
    """Raises TemplateSyntaxError."""
    position = 0
    while start := _START.search(text, position):
        yield text[position : start.start()]
        if (found := _EXPRESSION.match(text, start.start())) is None:
            dotted = _DOTTED_KEY.match(text, start.start())
            remedy = f'write {dotted[1]}["{dotted[2]}"]' if dotted else _REMEDY
            raise _error(text, start.start(), f"is not a valid expression: {remedy}")
        key = found["word"] or found["key"]
        if found["text"]:
            yield found["text"][1:-1]
        elif not key:
            yield Lookup("name")
        elif found["source"] == "label":
            yield Lookup("label", key)
        elif key in DEVICE_ANNOTATIONS:
            raise _error(text, start.start(), "reads an annotation that the device itself sets")
        else:
            yield Lookup("annotation", key)
        position = found.end()
    yield text[position:]


def _error(text: str, position: int, cause: str) -> TemplateSyntaxError:
    line = text.count("\n", 0, position) + 1
    inside, end, _ = text[position : position + _SHOWN_CHARS].splitlines()[0].partition("}}")
    return TemplateSyntaxError(f"line {line}: {printable(inside + end, 2 * _SHOWN_CHARS)} {cause}")
