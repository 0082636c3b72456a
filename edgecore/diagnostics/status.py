"""The node's status: read from the data folder, and from the running edgecore if it answers."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgecore.diagnostics.certificate_dates import validity
from edgecore.diagnostics.daemon_client import lock_if_stopped, query_daemon
from edgecore.diagnostics.findings import STATUS_PATH, DaemonStatus
from edgecore.identity.files import load_stored_identity
from edgecore.images.link.store import BaseStore
from edgecore.store import database
from edgecore.store.snapshot import open_snapshot
from edgecore.store.transfer_files import TransferFiles
from kubetether import __version__
from kubetether.durations import duration_in_words
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.sizes import format_size
from proto.items import split_kind
from proto.work.items import is_work

_ANSWER_SECONDS = 5
_MAX_LINE_LENGTH = 1000


class DeviceStatus(DaemonStatus, frozen=True):
    daemon: str = "running"  # or "stopped", or "silent"
    synced: bool = False  # at least once
    objects: dict[str, int] = msgspec.field(default_factory=dict)
    store_bytes: int = 0
    certificate_expires: datetime | None = None
    transfer_bytes: int = 0  # that have arrived of large objects which are not whole yet
    base_bytes: int = 0  # that bases and unfinished image transfers take


def query_status(data_dir: Path) -> DaemonStatus | None:
    """None if no edgecore runs on the folder. Raises UserError."""
    with lock_if_stopped(data_dir) as stopped:
        return None if stopped else query_daemon(data_dir, STATUS_PATH, DaemonStatus, _ANSWER_SECONDS)


def read_status(data_dir: Path) -> DeviceStatus:
    stored = load_stored_identity(data_dir)
    with lock_if_stopped(data_dir) as stopped:
        pass
    status = DeviceStatus(stored.node, __version__, stored.brokers, False, None, "", "", None, 0, [], "", "")
    if stopped:
        status = replace(status, daemon="stopped", fault="edgecore is not running")
    else:
        try:
            live = query_daemon(data_dir, STATUS_PATH, DaemonStatus, _ANSWER_SECONDS)
            status = DeviceStatus(*msgspec.structs.astuple(live))
        except UserError as error:
            status = replace(status, daemon="silent", fault=str(error))
    with suppress(ValueError):
        status = replace(status, certificate_expires=validity(stored.certificate.encode())[1])
    status = replace(status, transfer_bytes=sum(TransferFiles(data_dir).sizes().values()))
    with suppress(OSError):
        usage = BaseStore(data_dir).usage()
        status = replace(status, base_bytes=usage.size_bytes + usage.partial_bytes)
    return _with_store(status, data_dir)


def _with_store(status: DeviceStatus, data_dir: Path) -> DeviceStatus:
    path = data_dir / database.FILE_NAME
    files = [file for file in (path, database.with_suffix(path, "-wal")) if file.exists()]
    status = replace(status, store_bytes=sum(file.stat().st_size for file in files))
    if not files:
        return status
    try:
        with open_snapshot(data_dir) as snapshot:
            status = replace(status, synced=snapshot.state.unloaded is not None)
            counts = {kind: count for kind, count in snapshot.counts().items() if not is_work(kind)}
            status = replace(status, objects=counts)
            if status.daemon != "running":
                status = replace(status, outbox_depth=snapshot.report_count())
    except UserError as error:
        status = replace(status, store_error=status.store_error or str(error))
    return status


def status_lines(status: DeviceStatus) -> list[str]:
    running = status.daemon == "running"
    state = {"running": "running", "stopped": "not running", "silent": "not answering"}[status.daemon]
    connected = "connected" if status.broker_connected else "not connected"
    session = "unknown" if status.daemon == "silent" else "none"
    if status.session_seconds is not None:
        session = f"open for {duration_in_words(status.session_seconds)}"
    no_objects = (
        "none" if status.synced else "unknown" if status.store_error else "none: it has not synced yet"
    )
    objects = ", ".join(f"{count:,} {split_kind(kind)[1]}" for kind, count in status.objects.items())
    kubelet = {"alive": "running", "silent": "has stopped calling the local API"}.get(
        status.kubelet, "not seen"
    )
    ago = status.last_fault_seconds
    rows = {
        "Node": status.node,
        "edgecore": f"{status.version}, {state}" + ("" if running else "; this is from the data folder"),
        "Broker": f"{', '.join(status.brokers)} ({connected if running else 'as learned at join'})",
        "Session": f"{session}: {status.fault}" if status.fault else session,
        "Heartbeat": f"every {status.heartbeat_seconds} s" if status.heartbeat_seconds else "",
        "Last fault": "" if ago is None else f"{status.last_fault} ({duration_in_words(ago)} ago)",
        "Objects": objects or no_objects,
        "Arriving": f"{status.transfer_bytes // 1024:,} KiB of large objects"
        if status.transfer_bytes
        else "",
        "Damaged": ", ".join(status.withheld) + ("; withheld until sent again" if status.withheld else ""),
        "Refused": "; ".join(f"the status of {refusal}" for refusal in status.refused_statuses),
        "Outbox": f"{status.outbox_depth:,} {'waiting to be sent' if running else 'kept for the next session'}",
        "Work": (", ".join(status.running_work) or "none") if running else "",
        "Kubelet": kubelet if running else "",
        "Mirror": status.mirror
        + (f", bringing {', '.join(status.mirror_pulls)}" if status.mirror_pulls else ""),
        "Bases": f"{format_size(status.base_bytes)} on disk, for image deltas" if status.base_bytes else "",
        "Certificate": _expiry(status.certificate_expires),
        "Store": f"{status.store_bytes // 1024:,} KiB" + (status.store_error and f": {status.store_error}"),
    }
    return [f"{name:13}{printable(text, _MAX_LINE_LENGTH)}" for name, text in rows.items() if text]


def _expiry(end: datetime | None) -> str:
    if end is None:
        return "damaged"
    left_seconds = (end - datetime.now(UTC)).total_seconds()
    when = (
        f"in {duration_in_words(left_seconds)}"
        if left_seconds > 0
        else f"{duration_in_words(left_seconds)} ago"
    )
    return f"{'expires' if left_seconds > 0 else 'expired'} on {end:%Y-%m-%d}, {when} by this device's clock"
