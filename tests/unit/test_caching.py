from remory.caching import SharedCache


def test_the_cache_drops_what_was_used_longest_ago_to_stay_within_its_weight():
    cache = SharedCache(10)
    for key in "abb":
        cache.put(key, key, 5)
    cache.get("a")
    cache.put("c", "c", 5)

    assert [cache.get(key) for key in "abc"] == ["a", None, "c"]


def test_an_entry_heavier_than_the_cache_stays_alone():
    cache = SharedCache(10)
    cache.put("a", "a", 1)
    cache.put("b", "b", 11)

    assert [cache.get(key) for key in "ab"] == [None, "b"]


def test_replacing_an_entry_drops_no_other_that_still_fits():
    cache = SharedCache(10)
    cache.put("a", "a", 4)
    cache.put("b", "b", 4)
    cache.put("b", "heavier", 6)

    assert [cache.get(key) for key in "ab"] == ["a", "heavier"]
