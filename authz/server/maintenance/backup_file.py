"""The backup file format: gzipped JSON Lines with a header, row batches and a row count."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec

from authz.errors import StorageError
from authz.server.store.dump import RowBatch

# The limit is several times the size of a batch of the largest rows, which are clients with cached
# metadata documents.
_MAX_LINE_BYTES = 256 << 20
_MAX_HEADER_BYTES = 1 << 16


class BackupHeader(msgspec.Struct, frozen=True, tag="authz-backup"):
    schema: str
    issuer: str
    master_ids: list[str]
    created_at: int


class _Trailer(msgspec.Struct, frozen=True, tag="end"):
    rows: int


def write_archive(stream: IO[bytes], header: BackupHeader, batches: Iterable[RowBatch]) -> int:
    """Write `header`, `batches` and the trailer to `stream`. Return the number of rows."""
    row_count = 0
    with gzip.GzipFile("", "wb", compresslevel=3, fileobj=stream) as archive:
        archive.write(msgspec.json.encode(header) + b"\n")
        for batch in batches:
            archive.write(msgspec.json.encode(batch) + b"\n")
            row_count += len(batch.values)
        archive.write(msgspec.json.encode(_Trailer(row_count)) + b"\n")
    stream.flush()
    return row_count


def read_header(file: Path) -> BackupHeader:
    with _open_archive(file, "is not a backup created by `authz backup`") as stream:
        return msgspec.json.decode(stream.readline(_MAX_HEADER_BYTES), type=BackupHeader)


def read_rows(file: Path) -> Iterator[RowBatch]:
    """Yield the row batches of the backup `file`.

    Raise StorageError if `file` is corrupt, which may be detected only after the last batch.
    """
    decoder, row_count = msgspec.json.Decoder(RowBatch | _Trailer), 0
    with _open_archive(file, "is corrupt or truncated") as stream:
        stream.readline(_MAX_HEADER_BYTES)
        while isinstance(record := decoder.decode(stream.readline(_MAX_LINE_BYTES)), RowBatch):
            row_count += len(record.values)
            yield record
        # gzip verifies its checksum only when the stream is read to the end.
        if record.rows != row_count or stream.read(1):
            raise EOFError


@contextmanager
def _open_archive(file: Path, error_description: str) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(file) as stream:
            yield stream
    except gzip.BadGzipFile, zlib.error, EOFError, UnicodeError, msgspec.MsgspecError:
        raise StorageError(
            f"{file} {error_description}. Nothing was changed. Use another backup file."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot read {file}: {error.strerror}.") from None
