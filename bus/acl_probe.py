"""Checks whether the broker's ACL is the reason that a peer never answers.

Only evidence from the broker itself counts, so a peer that is merely down is never reported as a denial.
"""

from collections.abc import Awaitable, Callable

from bus.client import MqttClient
from proto.transport.frames import NO_SESSION, Frame, FrameType

_PROBE_FRAME = Frame(FrameType.RESET, NO_SESSION).encode()  # harmless to whoever receives it
_NOT_AUTHORIZED = 0x87
_FIRST_FAILURE_CODE = 0x80
_ACK_SECONDS = 10.0
_ECHO_SECONDS = 2.0
_ECHO_ATTEMPTS = 2
_WILDCARD_SUBSTITUTE = "0"  # stands in for a filter's wildcard


async def find_acl_denial(
    client: MqttClient,
    publish_topic: str,
    subscribe_topic: str,
    before_publish: Callable[[], Awaitable[None]] | None,
) -> str | None:
    """Needs MQTT 5, whose PUBACK gives a reason. Raises TimeoutError if the broker gives none in time."""

    async def publish_probe(topic: str) -> int:
        if before_publish:
            await before_publish()
        return await client.publish_acked(topic, _PROBE_FRAME, _ACK_SECONDS)

    if await publish_probe(publish_topic) == _NOT_AUTHORIZED:
        return f"the broker's ACL denies publishing to {publish_topic}"
    # Mosquitto grants any subscription and then withholds the messages. Only a message to ourselves shows
    # that.
    echo_topic = subscribe_topic.replace("+", _WILDCARD_SUBSTITUTE)
    with client.expect_echo(_PROBE_FRAME) as received:
        for _ in range(_ECHO_ATTEMPTS):
            if await publish_probe(echo_topic) >= _FIRST_FAILURE_CODE:
                return None
            if await client.wait_for(received, _ECHO_SECONDS):
                return None
    return f"the broker's ACL denies reading {subscribe_topic}"
