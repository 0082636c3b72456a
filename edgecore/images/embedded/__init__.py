"""The back end for a device with no container runtime: a registry client that fills an OCI image layout.

Of edgecore it imports only the modules directly in `images`.
"""

from edgecore.images.embedded.pulling import EmbeddedBackend

__all__ = ["EmbeddedBackend"]
