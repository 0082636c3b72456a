"""Defaults of the image flags. The command line reads them, and so this imports nothing."""

DEFAULT_BASE_LIMIT = "4GB"
DEFAULT_RELEASE_DAYS = 7
