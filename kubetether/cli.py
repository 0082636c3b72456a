"""Turns Typer commands into a program.

A command declares only its own flags. `run_app` gives each flag an environment variable and a config key,
adds --config and the log flags, and prints any `UserError` as one line on standard error.
"""

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup, TyperOption

from kubetether import __version__
from kubetether.errors import UserError
from kubetether.logs import log_as_json, print_fatal_error, printable, setup_logging

_MAX_ERROR_LENGTH = 1000
_USAGE_EXIT_CODE = 2
_STOP_SECONDS = 4.0
_OBJECTS_PER_COLLECTION = 100_000  # in a command, and in a daemon until it serves

ErrorTranslator = Callable[[BaseException], UserError | None]


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def make_app(program: str, help: str) -> typer.Typer:
    app = typer.Typer(name=program, help=help, context_settings={"help_option_names": ["--help", "-h"]})

    def show_version(requested: bool) -> None:
        if requested:
            print(program, __version__)
            raise typer.Exit

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", help="Print the version.", callback=show_version, is_eager=True)
        ] = False,
    ) -> None:
        pass

    return app


@contextmanager
def _few_collections() -> Iterator[None]:
    """Imports make little garbage, yet looking for it takes a fifth of their time, and as much again at the exit."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


@_few_collections()
def run_app(app: typer.Typer, explain: ErrorTranslator = lambda error: None) -> None:
    """Run the command that was typed, and exit. `explain` turns a program's own errors into a `UserError`."""
    program = str(app.info.name)
    root = typer.main.get_command(app)
    commands = list(_commands(root))
    for command in commands:
        command.params.extend(_shared_flags(commands))
        for name, flag in _flags(command).items():
            flag.envvar = f"{program}_{name}".upper().replace("-", "_")
            flag.show_envvar = False
    try:
        code = root.main(sys.argv[1:] or ["--help"], prog_name=program, standalone_mode=False)
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        _fail(program, _usage_error(program, error), _USAGE_EXIT_CODE)
    except Exception as error:
        for leaf in _leaves(error):
            if user_error := leaf if isinstance(leaf, UserError) else explain(leaf):
                _fail(program, user_error, 1)
        raise
    sys.exit(code if isinstance(code, int) else 0)


def serve(main: Coroutine[Any, Any, object]) -> None:
    """Run a daemon until it ends, or until SIGTERM or SIGINT asks it to."""
    # A burst allocates many short-lived objects, and each collection would walk every imported object.
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(_until_signalled(main))
    except BaseExceptionGroup as group:
        for leaf in _leaves(group):
            if isinstance(leaf, UserError):
                raise leaf from None
        raise


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    loop.set_exception_handler(_report_unless_closed)
    return loop


def _report_unless_closed(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """If a connect is cancelled just as its TLS handshake ends, uvloop still writes to the closed socket."""
    closed = str(context.get("exception")).endswith("the handler is closed")
    if not (closed and context["message"] == "Fatal error on SSL protocol"):
        loop.default_exception_handler(context)


async def _until_signalled(main: Coroutine[Any, Any, object]) -> None:
    task = asyncio.create_task(main, name="main")
    signalled = False

    def stop() -> None:
        nonlocal signalled
        signalled = True
        task.cancel()
        # A DNS lookup cannot be cancelled, and a normal exit would wait for its thread. A hard exit is safe,
        # because every write is crash-safe.
        deadline = threading.Timer(_STOP_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    try:
        await task
    except asyncio.CancelledError:
        if not signalled:
            raise


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _fail(program: str, error: UserError, code: int) -> NoReturn:
    cause, remedy = (printable(" ".join(t.split()), _MAX_ERROR_LENGTH) for t in (error.cause, error.remedy))
    print_fatal_error(program, f"{cause}; {remedy}")
    sys.exit(code)


def _usage_error(program: str, error: Any) -> UserError:
    context, flag = getattr(error, "ctx", None), getattr(error, "param", None)
    cause = error.format_message().rstrip(". ")
    if context and flag:
        source = getattr(context.get_parameter_source(flag.name), "name", "")
        cause += {"ENVIRONMENT": f" (from {flag.envvar})", "DEFAULT_MAP": " (from --config)"}.get(source, "")
    return UserError(cause, f"see `{context.command_path if context else program} --help`")


def _commands(command: Any) -> Iterator[Any]:
    if isinstance(command, TyperGroup):
        for inner in command.commands.values():
            yield from _commands(inner)
    else:
        yield command


def _flags(command: Any) -> dict[str, TyperOption]:
    """A command's flags by their long name, without the dashes."""
    return {
        max(flag.opts, key=len).lstrip("-"): flag for flag in command.params if isinstance(flag, TyperOption)
    }


def _shared_flags(commands: list[Any]) -> list[Any]:
    def load_config(context: typer.Context, path: Path | None) -> None:
        if path is None or context.resilient_parsing:
            return
        from kubetether.config import read_config

        # One file serves every command, so a key is unknown only if no command has it.
        settings = read_config(path, {name for command in commands for name in _flags(command)} - {"config"})
        context.default_map = {}
        for name, flag in _flags(context.command).items():
            if (value := settings.get(name)) is None:
                continue
            if isinstance(value, list) and not flag.multiple:
                raise UserError(f"{path}: {name!r} holds a list", "give it one value")
            context.default_map[str(flag.name)] = (
                [value] if flag.multiple and isinstance(value, str) else value
            )

    def start_logging(level: LogLevel) -> None:
        setup_logging(level)

    def choose_format(chosen: LogFormat) -> None:
        if chosen == LogFormat.json:
            log_as_json()

    def shared(
        config: Annotated[
            Path | None,
            typer.Option(
                help="A YAML file of `flag: value` lines. A flag or its environment variable overrides it.",
                metavar="FILE",
                callback=load_config,
                is_eager=True,
                expose_value=False,
            ),
        ] = None,
        log_level: Annotated[
            LogLevel,
            typer.Option(
                help="How much to log: debug, info, warning or error.",
                metavar="LEVEL",
                case_sensitive=False,
                callback=start_logging,
                expose_value=False,
            ),
        ] = LogLevel.info,
        log_format: Annotated[
            LogFormat,
            typer.Option(
                help="text, or json for one object on each line.",
                metavar="FORMAT",
                case_sensitive=False,
                callback=choose_format,
                expose_value=False,
            ),
        ] = LogFormat.text,
    ) -> None:
        pass

    flags_app = typer.Typer(add_completion=False)
    flags_app.command()(shared)
    return list(typer.main.get_command(flags_app).params)
