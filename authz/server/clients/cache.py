"""A per-worker cache of the clients that were loaded since the last cache revision.

Loading a client takes as long as the rest of a token request, and a `Client` occupies 2 KB. The
cache therefore has two tiers: the most recent clients as objects, and about 45,000 more clients as
serialized entries of about 150 bytes.
"""

import itertools
import mmap
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import msgspec

from authz.common.cache import BoundedCache
from authz.protocol.jwt import PublicKeys
from authz.server.clients.client import Client
from authz.server.clients.pinned import Pin
from authz.server.store.tables.clients import ClientSecretHash

CLIENT_CACHE_SIZE = 512
PACKED_CACHE_BYTES = 7 << 20
MAX_PROFILES = 1024

_BUCKET_BYTES = 8192


class PackedCache:
    """A fixed-size hash table of byte strings, which avoids the per-entry overhead of a dict.

    Each bucket contains one line per entry, newest first: the escaped key, a tab and the value.
    """

    def __init__(self, size_bytes: int) -> None:
        # Mapped pages use no memory until they are written, and the allocator cannot fragment them.
        self._memory = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)

    def get(self, key: str) -> bytes | None:
        bucket = b"\n" + self._memory[self._get_bucket_slice(key)]
        prefix = _build_entry_prefix(key)
        start = bucket.find(prefix)
        if start < 0:
            return None
        return bucket[start + len(prefix) : bucket.index(b"\n", start + 1)]

    def put(self, key: str, value: bytes) -> None:
        """Store `value`, which must contain no newline, and evict the oldest entries as needed.

        If the entry's size is at least half of `_BUCKET_BYTES`, the entry is not stored, but the
        previous value for `key` is still removed.
        """
        bucket_slice = self._get_bucket_slice(key)
        prefix = _build_entry_prefix(key)
        head, _, tail = (b"\n" + self._memory[bucket_slice]).partition(prefix)
        other_entries = head + tail[tail.find(b"\n") :]
        entry = prefix + value
        bucket = entry + other_entries if len(entry) < _BUCKET_BYTES // 2 else other_entries
        end = bucket.rindex(b"\n", 0, _BUCKET_BYTES) + 1
        # The single assignment is atomic, so another thread reads the old or the new bucket.
        self._memory[bucket_slice] = bucket[1:end].ljust(_BUCKET_BYTES)

    def _get_bucket_slice(self, key: str) -> slice:
        start = hash(key) % (len(self._memory) // _BUCKET_BYTES) * _BUCKET_BYTES
        return slice(start, start + _BUCKET_BYTES)


def _build_entry_prefix(key: str) -> bytes:
    # The key is untrusted input, and is escaped so that it cannot match across two entries.
    return b"\n%b\t" % key.encode("unicode_escape")


class _PackedClient(msgspec.Struct, array_like=True):
    """The fields that are specific to one client. The other fields form a shared profile."""

    profile_id: int
    expires_at: float | None
    name: str
    revocation_id: str
    redirect_uris: tuple[str, ...]
    secrets: tuple[ClientSecretHash, ...]
    fresh_until: int | None
    jwks_uri: str | None
    keys: list[Any] | None


_PROFILE_FIELDS = tuple(
    name
    for name in Client.__struct_fields__
    if name not in {"id", "cached_response", *_PackedClient.__struct_fields__}
)
_get_profile_values = attrgetter(*_PROFILE_FIELDS)
_decode_packed_client = msgspec.json.Decoder(_PackedClient).decode


class ClientCache:
    """Clients by ID. The cache is valid only while `revision` and `pins` are current."""

    def __init__(self, revision: int, pins: Mapping[str, Pin]) -> None:
        self.revision = revision
        self.pins = pins
        self._object_cache: BoundedCache[str, tuple[Client, float | None]] = BoundedCache(
            CLIENT_CACHE_SIZE
        )
        self._packed_cache = PackedCache(PACKED_CACHE_BYTES)
        self._profile_ids: dict[tuple[object, ...], int] = {}
        self._profiles: dict[int, Client] = {}
        self._profile_id_counter = itertools.count()

    def get(self, client_id: str, now: float) -> Client | None:
        client, expires_at = self._object_cache.get(client_id) or self._unpack_client(client_id)
        return client if expires_at is None or now < expires_at else None

    def put(self, client: Client, expires_at: float | None) -> None:
        """Cache `client` until `expires_at`, or without an expiry if `expires_at` is None."""
        self._object_cache.put(client.id, (client, expires_at))
        profile_values = _get_profile_values(client)
        if (profile_id := self._profile_ids.get(profile_values)) is None:
            if len(self._profiles) >= MAX_PROFILES:
                # The empty value invalidates any previous entry.
                self._packed_cache.put(client.id, b"")
                return
            profile_id = next(self._profile_id_counter)
            self._profiles[profile_id] = Client(
                id="", name="", **dict(zip(_PROFILE_FIELDS, profile_values, strict=True))
            )
            self._profile_ids[profile_values] = profile_id
        packed_client = _PackedClient(
            profile_id,
            expires_at,
            client.name,
            client.revocation_id,
            client.redirect_uris,
            client.secrets,
            client.fresh_until,
            client.jwks_uri,
            [key.as_dict() for key in client.keys.keys] if client.keys else None,
        )
        self._packed_cache.put(client.id, msgspec.json.encode(packed_client))

    def _unpack_client(self, client_id: str) -> tuple[Client | None, float | None]:
        """Return the client and its expiry from the packed tier, and add it to the object tier."""
        if not (encoded_client := self._packed_cache.get(client_id)):
            return None, None
        values = msgspec.structs.asdict(_decode_packed_client(encoded_client))
        profile = self._profiles[values.pop("profile_id")]
        expires_at = values.pop("expires_at")
        values["keys"] = values["keys"] and PublicKeys({"keys": values["keys"]})
        entry = msgspec.structs.replace(profile, id=client_id, **values), expires_at
        self._object_cache.put(client_id, entry)
        return entry
