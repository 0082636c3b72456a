"""The back end for a device with no container runtime: a registry client that fills an OCI image layout."""

from edgecore.images.embedded.pulling import EmbeddedBackend

__all__ = ["EmbeddedBackend"]
