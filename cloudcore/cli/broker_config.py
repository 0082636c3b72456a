"""`cloudcore broker-config`."""

import asyncio
import grp
import os
import pwd
import re
import shlex
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

from bus.flags import TopicPrefix
from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from kubetether.addresses import parse_host
from kubetether.errors import UserError

if TYPE_CHECKING:
    from bus.tls import Credentials
    from cloudcore.trust.mosquitto import BrokerOptions, FileOwner

DEFAULT_MEMORY_MIB = 512  # the limit of the chart's Mosquitto

_ID = re.compile(r"[0-9]{1,9}")


def broker_config(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the files.")],
    host: Annotated[
        list[str],
        typer.Option(metavar="NAME", help="A host name or IP address of the broker. Repeat for several."),
    ],
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="PORT", help="The broker's port.")] = 8883,
    bind: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The address to listen on. Default: all addresses.")
    ] = None,
    topic_prefix: TopicPrefix = None,
    path_in_broker: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="The folder's path as Mosquitto sees it, such as in a container."
        ),
    ] = None,
    owner: Annotated[
        str | None,
        typer.Option(
            metavar="USER[:GROUP]",
            help="The user that Mosquitto runs as, who will own the files. Needs root.",
        ),
    ] = None,
    memory_mib: Annotated[
        int,
        typer.Option(
            min=1, max=2**26, metavar="N", help="The memory that Mosquitto has, in MiB. Its queues get half."
        ),
    ] = DEFAULT_MEMORY_MIB,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Write a Mosquitto configuration in which only cloudcore and the nodes may connect, each to its own topics.

    It is safe to repeat, and never writes the CA's key.

    Example:
      cloudcore broker-config --out broker --host broker.example.com
      mosquitto -c broker/mosquitto.conf
    """
    from bus.topics import parse_topics
    from cloudcore.trust.mosquitto import BrokerOptions, write_folder

    hosts = [parse_host(name, "--host") for name in host]
    address = parse_host(bind, "--bind") if bind else None
    topics = parse_topics(topic_prefix)
    inside = _folder_in_broker(path_in_broker or str(out.absolute()))
    chosen = _chosen_owner(owner) if owner else None
    credentials = asyncio.run(_issue(kubeconfig, system_namespace, hosts))
    try:
        out.mkdir(parents=True, exist_ok=True)
        if chosen and chosen.uid != out.stat().st_uid:
            os.chown(out, chosen.uid, chosen.gid)
        setup = BrokerOptions(inside, port, address, topics, chosen or _usual_owner(out), memory_mib)
        write_folder(out, setup, credentials)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}", "give another --out") from None
    _print_next_steps(out, hosts[0], setup)


async def _issue(kubeconfig: Path | None, namespace: str, hosts: list[str]) -> "Credentials":
    from cloudcore.kube.api import connect
    from cloudcore.trust.authority import load_authority

    async with connect(kubeconfig) as api:
        await api.check()
        return (await load_authority(api, namespace)).issue_broker(hosts)


def _folder_in_broker(text: str) -> PurePosixPath:
    if not text.startswith("/") or not text.isprintable():
        raise UserError(
            f"Mosquitto's configuration cannot name the folder {text!r}",
            "give --path-in-broker as an absolute path on one line",
        )
    return PurePosixPath(text)


def _chosen_owner(text: str) -> "FileOwner":
    from cloudcore.trust.mosquitto import FileOwner

    user, _, group = text.partition(":")
    try:
        if _ID.fullmatch(user):  # a user of the broker's container, which need not exist on this host
            owner = FileOwner(int(user), int(user), None if int(user) else "root")
        else:
            entry = pwd.getpwnam(user)
            owner = FileOwner(entry.pw_uid, entry.pw_gid, entry.pw_name)
        if group:
            owner = owner._replace(gid=int(group) if _ID.fullmatch(group) else grp.getgrnam(group).gr_gid)
    except KeyError:
        raise UserError(f"--owner {text!r} is unknown here", "give numbers, as in 1883:1883") from None
    if os.geteuid() not in (0, owner.uid):
        raise UserError(
            "only root can change the files' owner", f"run this as root, or as {user} without --owner"
        )
    return owner


def _usual_owner(folder: Path) -> "FileOwner":
    """Root gives the files to the folder's owner, so that Mosquitto can still read them after a second run."""
    from cloudcore.trust.mosquitto import FileOwner

    if os.geteuid() != 0:
        return FileOwner(os.geteuid(), os.getegid())
    status = folder.stat()
    return FileOwner(status.st_uid, status.st_gid, None if status.st_uid else "root")


def _print_next_steps(out: Path, host: str, setup: "BrokerOptions") -> None:
    from bus.address import BrokerAddress
    from bus.topics import Topics
    from cloudcore.trust.mosquitto import CONFIG_NAME

    run = ["cloudcore", "run", "--broker", str(BrokerAddress("mqtts", host, setup.port, ""))]
    if setup.topics != Topics():
        run += ["--topic-prefix", setup.topics.prefix]
    print(f"Wrote Mosquitto's configuration, certificate, key and ACL to {out}.")
    if setup.owner.uid == 0:
        print(
            "root owns them, so Mosquitto will keep running as root. To avoid that, repeat with --owner mosquitto."
        )
    else:
        print(f"Only user {setup.owner.name or setup.owner.uid} can read them; for another, use --owner.")
    print("Next, start or restart the broker, and run cloudcore:")
    print(f"  {shlex.join(['mosquitto', '-c', str(setup.folder_in_broker / CONFIG_NAME)])}")
    print(f"  {shlex.join(run)}")
