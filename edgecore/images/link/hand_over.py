"""The last step of a pull. No file reaches the runtime or the embedded store unless it has its digest."""

from edgecore.images.link.builder import BaseBuilder
from edgecore.images.link.destination import Destination
from edgecore.images.link.inventory import Holdings
from edgecore.images.link.verification import VerifiedImage
from edgecore.images.received import ReceivedImage
from proto.images.layers import chain_ids
from proto.work.image_names import ImageReference


async def hand_over(
    reference: ImageReference,
    image: VerifiedImage,
    holdings: Holdings,
    builder: BaseBuilder,
    destination: Destination,
) -> bool:
    """Returns False if a base is lost or damaged, or the runtime has collected a layer meanwhile."""
    chains = zip(image.diff_ids, chain_ids(image.diff_ids), strict=True)
    needed = {diff_id for diff_id, chain_id in chains if chain_id not in holdings.inventory.unpacked}
    if not needed <= holdings.inventory.bases:
        return False
    await builder.adopt(needed, holdings.blobs)
    files = await builder.sound_bases(needed) if needed else {}
    received = ReceivedImage(reference, image.digest, image.documents, image.diff_ids, files)
    return len(files) == len(needed) and await destination.add(received)
