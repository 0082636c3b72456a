"""Reads images from registries, and plans what a node is sent of them. docs/design/image-delivery.md explains it.

planner.py       chooses each layer's payload, and reads it; on a follower, through the leader
descriptions.py  the documents of an image, as a request's logins may read them
layer_store.py   blobs, tars and recipes, each made once
cache.py         the bounded folder that holds them
workers.py       the processes that run `worker_steps.py`, which uses `recipes/`
registries.py    the registries that may be contacted
"""
