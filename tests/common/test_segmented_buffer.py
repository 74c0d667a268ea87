"""The buffer returns exactly the bytes that were appended."""

import random

import pytest

from authz.common.segmented_buffer import SegmentedBuffer
from tests.support.memory import MIB


@pytest.mark.parametrize(
    "chunk_sizes",
    [[], [0, 10], [MIB, 0, 1, 0], [MIB + 1, 1], [10, 3 * MIB, 0, 5, 7 * MIB], [70_001] * 80],
)
def test_content_equals_appended_chunks_and_buffer_is_reusable(chunk_sizes):
    chunks, buffer = [*map(random.Random(1).randbytes, chunk_sizes)], SegmentedBuffer()

    for _ in range(2):
        for chunk in chunks:
            buffer.append(chunk)

        assert buffer.byte_count == sum(chunk_sizes)
        assert buffer.pop_content() == b"".join(chunks)
