"""Puts an image into containerd through containerd's own API, with the calls that `ctr images import` makes.

CRI can only pull. The numbers in these files are those of the fields in containerd's `api/services/*/v1`.
"""
