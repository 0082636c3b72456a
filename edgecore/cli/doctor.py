"""`edgecore doctor`."""

import asyncio
import json
import logging
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bus.flags import (
    BrokerCa,
    BrokerCert,
    BrokerKey,
    BrokerPasswordFile,
    BrokerUsername,
    ProxyUrl,
    TopicPrefix,
)
from edgecore.cli.options import DEFAULT_DATA_DIR, CriEndpoint, DataDir, ImagesOverLink, MaxUsedPercent
from edgecore.diagnostics.findings import CHECKS, DOCTOR_PATH, MAX_PATIENCE_SECONDS, CheckVerdict, Finding
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.output import Output, OutputFlag

if TYPE_CHECKING:
    from edgecore.settings import Settings

_MAX_TEXT_LENGTH = 1000
_EXIT_SECONDS = 2.0


def doctor(
    output: OutputFlag = Output.table,
    patience: Annotated[
        int,
        typer.Option(
            metavar="SECONDS", min=1, max=MAX_PATIENCE_SECONDS, help="How long to wait for each answer."
        ),
    ] = 10,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    broker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="The broker, in place of the one learned at join. Repeat for several."
        ),
    ] = None,
    broker_ca: BrokerCa = None,
    broker_username: BrokerUsername = None,
    broker_password_file: BrokerPasswordFile = None,
    broker_cert: BrokerCert = None,
    broker_key: BrokerKey = None,
    topic_prefix: TopicPrefix = None,
    proxy: ProxyUrl = None,
    cri_endpoint: CriEndpoint = None,
    max_used_percent: MaxUsedPercent = 80,
    images_over_link: ImagesOverLink = False,
) -> None:
    """Check this node and its link, and print the first problem and its remedy.

    A running edgecore is checked with its own settings. The broker, proxy and runtime flags apply only
    when edgecore is not running.

    Example:
      edgecore doctor
      edgecore doctor --broker mqtts://broker.example.com --proxy http://proxy.lan:3128
    """
    from edgecore.diagnostics.daemon_client import lock_if_stopped, query_daemon

    def settings() -> "Settings":
        from bus.access import broker_access
        from bus.address import parse_broker
        from bus.topics import parse_topics
        from edgecore.images.choice import image_options
        from edgecore.settings import Settings

        return Settings(
            data_dir=data_dir,
            listen=("", 0),
            join_url=None,
            token_file=None,
            node=None,
            brokers=[parse_broker(url) for url in broker or ()],
            topics=None if topic_prefix is None else parse_topics(topic_prefix),
            broker_access=broker_access(
                "edgecore", broker_ca, broker_username, broker_password_file, broker_cert, broker_key, proxy
            ),
            proxy=proxy,
            images=image_options(
                data_dir, cri_endpoint, None, None, max_used_percent, proxy=proxy, over_link=images_over_link
            ),
            pod_logs_dir=Path(),
            allow_tasks=False,
        )

    with ExitStack() as stack:
        running = False
        try:
            running = not stack.enter_context(lock_if_stopped(data_dir))
            if running:
                path, seconds = f"{DOCTOR_PATH}?patience={patience}", (len(CHECKS) + 1) * patience + 10
                found = query_daemon(data_dir, path, list[Finding], seconds)
        except UserError as error:
            found = [
                Finding("daemon" if running else "identity", CheckVerdict.FAILED, error.cause, error.remedy)
            ]
        else:
            if not running:
                found = _run_standalone(settings(), patience)
    code = _print(found, running, output)
    # A name lookup or a write to a dead disk cannot be cancelled, and exit would wait for its thread.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    raise typer.Exit(code)


def _run_standalone(settings: "Settings", timeout_seconds: int) -> list[Finding]:
    from edgecore.diagnostics.doctor import Doctor

    if not logging.getLogger("bus").isEnabledFor(logging.DEBUG):
        logging.getLogger("bus").setLevel(logging.ERROR)  # the findings repeat its warnings
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(Doctor(settings, timeout_seconds).run_standalone())
    finally:
        loop.close()  # unlike asyncio.run, this waits for no thread


def _print(found: list[Finding], running: bool, output: Output) -> int:
    """Returns the exit status."""
    import msgspec

    first = next((finding for finding in found if finding.verdict is CheckVerdict.FAILED), None)
    if output is Output.json:
        document = {"ok": first is None, "running": running, "problem": first, "checks": found}
        print(json.dumps(msgspec.to_builtins(document), indent=2), flush=True)
        return int(first is not None)
    whose = (
        "running, so the checks used its settings"
        if running
        else "not running, so the checks used this command's flags"
    )
    lines = [f"edgecore is {whose}.", ""]
    for finding in found:
        remedy = f"; {finding.remedy}" if finding.remedy and finding is not first else ""
        verdict = finding.verdict.upper() if finding.verdict is CheckVerdict.FAILED else finding.verdict
        lines.append(f"{finding.check:10}{verdict:9}{finding.detail}{remedy}")
    if first:
        lines += ["", f"Wrong:  {first.detail}", f"Remedy: {first.remedy}"]
    else:
        has_warning = any(finding.verdict is CheckVerdict.WARNING for finding in found)
        summary = "No check has failed, but see the warnings." if has_warning else "Nothing is wrong."
        lines += ["", summary if running else f"{summary} Start it with `edgecore run`."]
    print("\n".join(printable(line, _MAX_TEXT_LENGTH) for line in lines), flush=True)
    return int(first is not None)
