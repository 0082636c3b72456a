"""Whether the store can say that a pod is not on this node."""

from edgecore.store.store import Store
from proto.sync.status_overlay import POD, PODS_COMPLETE


def has_all_pods(store: Store) -> bool:
    """A new store lacks pods that still run. Only a node with a kubelet is sent the kind of PODS_COMPLETE."""
    awaits_marker = any(info.kind == PODS_COMPLETE.kind for info in store.kinds())
    return store.is_loaded(POD) and (not awaits_marker or store.contains(PODS_COMPLETE))
