"""The templates that are in use, and each edge node's values.

No node's copy is kept: it is made again whenever it is needed, and only its hash is cached. The same goes for the
copy that a node stores, which is the base of a delta. Its resourceVersion names a template and a set of values,
so it can be made from an earlier template and the node's earlier values.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from cloudcore.templates.template import VERSION_SEPARATOR, FillProblem, Template, is_template
from cloudcore.templates.values import Lookup, NodeValues
from proto.items import Item, Key, ObjectVersion
from proto.limits import MIB
from proto.sync.lru_cache import LruCache

_FORMER_TEMPLATES_BYTES = 32 * MIB
_FORMER_VALUES = 8  # of each node
_SPARE_HASHES = 64


@dataclass(slots=True)
class _InUse:
    template: Template
    copies: dict[str, ObjectVersion] = field(default_factory=dict)  # by resourceVersion


class TemplateStore:
    def __init__(self) -> None:
        self.by_key: dict[Key, dict[ObjectVersion, _InUse]] = {}  # only the keys that have a template
        self.values_generation = 0  # rises when a value changes that a template uses
        self._former_templates = LruCache[Template](_FORMER_TEMPLATES_BYTES)
        self._values: dict[str, NodeValues] = {}
        self._former_values: dict[str, list[NodeValues]] = {}  # newest first
        self._last_copy: Item | None = None  # a session asks for it several times in a row

    def track(self, key: Key, items: Iterable[Item]) -> None:
        """`items` are all the versions of the key that a node may be assigned."""
        before = self.by_key.pop(key, {})
        now = {
            item.object_version: before.get(item.object_version) or _InUse(Template(item))
            for item in items
            if is_template(item)
        }
        if now:
            self.by_key[key] = now
        for version in before.keys() - now.keys():
            template = before[version].template
            self._former_templates.add((key, version.uid, version.version), template, template.size_bytes)

    def values_of(self, node: str) -> NodeValues:
        return self._values.get(node) or NodeValues(node)

    def set_values(self, new: NodeValues) -> list[Key]:
        """Returns the keys with a template that uses a value which has changed."""
        old, self._values[new.name] = self.values_of(new.name), new
        if old == new:
            return []
        keys = [
            key
            for key, versions in self.by_key.items()
            if any(old.get(one) != new.get(one) for its in versions.values() for one in its.template.lookups)
        ]
        if keys:
            self.values_generation += 1
        if keys and (old.labels or old.annotations):
            others = (one for one in self._former_values.get(new.name, ()) if one not in (old, new))
            self._former_values[new.name] = [old, *others][:_FORMER_VALUES]
        return keys

    def forget_node(self, node: str) -> None:
        self._values.pop(node, None)
        self._former_values.pop(node, None)

    def lookups(self, item: Item) -> tuple[Lookup, ...]:
        return in_use.template.lookups if (in_use := self._find(item)) else ()

    def problem(self, node: str, item: Item) -> FillProblem | None:
        return in_use.template.problem(self.values_of(node)) if (in_use := self._find(item)) else None

    def fill(self, node: str, item: Item) -> Item | None:
        """The node's copy, or the item itself if it is no template. None if there is a `problem`."""
        if (in_use := self._find(item)) is None:
            return item
        template, values = in_use.template, self.values_of(node)
        name = template.version_for(values)
        version = in_use.copies.get(name)
        if version and self._last_copy and self._last_copy.object_version is version:
            return self._last_copy
        if version is None and template.problem(values):
            return None
        body = template.fill(values)
        if version is None:
            if len(in_use.copies) > 2 * len(self._values) + _SPARE_HASHES:  # most are of earlier values
                in_use.copies.clear()
            version = ObjectVersion(item.object_version.uid, hashlib.sha256(body).digest(), name)
            in_use.copies[name] = version
        self._last_copy = Item(item.key, version, body)
        return self._last_copy

    def body_maker(self, node: str, key: Key, copy: ObjectVersion) -> Callable[[], bytes] | None:
        """`copy` may be the device's word. Only this node's values are tried, so it learns no other's."""
        version, separator, _ = copy.version.rpartition(VERSION_SEPARATOR)
        if not separator:
            return None
        in_use = (
            its.template
            for source, its in self.by_key.get(key, {}).items()
            if (source.uid, source.version) == (copy.uid, version)
        )
        if template := next(in_use, None) or self._former_templates.get((key, copy.uid, version)):
            for values in (self.values_of(node), *self._former_values.get(node, ())):
                if template.version_for(values) == copy.version and not template.problem(values):
                    return partial(template.fill, values)
        return None

    def _find(self, item: Item) -> _InUse | None:
        return self.by_key[item.key].get(item.object_version) if item.key in self.by_key else None
