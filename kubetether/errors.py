"""The one error that is meant for a person."""


class UserError(Exception):
    """A fault that retrying will not mend. It is shown as one line, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy
