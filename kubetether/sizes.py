"""Sizes as users write them, such as 500K, 1.5MB or 2GiB."""

import re

from kubetether.errors import UserError

_SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(?:([kKmMgGtT])(i?))?B?")


def size_in_bytes(text: str) -> int:
    """0 if the text is not a size."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return 0
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_size(text: str, flag: str) -> int:
    if size_bytes := size_in_bytes(text):
        return size_bytes
    raise UserError(
        f"{flag} {text[:40]!r} is not a size above zero", "give bytes, such as 500K, 10MB or 1GiB"
    )


def format_size(size_bytes: int) -> str:
    """For a sentence, such as `19.1 MiB`."""
    for unit, unit_bytes in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:.1f} {unit}"
    return f"{size_bytes} B"
