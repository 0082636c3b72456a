"""Flags that several of cloudcore's commands take."""

import re
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_SYSTEM_NAMESPACE = "kubetether"


def _check_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise typer.BadParameter(f"{name!r} is not up to 63 lower-case letters, digits and inner dashes")
    return name


def _check_namespaces(names: list[str] | None) -> list[str]:
    return [_check_namespace(name) for name in names or ()]


Kubeconfig = Annotated[
    Path | None,
    typer.Option(
        "--kubeconfig",
        metavar="FILE",
        help="The cluster to use. Default: KUBECONFIG, ~/.kube/config, then the pod's service account.",
    ),
]

SystemNamespace = Annotated[
    str,
    typer.Option(
        "--system-namespace",
        metavar="NAME",
        help="The namespace that holds cloudcore's CA and join tokens.",
        callback=_check_namespace,
    ),
]

WatchNamespaces = Annotated[
    list[str] | None,
    typer.Option(
        "--watch-namespace",
        metavar="NAME",
        help="A namespace whose objects cloudcore serves. Repeat for several. Default: all.",
        callback=_check_namespaces,
    ),
]

Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="cloudcore's HTTPS address, to use instead of those that it publishes in the cluster.",
    ),
]
