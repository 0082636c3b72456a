"""Utilities that cloudcore and edgecore share: flags, errors, logs, retries, waits and handlers.

It imports no other package of this project.
"""

__version__ = "0.2.0"
