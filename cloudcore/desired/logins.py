"""What a node whose images come over the link is sent in place of a registry login. No I/O.

These are not an assignment's variants, because they depend on the node's session, apply to any revision of a
rollout, and give way to any assignment that wants the whole Secret.
"""

import base64
from collections.abc import Iterable
from functools import lru_cache

import msgspec

from cloudcore.desired.assignment import Assignment
from cloudcore.kube.resources import SECRETS
from proto.items import Item, Key, make_item
from proto.work.prepull import PULL_KIND

LOGIN_KINDS = frozenset({SECRETS.item_kind, PULL_KIND})
EMPTY_SECRET_VERSION = "no-logins"  # in place of a resourceVersion, so a receipt shows what the node has

_CACHED_ITEMS = 256


def without_logins(item: Item, assignments: Iterable[Assignment]) -> Item:
    """`assignments` are those that put the item on the node."""
    if item.key.kind == PULL_KIND:
        return _anonymous_pull(item)
    if all(item.key in one.pull_secrets for one in assignments):
        return _empty_secret(item.key, item.object_version.uid)
    return item


@lru_cache(_CACHED_ITEMS)
def _anonymous_pull(item: Item) -> Item:
    work = msgspec.json.decode(item.body)
    return make_item(PULL_KIND, work | {"spec": work["spec"] | {"logins": {}}})


@lru_cache(_CACHED_ITEMS)
def _empty_secret(key: Key, uid: str) -> Item:
    """A kubelet warns of a pull Secret that is missing. Annotations are left out too, since tools copy data there."""
    metadata = {"namespace": key.namespace, "name": key.name, "uid": uid}
    secret = {
        "metadata": metadata | {"resourceVersion": EMPTY_SECRET_VERSION},
        "type": "kubernetes.io/dockerconfigjson",
        "data": {".dockerconfigjson": base64.b64encode(b'{"auths":{}}').decode()},
    }
    return make_item(key.kind, secret)
