import pytest

from proto.capabilities import ALL_CAPABILITIES, CURRENT_TERMS, Capability, Terms, grant, read_grant
from proto.errors import ProtocolError
from proto.messages import Hello, Welcome


def hello(*offer):
    return Hello(1, bytes(32), "till", "1.0", b"", b"", *offer)


def test_the_bits_are_those_of_the_protocol_page():
    assert {bit.name: bit.value for bit in ALL_CAPABILITIES} == {
        "TRANSFERS": 1,
        "STREAMS": 2,
        "SLOW_HEARTBEAT": 4,
        "CLOCK": 8,
        "STATUS_EDITS": 16,
        "DEVICE_STATUS": 32,
        "VOLUME_REFRESH": 64,
        "IMAGES_OVER_LINK": 128,
        "NEEDED_IMAGES": 256,
    }


def test_a_released_peer_gets_the_released_terms():
    assert grant(hello()) == read_grant(Welcome(1), Terms(ALL_CAPABILITIES, 220)) == Terms(Capability(0), 20)


def test_the_bits_of_a_later_release_are_not_granted():
    assert grant(hello(2**63 - 1, 20)) == CURRENT_TERMS


@pytest.mark.parametrize(
    ("offer", "granted"), [((4, 0), 20), ((4, 220), 220), ((4, 10**9), 600), ((3, 220), 20)]
)
def test_a_device_cannot_choose_any_heartbeat(offer, granted):
    assert grant(hello(*offer)).heartbeat_seconds == granted


@pytest.mark.parametrize("welcome", [Welcome(1, 2**40, 20), Welcome(1, 4, 21), Welcome(1, 4, 1)])
def test_a_grant_beyond_the_offer_is_refused(welcome):
    with pytest.raises(ProtocolError, match="did not offer"):
        read_grant(welcome, CURRENT_TERMS)
