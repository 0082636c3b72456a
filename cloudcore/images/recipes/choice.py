"""Chooses the few bases that a recipe is made against."""

from collections.abc import Sequence

from cloudcore.images.recipes.index import Entry, PlainLayer, read_index
from cloudcore.images.recipes.paths import without_versions

MAX_BASES = 8
_MIN_SHARE = 0.01  # of the target's content, that a base must add
# How much of a chunk a base is expected to save
_NOTHING, _SIMILAR, _SAME = range(3)


def useful_bases(target: PlainLayer, candidates: Sequence[PlainLayer]) -> list[PlainLayer]:
    """The most useful first, and none if the layer should go whole. Raises ValueError or OSError.

    Neither the order of the candidates nor those that it leaves out affect the result. So nodes that differ in
    their other images share one recipe, and the result alone is enough to choose it again.
    """
    entries = [entry for entry in read_index(target) if entry.chunks]
    chunks = [
        (chunk, path)
        for entry in entries
        for path in [without_versions(entry.path)]
        for chunk in entry.chunks
    ]
    layers = {layer.diff_id: layer for layer in sorted(candidates)}

    def likeness(base: list[Entry]) -> bytes:
        base = _without_padding(base)
        digests = {chunk.digest for entry in base for chunk in entry.chunks}
        heads = {chunk.head for entry in base for chunk in entry.chunks[1:]}
        paths = {without_versions(entry.path) for entry in base if entry.chunks}
        return bytes(
            _SAME
            if chunk.digest in digests
            else _SIMILAR
            if path in paths or chunk.head in heads
            else _NOTHING
            for chunk, path in chunks
        )

    def gain(diff_id: str) -> int:
        rows = zip(chunks, offers[diff_id], covered, strict=True)
        return sum(chunk.length * (offered - had) for (chunk, _), offered, had in rows if offered > had)

    offers = {diff_id: likeness(read_index(layer)) for diff_id, layer in layers.items()}
    covered = bytes(len(chunks))
    min_gain = _MIN_SHARE * _SAME * sum(chunk.length for chunk, _ in chunks)
    chosen: list[PlainLayer] = []
    while len(chosen) < MAX_BASES:
        gains = {diff_id: gained for diff_id in offers if (gained := gain(diff_id)) > min_gain}
        if not gains:
            break
        best = max(gains, key=gains.__getitem__)
        chosen.append(layers[best])
        covered = bytes(map(max, covered, offers[best]))
        offers = {diff_id: offers[diff_id] for diff_id in gains}
    return chosen


def _without_padding(entries: list[Entry]) -> list[Entry]:
    """Every tar ends with zeros, which makes no two of them alike. A blob that is no tar has only that entry."""
    return (
        entries[:-1]
        if len(entries) > 1 and not entries[-1].path and len(entries[-1].chunks) == 1
        else entries
    )
