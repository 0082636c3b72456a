"""Parses an ImagePrePullJob's spec. KubeEdge's CRD validates none of it, so all of it is validated here."""

import re

import msgspec

from cloudcore.controllers.annotations import PIN_ANNOTATION
from cloudcore.controllers.jobs.options import InvalidJob, JobOptions, read_count, read_options
from proto.json_struct import Json

_CHECKS = ("cpu", "mem", "disk")
_MAX_IMAGES = 100
_MAX_IMAGE_LENGTH = 512
_MAX_SECRETS = 20
_SECRET = re.compile(r"([a-z0-9][a-z0-9-]{0,62})/([a-z0-9][a-z0-9.-]{0,252})")


class PullSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    job: str
    images: tuple[str, ...]
    checks: tuple[str, ...]
    retries: int
    secrets: tuple[tuple[str, str], ...]  # namespace and name
    pin: bool = True


def read_spec(job: str, spec: Json, annotations: dict[str, str]) -> tuple[JobOptions, PullSpec]:
    fields = spec.get("imagePrePullTemplate") or {}
    images = tuple(dict.fromkeys(fields.get("images") or ()))
    if not images:
        raise InvalidJob("images is empty")
    if len(images) > _MAX_IMAGES or max(map(len, images)) > _MAX_IMAGE_LENGTH:
        raise InvalidJob(f"images exceeds the limit of {_MAX_IMAGES} names of {_MAX_IMAGE_LENGTH} characters")
    checks = tuple(dict.fromkeys(fields.get("checkItems", ["disk"])))
    if unknown := [check for check in checks if check not in _CHECKS]:
        raise InvalidJob(f"checkItems has {unknown[0][:40]!r}, which is none of {', '.join(_CHECKS)}")
    options = read_options(fields, tolerance="0.1", timeout_seconds=300)
    secrets = read_secrets(fields.get("imageSecrets") or "")
    retries = read_count(fields, "retryTimes", 0)
    return options, PullSpec(job, images, checks, retries, secrets, _read_pin(annotations))


def _read_pin(annotations: dict[str, str]) -> bool:
    text = annotations.get(PIN_ANNOTATION, "true")
    if (word := text.strip().lower()) not in ("true", "false"):
        raise InvalidJob(f'the annotation {PIN_ANNOTATION} is {text[:40]!r}, and not "true" or "false"')
    return word == "true"


def read_secrets(text: str) -> tuple[tuple[str, str], ...]:
    secrets: dict[tuple[str, str], None] = {}
    for entry in filter(None, (part.strip() for part in text.split(","))):
        if (match := _SECRET.fullmatch(entry)) is None:
            raise InvalidJob(f"imageSecrets has {entry[:100]!r}, which is not namespace/name")
        secrets[match[1], match[2]] = None
    if len(secrets) > _MAX_SECRETS:
        raise InvalidJob(f"imageSecrets exceeds the limit of {_MAX_SECRETS} Secrets")
    return tuple(secrets)
