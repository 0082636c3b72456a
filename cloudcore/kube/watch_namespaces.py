"""What cloudcore says of a namespace that `--watch-namespace` leaves out."""

from collections.abc import Iterable

NOT_WATCHED = "NamespaceNotWatched"
REMEDY = "add it to --watch-namespace, or to the chart's watchNamespaces"


def not_watched_cause(namespaces: Iterable[str]) -> str:
    return f"cloudcore does not watch the namespace {' or '.join(sorted(namespaces))}"


def not_watched_message(namespaces: Iterable[str]) -> str:
    return f"{not_watched_cause(namespaces)}: {REMEDY}"
