"""Gets an image's documents, and has them cross the link only when the name's digest is new."""

from collections.abc import Callable

from bus.registry.documents import native_platforms
from bus.registry.errors import ImageError
from edgecore.images.link.cloud import CloudImages
from edgecore.images.link.records import RecordFiles
from edgecore.images.link.store import BaseStore
from edgecore.images.link.verification import VerifiedImage, verify_documents
from kubetether.threads import on_thread
from proto.images.exchange import DescribeImage, ImageDocuments
from proto.work.image_names import ImageReference


class Describer:
    def __init__(self, cloud: CloudImages, store: BaseStore) -> None:
        self._cloud = cloud
        self._store = store
        # The mirror describes a name, and then pulls it.
        self._latest: tuple[ImageReference, VerifiedImage] | None = None

    async def describe(
        self, reference: ImageReference, on_budget_wait: Callable[[str], None]
    ) -> tuple[VerifiedImage, int]:
        """Also returns the bytes that it took. A digest that the device knows needs no link."""
        known = await self._known(reference)
        if known and reference.digest:
            return known, 0
        platforms = tuple(native_platforms())
        request = DescribeImage(str(reference), platforms, known.digest if known else None)
        async with self._cloud.ask(request, on_budget_wait) as response:
            if not isinstance(answer := response.answer, ImageDocuments):
                raise ImageError("cloudcore did not answer with the image's documents")
        if known and not answer.documents:
            return known, response.answer_bytes
        image = await on_thread(verify_documents, reference, answer.documents, platforms)
        self._latest = reference, image
        return image, response.answer_bytes

    async def _known(self, reference: ImageReference) -> VerifiedImage | None:
        if self._latest and self._latest[0] == reference:
            return self._latest[1]
        return await on_thread(
            lambda: stored_image(self._store.pulls, reference) or stored_image(self._store.records, reference)
        )


def stored_image(records: RecordFiles, reference: ImageReference) -> VerifiedImage | None:
    """Blocks. A digest is looked for under every name of its repository, as an index's or a manifest's."""
    names = [str(reference)]
    if reference.digest:
        prefix = f"{reference.full_repository}@"
        names += [
            record.name
            for record in records.all()
            if record.manifest.startswith(prefix)
            and reference.digest in (record.digest, record.manifest.removeprefix(prefix))
        ]
    for record in filter(None, map(records.get, names)):
        # A damaged document must not pass for a new version of a tag.
        expected = reference._replace(tag="", digest=reference.digest or record.digest)
        documents = record.documents if expected.digest == record.digest else record.documents[-2:]
        try:
            return verify_documents(expected, documents, native_platforms())
        except ImageError:
            continue
    return None
