"""The cloud's end of one session with an edgecore, from its TLS handshake until it ends."""

from collections.abc import Callable

from cryptography import x509

from bus.streams import SessionStreams
from bus.timer import DeadlineTimer
from cloudcore.hub.rations import NodeRations
from cloudcore.trust.certificates import key_fingerprint
from proto.limits import KIB
from proto.messages import Health
from proto.sync.cloud import CloudSync
from proto.transport.listener import Authenticated
from proto.transport.pieces import NEVER

_UNADMITTED_BYTES = 64 * KIB  # until its Welcome, an edgecore sends only acks


class Peer:
    def __init__(self, node_id: str, authenticated: Authenticated, wake: Callable[["Peer"], None]) -> None:
        self.id = node_id
        self.name = authenticated.hello.node  # not verified until the peer is admitted
        self.hello = authenticated.hello
        self.session = authenticated.session
        self.certificate = x509.load_der_x509_certificate(authenticated.certificate)
        self.fingerprint = key_fingerprint(self.certificate.public_key())
        self.renew_at = NEVER  # on the wall clock
        self.authenticated_at = authenticated.session.pieces.received_at
        self.admitted = False
        self.unadmitted_room_bytes = _UNADMITTED_BYTES  # for its frames while it is not admitted
        self.rations = NodeRations()  # its node's, once it is admitted
        self.waiting_health: Health | None = None  # the latest, while the ration of health is used up
        self.ends_at = NEVER  # set once it has been sent a Close
        self.sync: CloudSync | None = None
        self.streams: SessionStreams | None = None
        self.timer = DeadlineTimer(self.wake)
        self._wake = wake

    def wake(self) -> None:
        """Has the hub serve this peer soon."""
        self._wake(self)

    def end_streams(self) -> None:
        streams, self.streams = self.streams, None
        if streams:
            streams.end()

    @property
    def closing(self) -> bool:
        return self.ends_at != NEVER
