"""The names under which a file's older version is looked for."""

import re

# A word of seven or more hex digits, the hash in a bundler's NAME-HASH.js, or a dotted number
_VARYING = re.compile(rb"\b[0-9a-f]{7,}\b|(?<=[-.])(?=\w*[A-Z\d])\w{8}(?=\.(?:js|css)\b)|\d+(?:\.\d+)*")


def without_versions(path: bytes) -> bytes:
    """The same for `libz-4f9a01bc.so.1.2.13` and `libz-a07e33d1.so.1.3`."""
    return _VARYING.sub(b"#", path)


def similar_paths(path: bytes) -> tuple[bytes, bytes]:
    """The path without versions, and then its last part in any folder."""
    general = without_versions(path)
    return general, b"*/" + general.rpartition(b"/")[2]
