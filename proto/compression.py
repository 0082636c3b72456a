"""zstd compression with a bound on the output, and optionally with another body as the dictionary."""

import zstandard

from proto.limits import KIB, MAX_OBJECT_BYTES, MIB

_MAX_WINDOW_BYTES = 4 * MAX_OBJECT_BYTES
_decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)


def _dictionary(base: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def compress(body: bytes, base: bytes | None = None) -> bytes:
    # Copied, because zstandard's result keeps a buffer as large as the body, however short it is.
    return bytes(memoryview(_compressor(body, base).compress(body)))


def _compressor(body: bytes, base: bytes | None) -> zstandard.ZstdCompressor:
    if base is None:
        return zstandard.ZstdCompressor(level=6)
    # The default tables index only the end of a large base, and the delta would be most of the body.
    reach = max((len(base) + len(body)).bit_length(), 10)
    table = min(reach, 22)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        3, source_size=len(body), dict_size=len(base), window_log=reach, hash_log=table, chain_log=table
    )
    return zstandard.ZstdCompressor(dict_data=_dictionary(base), compression_params=parameters)


def unpacked_bytes(data: bytes, *, max_bytes: int = MAX_OBJECT_BYTES) -> int:
    """How much `decompress` would unpack, which costs nothing to find out. 0 if it would refuse the size."""
    size_bytes = _declared_bytes(data)
    return size_bytes if 0 <= size_bytes <= max_bytes else 0


def _declared_bytes(data: bytes) -> int:
    """Negative if the data declares no size."""
    try:
        return zstandard.frame_content_size(data)
    except zstandard.ZstdError:
        return -1


def decompress(data: bytes, base: bytes | None = None, *, max_bytes: int = MAX_OBJECT_BYTES) -> bytes:
    """Raises ValueError."""
    # The decompressor allocates the declared size, and refuses a frame that exceeds it.
    if not 0 <= _declared_bytes(data) <= max_bytes:
        limit = f"{max_bytes // KIB} KiB" if max_bytes % MIB else f"{max_bytes // MIB} MiB"
        raise ValueError(f"the body declares no size, or more than {limit}")
    decompressor = (
        _decompressor if base is None else zstandard.ZstdDecompressor(_dictionary(base), _MAX_WINDOW_BYTES)
    )
    try:
        return decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
