"""The error of everything that reads or stores images."""


class ImageError(Exception):
    """Its text is the cause, in one line for a job's status. It never contains a credential."""
