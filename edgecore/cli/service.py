"""`edgecore service`.

The flags for `run` pass through `run`'s own parser, so a mistyped one is found now and not at the next boot.
"""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from edgecore.cli.options import DEFAULT_DATA_DIR, DataDir
from kubetether.errors import UserError

log = logging.getLogger(__name__)

_MARK = "# Written by `edgecore service`."
_UNIT = """\
{mark} Make changes with `systemctl edit edgecore`, which keeps them apart.
[Unit]
Description=kubetether edge agent
# Not network-online.target: the local API must serve while the link is down.
After=network.target
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command}
SyslogIdentifier=edgecore
Restart=always
RestartSec=5
WatchdogSec=120
TimeoutStopSec=10
KillMode=mixed
# Each local watch is a connection, and the usual limit of 1,024 files is below what the local API serves.
LimitNOFILE=65536
# A task that runs out of memory fails by itself, and must not stop edgecore.
OOMPolicy=continue

[Install]
WantedBy=multi-user.target
"""


def service(
    context: typer.Context,
    run_flags: Annotated[
        list[str] | None, typer.Argument(metavar="[-- FLAG...]", help="Flags for `edgecore run`.")
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="Write the unit instead of printing it.")
    ] = False,
    unit_dir: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where --install writes edgecore.service.")
    ] = Path("/etc/systemd/system"),
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Print or install a systemd unit that keeps `edgecore run` running.

    Example:
      edgecore service --install
      edgecore service --install -- --config /etc/kubetether/edgecore.yaml
    """
    # The default is left out, since as a flag it would override the service's config file.
    own_flags = [] if data_dir == DEFAULT_DATA_DIR else [f"--data-dir={data_dir}"]
    flags = _checked(context, [*own_flags, *(run_flags or ())])
    if context.default_map is not None and not any(flag.startswith("--config=") for flag in flags):
        log.warning("the service will not read this config file; for that, write `-- --config FILE`")
    if re.search(r"""["'\\]""", sys.executable):
        raise UserError(
            f"systemd cannot start {sys.executable}",
            "install kubetether at a path with no quote or backslash",
        )
    # The colon keeps systemd from expanding $NAME.
    words = [f":{sys.executable}", "-P", "-m", "edgecore", "run", *flags]
    unit = _UNIT.format(mark=_MARK, command=" ".join(map(_quoted, words)))
    if not install:
        print(unit, end="")
        return
    _write(unit_dir / "edgecore.service", unit)
    print(f"wrote {unit_dir / 'edgecore.service'}; start it, now and at every boot, with:")
    print("  systemctl daemon-reload && systemctl enable edgecore && systemctl restart edgecore")


def _checked(context: Any, typed: list[str]) -> list[str]:
    """The flags as `--name=value`, with absolute paths, since a service starts in /."""
    run = context.parent.command.commands["run"]
    _check_values(run.make_context("run", list(typed), parent=context.parent).params)
    values = run.make_parser(context).parse_args(list(typed))[0]
    flags = []
    for flag in run.params:
        name, given = max(flag.opts, key=len), values.get(flag.name)
        if given is not None and flag.is_flag:
            flags.append(name if given else flag.secondary_opts[0])
        elif given is not None:
            for value in given if flag.multiple else [given]:
                if not value.isprintable():
                    raise UserError(f"{name} holds a character that cannot be printed", "leave it out")
                if flag.name == "proxy" and "@" in value:
                    raise UserError(
                        "--proxy contains a login, and every user can read a unit file",
                        "put it in `-- --config FILE`",
                    )
                flags.append(f"{name}={Path(value).absolute() if flag.type.name == 'path' else value}")
    return flags


def _check_values(values: dict[str, Any]) -> None:
    """A unit that can never start would be restarted for ever. Files are not read: they may come later."""
    from bus.address import parse_broker
    from bus.proxy import check_proxy
    from bus.topics import parse_topics
    from edgecore.identity.first_boot import check_join_flags
    from edgecore.images.choice import image_options
    from edgecore.images.mirror.address import parse_mirror_listen
    from edgecore.system.pod_address import parse_cluster_domain, parse_pod_address
    from kubetether.addresses import parse_listen
    from kubetether.sizes import parse_size

    for url in values["broker"] or ():
        parse_broker(url)
    parse_listen(values["listen"])
    parse_mirror_listen(values["mirror_listen"])
    parse_pod_address(values["pod_address"])
    parse_size(values["pod_api_limit"], "--pod-api-limit")
    parse_cluster_domain(values["cluster_domain"])
    parse_topics(values["topic_prefix"])
    check_proxy(values["proxy"])
    image_options(
        Path(),
        values["cri_endpoint"],
        values["insecure_registry"],
        values["pull_rate"],
        base_limit=values["image_base_limit"],
        release_after=values["release_images_after"],
    )
    if values["join"]:
        check_join_flags(values["join"], values["token_file"], values["node"])


def _quoted(word: str) -> str:
    """By the rules of systemd.syntax(7), which are not a shell's."""
    if re.fullmatch(r"[A-Za-z0-9_/.:=@+-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _write(path: Path, unit: str) -> None:
    from kubetether.files import write_private

    try:
        # KubeEdge's agent has a unit of the same name.
        if os.path.lexists(path) and not path.read_bytes().startswith(_MARK.encode()):
            raise UserError(f"{path} was not written by this command", "move it away, then repeat this")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, unit.encode())
        path.chmod(0o644)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}", "run as root, or give --unit-dir") from None
