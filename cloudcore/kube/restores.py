"""Passes the news of an etcd restore from the part that noticed it to every reflector.

After a restore, resourceVersions start again from the snapshot's. The server accepts a watch from a version of the
lost history, and reports neither what was lost nor the changes that reuse those versions.
"""

import logging
import math
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Restores:
    def __init__(self) -> None:
        self.noticed_at = -math.inf  # the monotonic time at which the latest restore was noticed
        self.listeners: set[Callable[[float], None]] = set()  # each gets `noticed_at`

    def report(self, evidence: str, true_at: float) -> None:
        """`evidence` names what the server has lost, and `true_at` is a monotonic time at which it still had it."""
        if true_at < self.noticed_at:
            return  # the restore that lost it has been reported
        self.noticed_at = time.monotonic()
        logger.warning("etcd seems to have been restored, so everything is listed again: %s", evidence)
        for listener in list(self.listeners):
            listener(self.noticed_at)


def is_older(version: str, other: str) -> bool:
    """False unless both are decimal: an aggregated API server may use resourceVersions that have no order."""
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)
