"""A buffer for large bodies, whose memory returns to the operating system when it is freed."""

import mmap

_MAX_HEAP_BYTES = 1 << 20


class SegmentedBuffer:
    """Accumulates the first MiB on the heap, and further bytes in anonymous memory mappings.

    A single growing buffer would use the heap up to 32 MiB, and glibc retains that much freed
    memory for each thread. With concurrent large bodies, that exceeds their `MemoryBudget`.
    """

    __slots__ = ("_head", "_segments", "byte_count")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._head = bytearray()
        self._segments: list[mmap.mmap] = []
        self.byte_count = 0

    def append(self, chunk: bytes) -> None:
        self.byte_count += len(chunk)
        if self.byte_count <= _MAX_HEAP_BYTES:
            self._head += chunk
            return
        segments = self._segments
        if not segments or segments[-1].tell() + len(chunk) > len(segments[-1]):
            # The sizes double, because a thread waits for the GIL after it frees each segment.
            segments.append(mmap.mmap(-1, self.byte_count, access=mmap.ACCESS_COPY))
        segments[-1].write(chunk)

    def pop_content(self) -> bytes:
        """Return the content, and clear the buffer."""
        views = [memoryview(segment)[: segment.tell()] for segment in self._segments]
        content = b"".join([self._head, *views])
        self.clear()
        return content
