"""ObjectSync and ClusterObjectSync. Each says which version of one object one node has stored.

A pin is made by a user, and assigns the object to the node. A receipt is made by cloudcore, and only reports.
`index` caches the pins and this replica's receipts, and makes the pins' assignments. `controller` queues
those that may need a write, `decision` decides what to do with each, and `writer` makes the call.

This package imports `kube`, `desired` and the hub's state. Of `controllers` it imports only `annotations` and
`sync_conditions`.
"""
