"""Service account tokens: fetched when a pod arrives, cached on disk, and served from there while offline.

A token's age is measured on the monotonic clock, so one from an earlier process has no known age and is refreshed
when it is next requested. edgecore never issues a token itself: a pod that has none yet waits for the link.
"""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bus.uplink import Uplink
from edgecore.agent.calls import CallFailed, CloudCaller
from edgecore.kubelet.token_files import TokenFiles
from edgecore.localapi.errors import StatusError
from edgecore.localapi.writes import WriteRequest, WriteRoutes
from edgecore.store import Store, StoreError, Withheld, store_backoff
from edgecore.store import pods as stored_pods
from edgecore.store.history import Change
from kubetether.logs import WarnOnce, printable
from kubetether.waiting import wait_at_most
from proto.json_struct import JsonStruct
from proto.messages import CloseReason
from proto.rpc import (
    DEFAULT_TOKEN_SECONDS,
    MAX_BODY_BYTES,
    TOKEN_CALL,
    ServiceAccountToken,
    TokenRequest,
    is_caused_by_deletion,
    pod_token_requests,
)
from proto.sync.status_overlay import POD, PODS_COMPLETE
from proto.transport.dialer import SessionEnded, SessionOpened

log = logging.getLogger(__name__)

_MAX_FETCHES = 1024
_REFRESH_WAIT_SECONDS = 2.0  # how long to wait for the cloud when a cached token exists
_CACHED_EXPIRY_SECONDS = 60  # so short that the kubelet asks again whenever it next syncs the pod
_RETRY_REFUSED_SECONDS = 600
_RESYNC_SECONDS = 60
# The kubelet asks again at 80% of a token's life, or after a day, and must get a new one then.
_FRESH_SHARE = 0.7
_MAX_FRESH_SECONDS = 20 * 3600


class _BoundObjectRef(JsonStruct, frozen=True):
    kind: str
    name: str
    uid: str


class _TokenRequestSpec(JsonStruct, frozen=True):
    bound_object_ref: _BoundObjectRef | None = None
    audiences: tuple[str, ...] | None = None
    expiration_seconds: int | None = None


class _TokenRequestBody(JsonStruct, frozen=True):
    spec: _TokenRequestSpec


class _FetchedToken(NamedTuple):
    token: ServiceAccountToken
    at: float

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.at < min(_FRESH_SHARE * self.token.seconds, _MAX_FRESH_SECONDS)


class _Fetch(NamedTuple):
    task: asyncio.Task[CallFailed | None]
    started_at: float


