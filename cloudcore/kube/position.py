"""Where a reflector is in the server's history, and a check that the server still has that history.

The check reads one object: the one whose change is the newest that the reflector has seen. A restore loses the
newest changes first, so if it has lost any change that was seen, it has lost this one.
"""

import time

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.field_selectors import BY_NAME, NOT_SUPPORTED, by_name
from cloudcore.kube.restores import is_older
from cloudcore.kube.subscription import Name, Query, identify
from kubetether.logs import printable
from proto.json_struct import Json


class Position:
    def __init__(self, api: Api, query: Query) -> None:
        self.version = ""  # the resourceVersion that a watch resumes from
        self._api = api
        self._query = query
        self._checked_at = time.monotonic()  # or the time at which its list began
        self._newest: Name | None = None
        self._newest_version = ""
        self._newest_left = False  # it was deleted, or stopped matching the selectors

    def note(self, obj: Json, *, deleted: bool = False) -> None:
        """Takes each listed object, and the object of each watch event."""
        name, (_, version) = identify(obj)
        if not is_older(version, self._newest_version):
            self._newest, self._newest_version, self._newest_left = name, version, deleted

    async def still_exists(self) -> bool:
        """Whether a watch may resume from here. Reports a restore that it finds. May raise 410."""
        if not self.version.isdecimal():
            return False
        began_at = time.monotonic()
        latest, found = await self._read()
        if not latest:
            return False
        if is_older(latest, self.version):
            return self._lost(f"the resourceVersion of {self._query.resource} went back from {self.version}")
        if not self._agrees_with(found):
            # It may simply have changed since. Its state at our own version tells.
            read_at, found = await self._read(resourceVersion=self.version, resourceVersionMatch="Exact")
            if read_at != self.version:
                return False
            if not self._agrees_with(found):
                title = f"{self._query.resource.kind} {'/'.join(filter(None, self._newest or ()))}"
                return self._lost(f"a change to {printable(title, 400)} is gone")
        self._checked_at = began_at
        return True

    async def cached_version(self) -> str:
        """The resourceVersion of the API server's watch cache."""
        return (await self._read(resourceVersion="0"))[0]

    def _agrees_with(self, found: str | None) -> bool:
        if self._newest is None:
            return True
        if self._newest_left:
            return found is None or not is_older(found, self._newest_version)
        return found == self._newest_version

    def _lost(self, evidence: str) -> bool:
        self._api.restores.report(evidence, self._checked_at)
        return False

    async def _read(self, **params: str) -> tuple[str, str | None]:
        """The resourceVersions of the kind, and of the newest object if it exists.

        A list of one name in one namespace reads one key of etcd, and needs only the right to list.
        The first is empty if the server does not support the request, as an aggregated one may not.
        """
        query = self._query
        namespace, name = self._newest or (query.namespace or "default", "none")
        selector = by_name(name)
        if query.field_selector.startswith(BY_NAME):
            selector = query.field_selector  # the account may have rights to this name only
        try:
            page = await self._api.get(query.resource.path(namespace), fieldSelector=selector, **params)
        except ApiError as error:
            if error.status in NOT_SUPPORTED:
                return "", None
            raise
        versions = dict(map(identify, page.get("items") or ()))
        found = versions.get((namespace, name))
        return str(page["metadata"].get("resourceVersion", "")), found[1] if found else None
