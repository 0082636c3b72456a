"""Finds an object that was probably meant to be a template, and is sent as it is. No I/O."""

from difflib import SequenceMatcher
from functools import lru_cache

from cloudcore.controllers.annotations import is_our_prefix
from cloudcore.kube.resources import CONFIG_MAPS
from cloudcore.templates.template import TEMPLATE_ANNOTATION, is_template, metadata_of
from proto.items import Item, split_kind

_WORD = TEMPLATE_ANNOTATION.rpartition("/")[2]
_MISSPELT_RATIO = 0.75
_MAX_NAMES = 200  # of one object; comparing one takes tens of microseconds


def template_mistake(item: Item) -> str:
    """The warning's text. Empty if there is none."""
    is_config_map = item.key.kind == CONFIG_MAPS.item_kind
    if not item.body or is_template(item) or not (is_config_map or TEMPLATE_ANNOTATION.encode() in item.body):
        return ""
    metadata = metadata_of(item)
    annotations = metadata.annotations or {}
    if not is_config_map:
        if annotations.get(TEMPLATE_ANNOTATION, "false") == "false":
            return ""
        cause = (
            f"{TEMPLATE_ANNOTATION} applies only to a ConfigMap, not to this {split_kind(item.key.kind)[1]}"
        )
    elif TEMPLATE_ANNOTATION in annotations:
        return ""
    elif TEMPLATE_ANNOTATION in (metadata.labels or {}):
        cause = f"{TEMPLATE_ANNOTATION} must be an annotation, not a label"
    elif misspelt := next(filter(_is_misspelt, list(annotations)[:_MAX_NAMES]), None):
        cause = f"the annotation {misspelt} is not {TEMPLATE_ANNOTATION}"
    else:
        return ""
    return f"it is sent without being filled in: {cause}"


@lru_cache(maxsize=1024)
def _is_misspelt(name: str) -> bool:
    prefix, _, word = name.lower().rpartition("/")
    return SequenceMatcher(None, word, _WORD).ratio() >= _MISSPELT_RATIO and is_our_prefix(prefix)
