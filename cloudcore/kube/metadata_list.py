"""Lists objects, and keeps only their metadata."""

from cloudcore.kube.api import Api
from proto.json_struct import Json

_PAGE_OBJECTS = 1000


async def list_metadata(api: Api, path: str) -> list[Json]:
    found = []
    async for obj in api.list_all(path, limit=_PAGE_OBJECTS):
        obj["metadata"].pop("managedFields", None)
        found.append({"metadata": obj["metadata"]})
    return found
