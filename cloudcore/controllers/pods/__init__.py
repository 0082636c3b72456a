"""The cloud's side of a kubelet: the objects that its node needs, and the writes that it may make.

`dependencies` assigns pods and what they refer to, and `eviction` keeps them from being evicted in an outage.
`status_writer`, `events` and `tokens` call the API server for the kubelet, within what `ownership` allows.

This package imports `kube`, `desired` and the hub's state. Of `controllers` it imports only `annotations`.
"""
