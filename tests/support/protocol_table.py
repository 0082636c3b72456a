"""The table of messages in docs/reference/protocol.md, which says which end must handle each type."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/reference/protocol.md"
_ROW = re.compile(r"^\| (\d+) \| ([A-Z]\w+) \| (?:\d(?: or \d)?, (up|down|both)|in FINISH) \|", re.MULTILINE)

# The name, tag and direction of each. Hello has no direction, because it is a part of the handshake.
ROWS = [(name, int(tag), direction) for tag, name, direction in _ROW.findall(_PAGE.read_text())]


def messages_sent(direction):
    """`up` is from the device, and `down` is from the cloud."""
    return {name for name, _, way in ROWS if way in (direction, "both")}
