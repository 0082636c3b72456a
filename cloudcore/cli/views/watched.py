"""Lets a command see the namespaces that the running cloudcore sees."""

from cloudcore.install.address_readers import ADDRESS_MAP, WATCH_NAMESPACES_KEY
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import CONFIG_MAPS


async def as_cloudcore_watches(api: Api, system_namespace: str) -> Api:
    """A view with the `--watch-namespace` that the leader has published. All namespaces if that cannot be read."""
    try:
        published = await api.find(CONFIG_MAPS.path(system_namespace, ADDRESS_MAP)) or {}
    except ApiError as error:
        if error.status != 403:
            raise
        published = {}
    return api.watching(frozenset((published.get("data") or {}).get(WATCH_NAMESPACES_KEY, "").split()))
