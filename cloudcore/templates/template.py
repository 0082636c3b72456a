"""One version of a ConfigMap that is a template: parsed once, and filled in for any node."""

import hashlib
from collections import Counter
from typing import NamedTuple

import msgspec

from cloudcore.kube.resources import CONFIG_MAPS
from cloudcore.templates.syntax import TemplateSyntaxError, parse_text
from cloudcore.templates.values import Lookup, NodeValues
from kubetether.logs import printable
from proto.items import Item, canonical_json
from proto.json_struct import Json, JsonStruct
from proto.limits import MAX_OBJECT_BYTES, MIB

TEMPLATE_KIND = CONFIG_MAPS.item_kind
TEMPLATE_ANNOTATION = "kubetether.io/template"
VERSION_SEPARATOR = "-"  # in a filled copy's resourceVersion, between the template's and a hash of the values

INVALID = "TemplateInvalid"
VALUE_MISSING = "TemplateValueMissing"
TOO_LARGE = "TemplateTooLarge"

_QUOTED_ANNOTATION = f'"{TEMPLATE_ANNOTATION}":'.encode()
_HASH_DIGITS = 12
_MAX_NAMED = 5
_ADDED_BYTES = len(VERSION_SEPARATOR) + _HASH_DIGITS


class FillProblem(NamedTuple):
    """Why a node gets no copy. The message does not name the node, so that nodes can be grouped by it."""

    reason: str
    message: str


class Metadata(JsonStruct, frozen=True):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Envelope(JsonStruct, frozen=True):
    metadata: Metadata


_envelope_decoder = msgspec.json.Decoder(_Envelope)


def metadata_of(item: Item) -> Metadata:
    return _envelope_decoder.decode(item.body).metadata


def is_template(item: Item) -> bool:
    """Also with a value such as "True", which makes it an invalid one. False while its body is not loaded."""
    if item.key.kind != TEMPLATE_KIND or _QUOTED_ANNOTATION not in item.body:
        return False
    return (metadata_of(item).annotations or {}).get(TEMPLATE_ANNOTATION, "false") != "false"


class Template:
    """It keeps the canonical JSON of a filled copy as a format string, and no copy."""

    __slots__ = ("_counts", "_fixed_bytes", "_format", "_invalid", "_version", "lookups")

    def __init__(self, item: Item) -> None:
        self._version = item.object_version.version
        self._counts = Counter[Lookup]()
        self._format, self._fixed_bytes = b"", 0
        self._invalid: FillProblem | None = None
        try:
            self._compile(item)
        except TemplateSyntaxError as error:
            self._counts.clear()
            self._invalid = FillProblem(INVALID, f"the template is invalid: {error}")
        self.lookups = tuple(self._counts)

    @property
    def size_bytes(self) -> int:
        return len(self._format)

    def problem(self, node: NodeValues) -> FillProblem | None:
        if self._invalid:
            return self._invalid
        if missing := [lookup for lookup in self.lookups if node.get(lookup) is None]:
            named = ", ".join(f"the {lookup}" for lookup in missing[:_MAX_NAMED])
            more = f" and {len(missing) - _MAX_NAMED} more" if missing[_MAX_NAMED:] else ""
            return FillProblem(VALUE_MISSING, f"the template needs {named}{more}, which the Node lacks")
        added_bytes = sum(count * len(_escaped(node.get(lookup))) for lookup, count in self._counts.items())
        if self._fixed_bytes + added_bytes > MAX_OBJECT_BYTES:
            limit = f"{MAX_OBJECT_BYTES // MIB} MiB"
            return FillProblem(TOO_LARGE, f"the filled-in template is larger than the limit of {limit}")
        return None

    def version_for(self, node: NodeValues) -> str:
        """The copy's resourceVersion. It changes with the values, so a receipt tells two copies apart."""
        digest = hashlib.sha256(node.encode(self.lookups)).hexdigest()[:_HASH_DIGITS]
        return f"{self._version}{VERSION_SEPARATOR}{digest}"

    def fill(self, node: NodeValues) -> bytes:
        """The node must have no `problem`."""
        values = {b"%d" % number: _escaped(node.get(lookup)) for number, lookup in enumerate(self.lookups)}
        return self._format % (values | {b"version": _escaped(self.version_for(node))})

    def _compile(self, item: Item) -> None:
        obj: Json = msgspec.json.decode(item.body)
        if (value := obj["metadata"]["annotations"][TEMPLATE_ANNOTATION]) != "true":
            shown = printable(value, 40)
            raise TemplateSyntaxError(f'{TEMPLATE_ANNOTATION} must be "true" or "false", not "{shown}"')
        # It stands for `%` until the real ones are escaped. No body contains its own hash.
        mark = item.object_version.hash.hex()
        numbers: dict[Lookup, int] = {}

        def field(lookup: Lookup) -> str:
            self._counts[lookup] += 1
            return f"{mark}({numbers.setdefault(lookup, len(numbers))})s"

        for key, text in (obj.get("data") or {}).items():
            try:
                parts = [part if isinstance(part, str) else field(part) for part in parse_text(text)]
            except TemplateSyntaxError as error:
                raise TemplateSyntaxError(f"the key {key}, {error}") from None
            obj["data"][key] = "".join(parts)
        obj.pop("immutable", None)  # a kubelet would stop watching the copy, which changes with the values
        obj["metadata"]["resourceVersion"] = f"{mark}(version)s"
        self._format = canonical_json(obj).replace(b"%", b"%%").replace(mark.encode(), b"%")
        empty = {b"%d" % number: b"" for number in numbers.values()} | {b"version": _escaped(self._version)}
        self._fixed_bytes = len(self._format % empty) + _ADDED_BYTES


def _escaped(value: str | None) -> bytes:
    """As it stands inside a JSON string."""
    return msgspec.json.encode(value or "")[1:-1]
