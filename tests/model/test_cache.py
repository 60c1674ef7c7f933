import torch

from remory.model.cache import DeviceCache


def put(cache, key, num_bytes):
    cache.put("tenant", key, num_bytes, [torch.zeros(num_bytes, dtype=torch.uint8)])


def kept(cache):
    return [key for key in "abc" if ("tenant", key) in cache]


def test_an_entry_over_the_size_is_not_kept_and_drops_nothing():
    cache = DeviceCache(100)
    put(cache, "a", 60)

    put(cache, "a", 101)
    put(cache, "b", 101)

    assert (kept(cache), cache.get("tenant", "a"), cache.num_bytes) == (["a"], 60, 60)


def test_getting_an_entry_counts_as_a_use_and_asking_for_it_does_not():
    cache = DeviceCache(100)
    put(cache, "a", 50)
    put(cache, "b", 50)

    cache.get("tenant", "a")
    assert ("tenant", "b") in cache
    put(cache, "c", 50)

    assert kept(cache) == ["a", "c"]


def test_a_replaced_entry_gives_its_room_to_the_new_one():
    cache = DeviceCache(100)
    put(cache, "a", 40)
    put(cache, "b", 40)

    put(cache, "b", 60)

    assert (kept(cache), cache.num_bytes) == (["a", "b"], 100)


def test_views_of_one_storage_count_once_and_whole_until_they_are_removed():
    cache = DeviceCache(100)
    storage = torch.zeros(80, dtype=torch.uint8)

    cache.put("tenant", "a", "value", [storage[:1], storage[1:2]], extra_bytes=5)

    assert cache.num_bytes == 85
    assert (cache.pop("tenant", "a"), cache.pop("tenant", "a"), cache.num_bytes) == ("value", None, 0)
