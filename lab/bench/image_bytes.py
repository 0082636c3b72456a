"""The IP bytes of images that go over the link into containerd, beside a device that pulls them from the registry."""

import json
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from edgecore.images.link.folder import bases_folder
from lab.bench.figures import BYTES, PERCENT, TIMES, Figure
from lab.bench.image_jobs import OVER_LINK, changed_in_the_middle, list_registry, pull
from lab.bench.meters import bytes_once_quiet
from lab.bench.pod_nodes import DIRECT, EDGE
from lab.bench.real_layers import ADDED_PACKAGE, DEBIAN, WHEELS, cached_releases
from lab.images import GzipLayer, Layer
from lab.waiting import LabError
from lab.world.device import Device, DeviceSpec
from lab.world.shop import Shop

_FILE_BYTES = 20_000_000


class _Transfer(NamedTuple):
    layer_bytes: int  # in the registry; the others are IP bytes
    predicted_bytes: int
    link_bytes: int
    direct_bytes: int
    disk_bytes: int  # that the bases grew by

    @property
    def context(self) -> str:
        return f"a direct pull: {self.direct_bytes:,} B; the gzip layer: {self.layer_bytes:,} B"


class _Devices:
    def __init__(self, shop: Shop) -> None:
        self._shop = shop
        list_registry(shop.site, shop.world.registry.address)
        self._edge, self._direct = shop.add_devices(
            DeviceSpec(EDGE, [OVER_LINK], start_kubelet=False), DeviceSpec(DIRECT, start_kubelet=False)
        )
        self._edge.machine.link.limit([shop.site.broker.port])

    def send(self, name: str, layer: Layer) -> _Transfer:
        registry = self._shop.world.registry
        image = registry.push(name, [layer])
        (blob,) = registry.images.pop(image).layers
        predicted, disk_before = self._predict(image), self._disk_bytes()
        link, direct = (self._ip_bytes(image, device) for device in (self._edge, self._direct))
        return _Transfer(len(blob.content), predicted, link, direct, self._disk_bytes() - disk_before)

    def _predict(self, image: str) -> int:
        site = self._shop.site
        flags = [f"--selector=kubernetes.io/hostname={EDGE}", f"--server={site.cloud.url}", "--output=json"]
        (node,) = json.loads(site.cloudcore("image", "cost", image, *flags).stdout)["nodes"]
        return int(node["bytes"])

    def _ip_bytes(self, image: str, device: Device) -> int:
        before = bytes_once_quiet(device.machine.link)
        pull(self._shop.api, image, [device])
        if image not in device.machine.containerd.images():
            raise LabError(f"the job has ended, and containerd on {device.name} lacks {image}")
        return bytes_once_quiet(device.machine.link) - before

    def _disk_bytes(self) -> int:
        return sum(path.stat().st_blocks * 512 for path in bases_folder(self._edge.data_dir).rglob("*"))


def updates(shop: Shop) -> Iterator[Figure]:
    devices, content = _Devices(shop), secrets.token_bytes(_FILE_BYTES)
    first = {"20 MB file": devices.send("file:1", content)}
    second = {"20 MB file": (sent := devices.send("file:2", changed_in_the_middle(content)))}
    yield Figure("4 KB changed in the middle of a 20 MB file", sent.link_bytes, 60_000, BYTES, sent.context)
    for name in (*WHEELS, DEBIAN):
        if not (releases := cached_releases(name)):
            continue
        first[name] = devices.send(f"{name}:1", GzipLayer(releases.old))
        second[name] = sent = devices.send(f"{name}:2", GzipLayer(releases.new))
        if name == DEBIAN:
            yield _rebuilt_root(sent, releases.added_package.stat().st_size)
        else:
            measure = "{} {} to {}, as a share of the gzip layer".format(name, *WHEELS[name])
            share = 100 * sent.link_bytes / sent.layer_bytes
            yield Figure(measure, share, 4, PERCENT, f"{sent.link_bytes:,} B; {sent.context}")
    yield _worst(
        "A first image, against a direct pull",
        {name: (sent.link_bytes, sent.direct_bytes) for name, sent in first.items()},
        1.1,
    )
    yield _prediction_error([*first.values(), *second.values()])
    yield _worst(
        "Disk that a base takes on the device, against the gzip layer",
        {name: (sent.disk_bytes, sent.layer_bytes) for name, sent in first.items()},
        None,
    )


def _rebuilt_root(sent: _Transfer, package_bytes: int) -> Figure:
    return Figure(
        f"A Debian root with new timestamps and the package `{ADDED_PACKAGE}`",
        sent.link_bytes,
        package_bytes + 0.02 * sent.layer_bytes,
        BYTES,
        f"the package: {package_bytes:,} B; {sent.context}",
    )


def _worst(measure: str, pairs: dict[str, tuple[int, int]], limit: float | None) -> Figure:
    context = "; ".join(f"{name}: {ours:,} B for {theirs:,} B" for name, (ours, theirs) in pairs.items())
    return Figure(
        measure, max(ours / theirs for ours, theirs in pairs.values()), limit, TIMES, f"worst of {context}"
    )


def _prediction_error(transfers: list[_Transfer]) -> Figure:
    errors = {100 * abs(sent.predicted_bytes / sent.link_bytes - 1): sent for sent in transfers}
    worst = errors[max(errors)]
    return Figure(
        "`cloudcore image cost` differs from what was then sent by",
        max(errors),
        10,
        PERCENT,
        f"worst of {len(transfers)} images: {worst.predicted_bytes:,} B for {worst.link_bytes:,} B; "
        f"best: {min(errors):.1f}%",
    )
