"""edgecore as containerd's registry mirror, through which the kubelet's own pulls go over the link.

The image is imported before its manifest is served. containerd then finds every layer unpacked, and fetches no blob.
"""
