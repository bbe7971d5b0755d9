from tokenyard.router.http.responses.store import Key, ResponseStore, StoredItem, StoredResponse

ITEM_BYTES = 100_000


def turn(store, name, previous=None):
    earlier = store.get(Key("", previous)).items if previous else ()
    store.put(Key("", name), StoredResponse(b"{}", (*earlier, StoredItem(bytes(ITEM_BYTES), f"item of {name}"))))


def test_a_conversation_takes_memory_once_and_gives_all_of_it_back():
    store = ResponseStore(1 << 30)
    for number in range(50):
        turn(store, str(number), str(number - 1) if number else None)
    assert 50 * ITEM_BYTES < store.size < 52 * ITEM_BYTES
    for number in range(50):
        assert store.get_item(Key("", "item of 0"))
        store.delete(Key("", str(number)))
    assert store.size == 0 and not store.get_item(Key("", "item of 0"))


def test_the_least_recently_used_goes_first_and_an_oversized_one_pushes_none_out():
    store = ResponseStore(int(2.5 * ITEM_BYTES))
    turn(store, "a")
    turn(store, "b")
    store.get(Key("", "a"))
    turn(store, "c")
    store.put(Key("", "huge"), StoredResponse(bytes(3 * ITEM_BYTES), ()))
    assert [name for name in ("a", "b", "c", "huge") if store.get(Key("", name))] == ["a", "c"]
