"""`edgecore images`: lists and removes the node's images.

`rm` is an argument and not a subcommand, so that both forms take their flags from the environment and --config.
"""

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from edgecore.cli.options import DEFAULT_DATA_DIR, CriEndpoint, DataDir
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.output import Output, OutputFlag
from kubetether.sizes import format_size
from proto.work.image_names import ImageReference, parse_reference

if TYPE_CHECKING:
    from edgecore.images.backend import ImageBackend, StoredImage
    from edgecore.images.link.store import BaseStore

_MAX_CELL_LENGTH = 400
_SHORT_DIGEST_LENGTH = len("sha256:") + 12


def images(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[rm NAME...]", help="Remove these images. Default: list all."),
    ] = None,
    output: OutputFlag = Output.table,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    cri_endpoint: CriEndpoint = None,
) -> None:
    """List or remove this node's images, whether or not edgecore is running.

    Example:
      edgecore images
      edgecore images rm nginx:1.27
    """
    from bus.registry.errors import ImageError
    from edgecore.images.choice import choose_backend, image_options
    from edgecore.images.disk import disk_errors
    from edgecore.images.link.store import BaseStore

    to_remove = _to_remove(words or [])
    backend = choose_backend(image_options(data_dir, cri_endpoint, None, None))
    bases = BaseStore(data_dir)
    try:
        with disk_errors(bases.folder):
            asyncio.run(_remove(backend, bases, to_remove) if to_remove else _list(backend, bases, output))
    except ImageError as error:
        raise UserError(
            str(error), "check --cri-endpoint and --data-dir, and run as edgecore's user"
        ) from None


def _to_remove(words: list[str]) -> list[ImageReference]:
    if words in ([], ["ls"]):
        return []
    if words[0] != "rm" or len(words) == 1:
        cause = "no image is named" if words == ["rm"] else f"{' '.join(words)[:80]!r} is not understood"
        raise UserError(cause, "write `edgecore images` or `edgecore images rm NAME...`")
    references = []
    for name in words[1:]:
        try:
            references.append(parse_reference(name))
        except ValueError as error:
            raise UserError(
                f"{name[:200]!r} is not an image's name: {error}", "`edgecore images` lists the names"
            ) from None
    return list(dict.fromkeys(references))


async def _remove(backend: "ImageBackend", bases: "BaseStore", references: list[ImageReference]) -> None:
    """The bases of an image that the kubelet has collected can be removed too."""
    present = [reference for reference in references if await backend.has(reference)]
    known = {*map(str, present), *bases.names()}
    if missing := [name for name in map(str, references) if name not in known]:
        raise UserError(
            f"{await backend.name()} does not hold {', '.join(missing)}, so nothing was removed",
            "`edgecore images` lists what it holds",
        )
    for reference in references:
        if reference in present:
            await backend.remove(reference)
        bases.release(str(reference))
        print(f"Removed {reference}")


async def _list(backend: "ImageBackend", bases: "BaseStore", output: Output) -> None:
    stored, backend_name = sorted(await backend.images()), await backend.name()
    usage = bases.usage()
    if output is Output.json:
        entries = [{"name": i.name, "digest": i.digest, "sizeBytes": i.size_bytes} for i in stored]
        document: dict[str, object] = {"backend": backend_name, "images": entries}
        if any(usage):
            document["bases"] = {
                "count": usage.bases,
                "sizeBytes": usage.size_bytes,
                "partialBytes": usage.partial_bytes,
            }
        print(json.dumps(document, indent=2))
        return
    print(f"Images in {backend_name}:" if stored else f"No images in {backend_name}.", file=sys.stderr)
    if stored:
        _print_table(stored)
    if any(usage):
        partial = (
            f", and unfinished transfers take {format_size(usage.partial_bytes)}"
            if usage.partial_bytes
            else ""
        )
        size = format_size(usage.size_bytes)
        print(
            f"Bases for deltas: {usage.bases}, which take {size} beside the images{partial}.", file=sys.stderr
        )


def _print_table(stored: list["StoredImage"]) -> None:
    rows = [("NAME", "DIGEST", "SIZE")]
    for name, digest, size_bytes in stored:
        short_digest = printable(digest[:_SHORT_DIGEST_LENGTH], _MAX_CELL_LENGTH) or "<none>"
        rows.append((printable(name, _MAX_CELL_LENGTH), short_digest, format_size(size_bytes)))
    name_width = max(len(row[0]) for row in rows)
    for name, digest, size in rows:
        print(f"{name:{name_width}}   {digest:{_SHORT_DIGEST_LENGTH}}   {size}")
