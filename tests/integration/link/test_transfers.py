"""A large object on a slow link, with the real programs. tests/unit/lab/simulation has the slow cases."""

import base64
import random
import re

from edgecore.store.transfer_files import TransferFiles
from lab import manifests
from lab.waiting import until, until_equal

WIRE_BYTES = 600_000


def large(name):
    text = base64.b64encode(random.Random(name).randbytes(WIRE_BYTES)).decode()
    return manifests.config_map(name, {"text": text})


def parts_bytes(edge):
    return sum(TransferFiles(edge.data_dir).sizes().values())


def slow_edge(site, bits_per_second):
    edge = site.add_edge("till", relay=site.add_rate_limited_relay())
    site.api.create(manifests.config_map("prices", {"tea": "3"}))
    site.api.create(manifests.sync_policy("all"))
    until_equal(lambda: edge.api.names("ConfigMap"), {"prices"}, "the first object")
    edge.link.bits_per_second = bits_per_second
    return edge


def test_a_large_object_resumes_after_either_side_is_killed_or_restarted(site):
    edge = slow_edge(site, 800_000)
    before, wanted = edge.link.bytes_down, site.api.create(large("video"))
    until(lambda: parts_bytes(edge) > 0.3 * WIRE_BYTES, "the first parts")
    edge.link.refuse()
    edge.kill()
    edge.start()
    edge.link.restore()
    until(lambda: parts_bytes(edge) > 0.5 * WIRE_BYTES, "more parts")
    edge.link.refuse()
    assert site.cloud.stop() == 0 and parts_bytes(edge)
    site.cloud.start()
    edge.link.restore()
    until(lambda: edge.api.get("ConfigMap", "video")["data"] == wanted["data"], "the object")
    assert edge.link.bytes_down - before < 1.25 * WIRE_BYTES  # starting again even once would take 1.3 times
    until_equal(lambda: parts_bytes(edge), 0, "the parts to be removed")


def test_an_edit_passes_a_large_object_and_no_part_outlasts_its_object_or_its_node(site):
    edge = slow_edge(site, 64_000)
    site.api.create(large("video"))
    until(lambda: parts_bytes(edge), "the first part")
    site.api.patch("ConfigMap", "prices", {"data": {"tea": "4"}})
    until_equal(lambda: edge.api.get("ConfigMap", "prices")["data"], {"tea": "4"}, "the edit")
    assert edge.api.names("ConfigMap") == {"prices"}
    assert re.search(r"Arriving +[\d,]+ KiB of large objects", edge.edgecore("status").stdout)
    progress = r"ConfigMap \S+/video, since .*KiB left to send"
    until(lambda: re.search(progress, site.cloudcore("describe", "till").stdout), "the transfer to be shown")

    site.api.delete("ConfigMap", "video")
    until_equal(lambda: parts_bytes(edge), 0, "the parts to be removed")
    assert edge.link.bytes_down < WIRE_BYTES / 2

    site.api.create(large("another"))
    until(lambda: parts_bytes(edge), "the first part")
    site.api.delete("Node", edge.name)
    until(lambda: not (edge.data_dir / "transfers").exists(), "the purge to remove the parts")
