"""What the scenarios with images over the link share: cloudcore's flags, the jobs, and a changed file."""

import secrets
from collections.abc import Sequence

from lab import manifests
from lab.client import Client
from lab.site import Edge, Site
from lab.waiting import LabError, until

OVER_LINK = "--images-over-link"
PULL_SECONDS = 900
CHANGE_BYTES = 4096


def list_registry(site: Site, address: str) -> None:
    site.cloud.command.append(f"--image-registry=http://{address}")
    site.cloud.restart()


def start_pull(api: Client, image: str, nodes: Sequence[Edge]) -> str:
    """Returns the job's name."""
    name, names = f"pull-{secrets.token_hex(4)}", [node.name for node in nodes]
    api.create(
        manifests.prepull_job(
            name, [image], nodeNames=names, concurrency=len(names), timeoutSeconds=PULL_SECONDS
        )
    )
    return name


def wait_pulled(api: Client, job: str) -> None:
    """Raises LabError unless every node has the image."""
    status = until(
        lambda: manifests.ended_status(api.get("ImagePrePullJob", job)), "the job to end", PULL_SECONDS
    )
    if status["phase"] != "Completed" or status["failed"]:
        raise LabError(f"not every node pulled: {str(status)[:2000]}")


def pull(api: Client, image: str, nodes: Sequence[Edge]) -> None:
    wait_pulled(api, start_pull(api, image, nodes))


def changed_in_the_middle(content: bytes) -> bytes:
    middle = len(content) // 2
    return content[:middle] + secrets.token_bytes(CHANGE_BYTES) + content[middle + CHANGE_BYTES :]
