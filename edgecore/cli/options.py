"""Flags that several of edgecore's commands take."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kubetether.durations import parse_duration
from kubetether.errors import UserError
from proto.limits import HEARTBEAT_SECONDS, MAX_HEARTBEAT_SECONDS

DEFAULT_DATA_DIR = Path("/var/lib/kubetether")

DataDir = Annotated[
    Path,
    typer.Option(
        "--data-dir", metavar="FOLDER", help="The folder that holds this node's identity and store."
    ),
]

JoinUrl = Annotated[
    str | None,
    typer.Option(
        "--join", metavar="URL", help="Join at this address first, unless the data folder has an identity."
    ),
]

TokenFile = Annotated[
    Path | None,
    typer.Option("--token-file", metavar="FILE", help="A file with what `cloudcore token` printed."),
]

RemoveTokenFile = Annotated[
    bool, typer.Option("--remove-token-file", help="Remove the --token-file once the device has joined.")
]

NodeName = Annotated[
    str | None,
    typer.Option(
        "--node",
        metavar="NAME",
        help="The name to join as. Default: the name it last joined as, or else the lower-cased hostname.",
    ),
]

CriEndpoint = Annotated[
    str | None,
    typer.Option(
        "--cri-endpoint",
        metavar="SOCKET",
        help="The container runtime, as unix:///PATH, or `none` for the embedded image store. "
        "Default: the first usual socket that exists, or else the embedded store.",
    ),
]

InsecureRegistry = Annotated[
    list[str] | None,
    typer.Option(
        "--insecure-registry",
        metavar="HOST:PORT",
        help="A registry that the embedded store reads over plain HTTP. Repeat for several.",
    ),
]

PullRate = Annotated[
    str | None,
    typer.Option(
        "--pull-rate",
        metavar="RATE",
        help="The download limit of the embedded store and of --images-over-link, in bytes a second, "
        "such as 500K or 2MiB. Default: no limit.",
    ),
]

ImagesOverLink = Annotated[
    bool,
    typer.Option(
        "--images-over-link",
        help="Get images from cloudcore, as deltas against what this node has, and contact no registry.",
    ),
]

MirrorListen = Annotated[
    str | None,
    typer.Option(
        "--mirror-listen",
        metavar="HOST:PORT",
        help="Where, on loopback, --images-over-link serves containerd as its registry mirror. "
        "Default: 127.0.0.1:10552, or a free port if --listen has port 0.",
    ),
]

PodAddress = Annotated[
    str | None,
    typer.Option(
        "--pod-address",
        metavar="IP",
        help="A link-local address, such as 169.254.20.10, at which edgecore serves pods their DNS and API. "
        "Give the same to `run` and `kubelet-config`.",
    ),
]

ClusterDomain = Annotated[
    str,
    typer.Option("--cluster-domain", metavar="DOMAIN", help="The cluster's DNS domain, for --pod-address."),
]

ResolvConf = Annotated[
    Path,
    typer.Option(
        "--resolv-conf",
        metavar="FILE",
        help="The file with the resolvers for names outside the cluster. "
        "If it names systemd-resolved, the resolvers behind that are used.",
    ),
]

MaxUsedPercent = Annotated[
    float,
    typer.Option(
        "--max-used-percent",
        metavar="PERCENT",
        help="A job's cpu, mem and disk checks fail above this, and images over the link fill no disk past it.",
    ),
]


def _heartbeat_seconds(text: str) -> int:
    with suppress(UserError):
        seconds = round(parse_duration(str(text), "--heartbeat").total_seconds())
        if HEARTBEAT_SECONDS <= seconds <= MAX_HEARTBEAT_SECONDS:
            return seconds
    limits = f"from {HEARTBEAT_SECONDS}s to {MAX_HEARTBEAT_SECONDS // 60}m"
    raise typer.BadParameter(f"{str(text)[:40]!r} is not a duration {limits}, such as 100s or 3m30s")


Heartbeat = Annotated[
    int | None,
    typer.Option(
        "--heartbeat",
        metavar="DURATION",
        parser=_heartbeat_seconds,
        help="The heartbeat, from 20s to 10m, for a NAT that forgets a connection sooner or later than most.",
    ),
]
