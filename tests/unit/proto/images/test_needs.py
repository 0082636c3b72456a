from proto.images.exchange import (
    BaseImage,
    Inventory,
    InventoryImage,
    PartialPayload,
    pack_request,
    unpack_request,
)
from proto.images.layers import chain_ids
from proto.images.needs import layers_request
from proto.work.image_names import parse_reference

A, B, C, D, TOP = (f"sha256:{letter * 64}" for letter in "abcde")
TILL = parse_reference("r.example/till:2")


def request(diff_ids, **inventory):
    return layers_request(Inventory(("linux/amd64",), **inventory), TILL, TOP, diff_ids)


def test_a_layer_is_asked_for_unless_it_is_a_base_or_unpacked_above_the_same_layers():
    unpacked = frozenset(chain_ids([A, C]))
    assert request([A, B, C, D, D], bases=frozenset({B}), unpacked=unpacked).layers == (2, 3)


def test_bases_of_the_same_repository_come_first_and_each_is_named_once():
    other, own = f"r.example/till-web@{TOP}", f"r.example/till@{TOP}"
    images = InventoryImage(other, TOP, (A, B)), InventoryImage(own, TOP, (A, C))
    asked = request([D], images=images, bases=frozenset({A, B}))
    assert asked.bases == (BaseImage(own, (0,)), BaseImage(other, (1,)))


def test_only_the_partial_payloads_of_missing_layers_are_named():
    wanted, other = PartialPayload(A, TOP, 5), PartialPayload(B, TOP, 5)
    asked = request([A], partial=(wanted, other))
    assert unpack_request(pack_request(asked)).partial == (wanted,)


def test_blobs_are_named_as_bases_only_within_the_limit_and_upper_layers_first():
    own = f"r.example/till@{TOP}"
    held = {"images": (InventoryImage(own, TOP, (A, B, C)),), "bases": frozenset({A, B, C})}
    asked = request([D], **held, adoptable={B: 60, C: 50}, base_limit_bytes=100)
    assert asked.bases == (BaseImage(own, (0, 2)),)
