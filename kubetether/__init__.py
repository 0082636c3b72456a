"""What the two programs share as programs: flags, errors, logs and task ownership."""

__version__ = "0.1.0"
