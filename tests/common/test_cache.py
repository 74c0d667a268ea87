from authz.common.cache import BoundedCache


def test_full_cache_evicts_oldest_entry():
    cache = BoundedCache(2)

    for key in "abc":
        cache.put(key, key)

    assert [cache.get(key) for key in "abc"] == [None, "b", "c"]
