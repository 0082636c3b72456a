"""Renders a run's templates in a child process, which is started when first needed and again after a kill."""

import asyncio
import contextlib
import json
import re
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from kubetether.logs import printable
from proto.fields import is_template
from proto.limits import MIB

MAX_RENDERED_BYTES = 4 * MIB
MAX_VARIABLES_BYTES = 16 * MIB
CPU_SECONDS = 5.0

_PATIENCE_SECONDS = 120  # for a child that gets no processor at all
_WORD = re.compile(r"\w+")

Variables = Mapping[str, Any]


class TemplateFault(Exception):
    """A template or a condition has no value. The message is for its author."""


class Renderer:
    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._child: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stop()

    async def render(self, value: Any, variables: Variables) -> Any:
        """Render every string in `value`. One that is exactly one {{ expression }} gives that value."""
        return await self._ask("typed", value, variables) if _has_template(value) else value

    async def render_text(self, value: Any, variables: Variables) -> Any:
        """As `render`, but every string stays one string."""
        return await self._ask("text", value, variables) if _has_template(value) else value

    async def render_document(self, text: str, variables: Variables) -> str:
        """As `render_text`, but even a text with nothing else of Jinja's loses its comments."""
        return str(await self._ask("document", text, variables))

    async def holds(self, conditions: Sequence[str], variables: Variables) -> bool:
        """Whether all are true. Those after the first that is false are not judged."""
        return not conditions or bool(await self._ask("holds", list(conditions), variables))

    async def _ask(self, verb: str, value: Any, variables: Variables) -> Any:
        # Only what the text could name is sent, or each item of a loop would carry the whole run's output.
        words = {word for text in _strings(value) for word in _WORD.findall(text)}
        named = {name: variables[name] for name in words if name in variables}
        request = bytearray()
        for piece in json.JSONEncoder().iterencode([verb, value, named]):
            request += piece.encode()
            if len(request) > MAX_VARIABLES_BYTES:
                raise TemplateFault(
                    f"a template may name at most {MAX_VARIABLES_BYTES // MIB} MiB of variables"
                )
        async with self._turn:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    answer = json.loads(await self._exchange(bytes(request)))
            except BaseException as error:
                await self._stop()  # or its late answer would be taken for the next
                if isinstance(error, OSError):
                    raise TemplateFault(f"cannot render: {error.strerror or 'no answer in time'}") from None
                raise
        if "fault" in answer:
            raise TemplateFault(printable(answer["fault"], 300))
        return answer["value"]

    async def _exchange(self, request: bytes) -> bytes:
        if self._child is None or self._child.returncode is not None:
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "edgecore.tasks.sandbox"),
                *(str(self._cpu_seconds), str(MAX_RENDERED_BYTES)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                limit=MAX_RENDERED_BYTES + 1,
                start_new_session=True,
            )
        child = self._child
        assert child.stdin and child.stdout
        child.stdin.write(request + b"\n")
        answer = await child.stdout.readline()
        if answer.endswith(b"\n"):
            return answer
        if (code := await child.wait()) == -signal.SIGPROF:
            raise TemplateFault(f"a template may use at most {self._cpu_seconds:g} s of processor time")
        raise TemplateFault(f"the process that renders templates ended with code {code}")

    async def _stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()  # `wait` alone would wait for a reader, if an answer fills the pipe


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _has_template(value: Any) -> bool:
    return any(is_template(text) for text in _strings(value))
