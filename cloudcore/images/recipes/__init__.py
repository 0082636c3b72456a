"""Makes recipes. Every function blocks, and gives the same result for the same layers.

    tar_entries.py   where a tar's entries start and end
    chunks.py        cuts a large file where its content says
    index.py         a layer's entries and chunks, with their hashes
    paths.py         a path without its versions and build hashes
    choice.py        which of a node's bases are worth using
    matching.py      for each piece of the new tar, the same or similar bytes in a base
    writing.py       groups the pieces into operations

docs/design/recipes.md describes the format.
"""

from cloudcore.images.recipes.choice import useful_bases
from cloudcore.images.recipes.index import PlainLayer, write_index
from cloudcore.images.recipes.writing import write_recipe

__all__ = ["PlainLayer", "useful_bases", "write_index", "write_recipe"]
