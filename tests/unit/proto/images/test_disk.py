from proto.images.disk import disk_uses
from proto.images.exchange import Inventory, PlannedLayer

A, B, C = (f"sha256:{letter * 64}" for letter in "abc")


def test_a_blob_that_becomes_a_base_takes_disk_once():
    layers = [(PlannedLayer(position, C, 10, 5000, bases=(A,)), 1000) for position in range(2)]
    without, with_blobs = (
        disk_uses(Inventory(("linux/amd64",), adoptable=blobs), layers) for blobs in ({}, {A: 700, B: 900})
    )
    assert with_blobs.own.needed_bytes - without.own.needed_bytes == 700