class TokenManager:
    def __init__(self, uplink: Uplink, caller: CloudCaller, store: Store, data_dir: Path, node: str) -> None:
        self._uplink = uplink
        self._caller = caller
        self._store = store
        self._node = node
        self._files = TokenFiles(data_dir)
        self._disk = asyncio.Lock()
        self._fetched: dict[TokenRequest, _FetchedToken] = {}
        self._unsaved: set[TokenRequest] = set()
        self._fetches: dict[TokenRequest, _Fetch] = {}
        self._refused_at: dict[TokenRequest, float] = {}
        self._requests_by_pod: dict[str, set[TokenRequest]] = {}  # by pod UID; a pod's volumes never change
        self._wake = asyncio.Event()
        self._node_deleted = False
        self._disk_warning = WarnOnce(log)
        self._cloud_warning = WarnOnce(log)

    def routes(self) -> WriteRoutes:
        return {("POST", "v1/serviceaccounts/token"): self._serve}

    async def run(self) -> None:
        save_backoff = store_backoff()
        try:
            while True:
                with self._store.history.follow(POD, self._store.history.version) as cursor:
                    self._wake = cursor.wake
                    await self._reconcile()
                    if not self._unsaved:
                        save_backoff.reset()
                    # The resync covers a store that was replaced meanwhile, and a fetch that failed.
                    await wait_at_most(cursor.wake, save_backoff.next() if self._unsaved else _RESYNC_SECONDS)
        finally:
            for fetch in self._fetches.values():
                fetch.task.cancel()

    async def forget(self) -> None:
        """The Node was deleted. No token is being written once this returns."""
        await self._keep_only(set())

    def has_handed_out(self, request: TokenRequest, token: str) -> bool:
        fetched = self._fetched.get(request)  # it is not on disk if the disk is full
        is_latest = fetched and hmac.compare_digest(
            fetched.token.text.encode(), token.encode(errors="replace")
        )
        return is_latest or self._files.has_held(request, token)

    def on_store_changed(self, changes: list[Change]) -> None:
        if any(change.key == PODS_COMPLETE for change in changes):
            self._wake.set()

    def on_session_opened(self, _: SessionOpened) -> None:
        self._node_deleted = False
        self._refused_at.clear()
        self._wake.set()

    def on_session_ended(self, ended: SessionEnded) -> None:
        if ended.reason == CloseReason.NODE_DELETED:
            self._node_deleted = True

    async def _reconcile(self) -> None:
        if self._node_deleted:
            self._unsaved.clear()
            return
        for request in list(self._unsaved):
            await self._save(request)
        try:
            uids = self._load_requests()
            has_all_pods = self.has_all_pods()
        except StoreError:
            return
        for request in set().union(*self._requests_by_pod.values()):
            if self._uplink.session and not self._cached(request) and not self._was_refused(request):
                self._start_fetch(request)
        if has_all_pods:
            await self._keep_only(uids)

    def has_all_pods(self) -> bool:
        return stored_pods.has_all_pods(self._store)

    def _load_requests(self) -> set[str]:
        """Returns the UIDs of the pods whose tokens must stay, which include the damaged pods."""
        requests, damaged = {}, set()
        for key, object_version in self._store.object_versions(POD):
            if object_version.uid in self._requests_by_pod:
                requests[object_version.uid] = self._requests_by_pod[object_version.uid]
                continue
            try:
                body = self._store.body(key)
            except Withheld:
                damaged.add(object_version.uid)
                continue
            if body and (pod := msgspec.json.decode(body))["spec"].get("nodeName") == self._node:
                ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
                requests[object_version.uid] = set() if ended else pod_token_requests(pod)
        self._requests_by_pod = requests
        return damaged.union(requests)

    async def _keep_only(self, uids: set[str]) -> None:
        self._fetched = {
            request: fetched for request, fetched in self._fetched.items() if request.uid in uids
        }
        self._refused_at = {request: at for request, at in self._refused_at.items() if request.uid in uids}
        self._unsaved.intersection_update(self._fetched)
        await self._on_disk(partial(self._files.keep_only, uids))

    async def _serve(self, write: WriteRequest) -> tuple[int, Any]:
        request = _parse_request(write)
        failure = None
        if not ((fetched := self._fetched.get(request)) and fetched.is_fresh):
            failure = await self._refresh(request)
        if (fetched := self._fetched.get(request)) and fetched.is_fresh:
            token = fetched.token
            return 201, _token_response(write, token, token.seconds - (time.monotonic() - fetched.at))
        if cached := self._cached(request):
            return 201, _token_response(
                write, ServiceAccountToken(cached, request.seconds), _CACHED_EXPIRY_SECONDS
            )
        if failure and failure.code in (400, 403, 404, 409, 422, 429):
            raise StatusError(failure.code, str(failure))
        raise StatusError(503, f"no token is kept for pod {request.pod} yet, and {failure or 'none came'}")

    async def _refresh(self, request: TokenRequest) -> CallFailed | None:
        """If the wait times out, the fetch continues, and its token serves the next request."""
        has_cached = self._cached(request) is not None
        if has_cached and self._was_refused(request):
            return None
        if (fetch := self._start_fetch(request)) is None:
            return CallFailed(429, f"{_MAX_FETCHES} tokens are already being fetched")
        timeout = max(fetch.started_at + _REFRESH_WAIT_SECONDS - time.monotonic(), 0) if has_cached else None
        await asyncio.wait([fetch.task], timeout=timeout)
        return fetch.task.result() if fetch.task.done() else None

    def _cached(self, request: TokenRequest) -> str | None:
        return fetched.token.text if (fetched := self._fetched.get(request)) else self._files.read(request)

    def _was_refused(self, request: TokenRequest) -> bool:
        return (
            request in self._refused_at
            and time.monotonic() - self._refused_at[request] < _RETRY_REFUSED_SECONDS
        )

    def _start_fetch(self, request: TokenRequest) -> _Fetch | None:
        if request not in self._fetches and len(self._fetches) < _MAX_FETCHES:
            task = asyncio.create_task(self._fetch(request), name="token")
            task.add_done_callback(lambda _: self._fetches.pop(request))
            self._fetches[request] = _Fetch(task, time.monotonic())
        return self._fetches.get(request)

    async def _fetch(self, request: TokenRequest) -> CallFailed | None:
        try:
            reply = await self._caller.call(TOKEN_CALL, msgspec.json.encode(request))
            token = msgspec.json.decode(reply, type=ServiceAccountToken)
        except ValueError as error:
            return CallFailed(503, f"the cloud's answer cannot be read: {error}")
        except CallFailed as failure:
            if not failure.transient and request in self._requests_by_pod.get(request.uid, ()):
                self._refused_at[request] = time.monotonic()
                if not is_caused_by_deletion(str(failure)):
                    self._cloud_warning.report(
                        printable(f"no token for {request.namespace}/{request.pod}: {failure}", 600)
                    )
            return failure
        if self._node_deleted:
            return CallFailed(403, "this node was deleted from the cluster")
        fetched = _FetchedToken(token, time.monotonic())
        # On disk first: a pod that has started must be able to start again.
        if await self._on_disk(partial(self._files.write, request, token.text)):
            self._unsaved.discard(request)
        else:
            self._unsaved.add(request)
        if not self._node_deleted:
            self._fetched[request] = fetched
        if self._unsaved or request.uid not in self._requests_by_pod:
            self._wake.set()
        return None

    async def _save(self, request: TokenRequest) -> None:
        fetched = None if self._node_deleted else self._fetched.get(request)
        if not fetched or await self._on_disk(partial(self._files.write, request, fetched.token.text)):
            self._unsaved.discard(request)

    async def _on_disk(self, change: Callable[[], None]) -> bool:
        try:
            async with self._disk:
                await asyncio.to_thread(change)
        except OSError as error:
            self._disk_warning.report(
                f"cannot keep tokens in {self._files.folder}: {error.strerror}; pods may not start offline"
            )
            return False
        return True


def _parse_request(write: WriteRequest) -> TokenRequest:
    try:
        spec = msgspec.convert(write.body, _TokenRequestBody).spec
    except msgspec.ValidationError as error:
        raise StatusError(400, f"not a TokenRequest: {error}") from None
    if (pod := spec.bound_object_ref) is None or pod.kind != "Pod":
        raise StatusError(403, "a node gets only tokens that are bound to one of its pods")
    seconds = spec.expiration_seconds or DEFAULT_TOKEN_SECONDS
    request = TokenRequest(write.namespace, pod.name, pod.uid, write.name, spec.audiences or (), seconds)
    if len(msgspec.json.encode(request)) > MAX_BODY_BYTES:
        raise StatusError(413, f"a token request is larger than {MAX_BODY_BYTES // 1024} KiB")
    return request


def _token_response(write: WriteRequest, token: ServiceAccountToken, left_seconds: float) -> dict[str, Any]:
    """The kubelet compares the expiry with this device's clock, right or wrong."""
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + left_seconds))
    return {
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "metadata": {"namespace": write.namespace, "name": write.name},
        "spec": write.body["spec"] | {"expirationSeconds": token.seconds},
        "status": {"token": token.text, "expirationTimestamp": expiry},
    }
