"""The index or manifest that an image's name stands for. Importing it loads no gRPC."""

from typing import NamedTuple


class TopDocument(NamedTuple):
    digest: str
    media_type: str
    body: bytes
