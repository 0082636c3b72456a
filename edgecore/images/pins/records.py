"""What edgecore stores of its pins and bases. It has no time of day, so the device's clock decides nothing."""

from pathlib import Path

import msgspec

from kubetether.files import write_private

FILE_NAME = "pins.json"


class PinRecords(msgspec.Struct):
    """A stored format."""

    pins: set[str] = set()  # the names that a job has asked to pin, and that are not released yet
    unneeded_seconds: dict[str, float] = {}  # of running time, by the name of a pin or of an image with bases


def load_records(data_dir: Path) -> PinRecords | None:
    """None if the file cannot be read."""
    try:
        return msgspec.json.decode((data_dir / FILE_NAME).read_bytes(), type=PinRecords)
    except FileNotFoundError:
        return PinRecords()
    except (OSError, ValueError):
        return None


def save_records(data_dir: Path, encoded: bytes) -> None:
    """Blocks. Raises OSError."""
    write_private(data_dir / FILE_NAME, encoded)
