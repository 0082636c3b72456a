"""Calls a function in a short-lived process, so that the daemon never loads the libraries that it needs.

Arguments and results travel as JSON over pipes, where no other user can read a token.
"""

import asyncio
import contextlib
import gc
import json
import pkgutil
import sys
from typing import Any

from kubetether.errors import UserError
from kubetether.logs import printable

_TIMEOUT_SECONDS = 600


async def call_in_subprocess(function: str, *arguments: str | None) -> Any:
    """`function` is `module:name`. Its UserError is raised here, and any other failure becomes a UserError."""
    pipe = asyncio.subprocess.PIPE
    remedy = "check that the device has free memory, and that kubetether is fully installed"
    try:
        # In a session of its own, so that Ctrl-C reaches only us.
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        raise UserError(f"cannot start a process for {function}: {error.strerror}", remedy) from None
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            output, errors = await child.communicate(json.dumps([function, *arguments]).encode())
    except TimeoutError:
        raise UserError(f"{function} did not end in time", remedy) from None
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()
    if child.returncode:
        last_line = printable(errors.decode(errors="replace").strip().rpartition("\n")[2])
        raise UserError(f"{function} failed: {last_line or f'exit code {child.returncode}'}", remedy)
    answer = json.loads(output)
    if "error" in answer:
        raise UserError(*answer["error"])
    return answer["result"]


def _main() -> None:
    gc.disable()  # the process is short, and most of it is imports
    function, *arguments = json.load(sys.stdin)
    try:
        answer = {"result": pkgutil.resolve_name(function)(*arguments)}
    except UserError as error:
        answer = {"error": [error.cause, error.remedy]}
    json.dump(answer, sys.stdout)
    gc.freeze()  # or the exit would collect


if __name__ == "__main__":
    _main()
