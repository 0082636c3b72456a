"""Checks of the clock, the disk and the container runtime. They are independent of the link."""

import os
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from bus.registry.errors import ImageError
from edgecore.diagnostics.certificate_dates import validity
from edgecore.images.checks import disk_used_percent
from edgecore.images.choice import NO_RUNTIME, ImageOptions, choose_backend, runtime_endpoint
from kubetether.durations import duration_in_words
from kubetether.errors import UserError
from proto.limits import MIB

_MAX_SKEW_SECONDS = 300  # as for the Node's ClockSkew
_MIN_FREE_BYTES = 16 * MIB  # the largest object, in the store and in its log, twice over
_SET_CLOCK = "set the clock, as with `timedatectl set-ntp true`: sync does not need it, but registries do"


class CheckWarning(UserError):
    """A problem worth fixing, though nothing has failed."""


def check_clock(certificate: bytes, skew_seconds: float | None) -> str:
    if skew_seconds is not None:
        if abs(skew_seconds) > _MAX_SKEW_SECONDS:
            direction = "ahead of" if skew_seconds > 0 else "behind"
            raise UserError(
                f"the clock is {duration_in_words(skew_seconds)} {direction} cloudcore's", _SET_CLOCK
            )
        return f"{duration_in_words(skew_seconds)} from cloudcore's"
    now, (start, end) = datetime.now(UTC), validity(certificate)
    says = f"the clock says {now:%Y-%m-%d %H:%M} UTC"
    if (start - now).total_seconds() > _MAX_SKEW_SECONDS:
        raise UserError(f"{says}, before the certificate's start on {start:%Y-%m-%d}", _SET_CLOCK)
    if now > end:
        raise UserError(
            f"{says}, after the certificate's end on {end:%Y-%m-%d}",
            f"if that is the time, `edgecore run` renews it; if not, {_SET_CLOCK}",
        )
    return "within the certificate's dates; cloudcore's time is not known"


def check_disk(data_dir: Path, store_error: str, max_used_percent: float) -> str:
    remedy = f"make room on the disk of {data_dir}, and check that edgecore's user can write there"
    try:
        free_bytes, used_percent = shutil.disk_usage(data_dir).free, disk_used_percent(data_dir)
        with tempfile.TemporaryFile(dir=data_dir, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(f"cannot write in {data_dir}: {error.strerror}", remedy) from None
    except ValueError as error:
        raise CheckWarning(
            f"cannot measure the disk: {error}", "monitor its free space some other way"
        ) from None
    room = f"{free_bytes // MIB:,} MiB free, {used_percent:.0f}% used"
    if store_error or free_bytes < _MIN_FREE_BYTES:
        raise UserError(store_error or f"the disk is nearly full: {room}", remedy)
    if used_percent > max_used_percent:
        raise CheckWarning(
            f"{room}, so a pre-pull to this disk fails", "make room, or raise --max-used-percent"
        )
    return room


async def check_runtime(options: ImageOptions) -> str:
    try:
        name = await choose_backend(options).name()
    except ImageError as error:
        raise UserError(
            str(error), "start it and let edgecore's user reach its socket, or correct --cri-endpoint"
        ) from None
    if options.over_link and (endpoint := runtime_endpoint(options)) != NO_RUNTIME:
        from edgecore.images.containerd.snapshots import cri_snapshotter

        try:
            name += f", with its {await cri_snapshotter(endpoint)} snapshotter"
        except ImageError as error:
            raise UserError(
                str(error), "give --cri-endpoint a containerd, or leave out --images-over-link"
            ) from None
    return f"images go to {name}"
