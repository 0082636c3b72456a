"""The one-time requests that a user makes of a rollout, in an annotation: see `FORMS`.

Any text may follow a space. A request is carried out once for each value, and `status.request` answers it.
"""

import re
import secrets
from enum import StrEnum
from typing import NamedTuple

FORMS = "`resume`, `resume=current`, `undo` or `undo=REVISION`"
_REQUEST = re.compile(r"(resume=current|resume|undo)(?:(?<=undo)=([1-9][0-9]{0,8}))?(?:\s.*)?", re.DOTALL)


class Verb(StrEnum):
    RESUME = "resume"
    RESUME_CURRENT = "resume=current"  # with the templates that the DaemonSets have now
    UNDO = "undo"


class Request(NamedTuple):
    verb: Verb
    revision: int | None = None  # to undo to

    def as_annotation(self) -> str:
        """A new value at each call."""
        return f"{self.verb}{f'={self.revision}' if self.revision else ''} {secrets.token_hex(4)}"


def parse_request(text: str) -> Request | None:
    match = _REQUEST.fullmatch(text.strip())
    return Request(Verb(match[1]), int(match[2]) if match[2] else None) if match else None
