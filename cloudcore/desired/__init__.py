"""The desired state: which objects each node should hold.

`state` has the objects and the assignments. `source_manager` runs one informer (`kind_source`) for each kind
that a policy, a pin or a pod uses, and `kinds` resolves the kind references that users write. `nodes` is the
Node cache. The controllers make the assignments, and the hub delivers the result.

Within cloudcore, this package imports only `cloudcore.templates` and `cloudcore.kube`.
"""
