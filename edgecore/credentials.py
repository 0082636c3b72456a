"""Keeps the device's certificate and CA bundle current, with no visit.

cloudcore sends new ones inside the session. A device that is refused before it has a session, because it was
away past its expiry or through a rotation, asks over HTTPS. Its own clock decides none of this.
"""

import asyncio
import dataclasses
import logging
from pathlib import Path

from bus.tls import client_context
from bus.uplink import Uplink
from edgecore.identity import Identity, save_identity
from kubetether.backoff import Backoff
from kubetether.errors import UserError
from kubetether.logs import Fault
from proto.dialer import HANDSHAKE_FAILED, Ended, Event, Opened
from proto.messages import Renewal

log = logging.getLogger(__name__)


class CredentialKeeper:
    def __init__(self, identity: Identity, data_dir: Path, uplink: Uplink, proxy: str | None) -> None:
        self._identity = identity
        self._data_dir = data_dir
        self._uplink = uplink
        self._proxy = proxy
        self._refused = asyncio.Event()
        self._backoff = Backoff(4, 300)
        self._fault = Fault(log)
        uplink.on_event.append(self._on_event)
        uplink.link.on_refused = self._refused.set

    async def run(self) -> None:
        while await self._refused.wait():
            from edgecore.renewal import renew_over_https

            try:
                self._use(await renew_over_https(self._identity, self._data_dir, self._proxy))
            except UserError as error:
                self._fault.report(f"cannot renew the certificate: {error}")
            else:
                self._uplink.link.reconnect()
                self._refused.clear()
            await asyncio.sleep(self._backoff.next())

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Opened):
            self._refused.clear()
            self._backoff.reset()
        elif isinstance(event, Ended) and event.reason == HANDSHAKE_FAILED:
            self._refused.set()
        elif isinstance(event, Renewal):
            credentials = self._identity.credentials._replace(
                bundle=event.bundle, certificate=event.certificate
            )
            identity = dataclasses.replace(self._identity, credentials=credentials)
            try:
                client_context(credentials.bundle, credentials)  # what cannot be loaded must not be saved
                save_identity(self._data_dir, identity)
            except (OSError, ValueError) as error:
                self._fault.report(f"cannot keep the new certificate: {error}")
            else:
                self._use(identity)

    def _use(self, identity: Identity) -> None:
        self._identity = identity
        self._fault.clear("the certificate can be renewed again")
        log.info("the certificate is renewed")
        self._uplink.use(identity.credentials)
