"""Splits payloads that may exceed the message size limit into chunks."""

from collections.abc import Callable, Iterable, Iterator

# Well below the 4 MiB that other gRPC clients accept by default.
CHUNK_BYTES = 1024 * 1024


def split_into_chunks[T](items: Iterable[T], get_size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yields at least one chunk, possibly empty. An item above `CHUNK_BYTES` gets its own chunk."""
    chunk: list[T] = []
    chunk_size = 0
    for item in items:
        item_size = get_size(item)
        if chunk and chunk_size + item_size > CHUNK_BYTES:
            yield chunk
            chunk, chunk_size = [], 0
        chunk.append(item)
        chunk_size += item_size
    yield chunk
