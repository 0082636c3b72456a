"""What can be wrong with the bytes that arrive."""


class BadFrame(Exception):
    """Anyone on the broker could have sent this, so it is counted by `cause` and dropped."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class ProtocolError(Exception):
    """The proven peer broke the protocol, or a handshake failed. That session or handshake ends."""
