"""A join token in a file, as any editor or provisioning tool may have saved it."""

import codecs
import logging
import os
import stat
from pathlib import Path

from kubetether.errors import UserError
from kubetether.files import fsync_folder
from proto.token import JoinToken

log = logging.getLogger(__name__)

_MAX_BYTES = 4096
_END_OF_FILE_MARKS = "\0\x1a"


def read_token_file(path: Path) -> str:
    remedy = "put the line that `cloudcore token` printed into it, and nothing else"
    try:
        # Opening a pipe that has no writer would otherwise never return.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = file.read(_MAX_BYTES)
    except OSError as error:
        # A token given in place of its file's name must not reach a log.
        named = "" if path.name.startswith("kt1.") else f" {path}"
        raise UserError(
            f"cannot read the token file{named}: {error.strerror}", "check --token-file"
        ) from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").rstrip(_END_OF_FILE_MARKS)
    if not text.strip():
        raise UserError(f"the token file {path} is empty", remedy)
    try:
        return JoinToken.parse(text).reveal()
    except ValueError as error:
        raise UserError(f"the token in {path} is not valid: {error}", remedy) from None


def discard_token_file(path: Path) -> None:
    """Removes only a regular file that holds a token. The device has joined, so a failure is only a warning."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise UserError("it is not a regular file", "remove the token yourself")
        read_token_file(path)
        path.unlink()
        fsync_folder(path.parent)
    except FileNotFoundError:
        pass
    except (OSError, UserError) as error:
        log.warning(
            "the token file was not removed: %s",
            error.strerror if isinstance(error, OSError) else error.cause,
        )
