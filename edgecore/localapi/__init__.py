"""The local Kubernetes API: reads from the store, and an allowlist of writes that `edgecore.kubelet` handles.

It may import store, system and metrics. This file imports nothing, so the process that runs `certificate.py`
does not load the server.
"""
