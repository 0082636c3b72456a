"""Logs that stay readable: a lasting fault is said once, and foreign text cannot forge a line."""

import logging
import sys
import time

_OUR_PACKAGES = ("kubetether", "bus", "cloudcore", "edgecore", "lab")
_MAX_REMEMBERED_MESSAGES = 64


def setup_logging(level: str) -> None:
    """Log to standard error. Libraries never go below warnings: their debug lines quote Secrets."""
    number = logging.getLevelNamesMapping()[level.upper()]
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    logging.basicConfig(level=max(number, logging.WARNING), handlers=[handler], force=True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(number)


class Fault:
    """Something that may stay wrong over many retries."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: dict[str, None] = {}

    def report(self, message: str) -> None:
        """Warn, unless this was already said since the fault was last cleared."""
        if message in self._said:
            return
        if len(self._said) >= _MAX_REMEMBERED_MESSAGES:
            del self._said[next(iter(self._said))]
        self._said[message] = None
        self._logger.warning("%s", message)

    def clear(self, message: str) -> None:
        """Say that the fault is over, if there was one."""
        if self._said:
            self._said.clear()
            self._logger.info("%s", message)


def printable(text: str, limit: int = 200) -> str:
    """One line of at most `limit` characters, with every control character spelled out."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return shown if len(shown) <= limit else (shown[: max(limit - 3, 0)] + "...")[:limit]
