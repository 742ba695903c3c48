from supervisor.daemon.waiting import _describe_use


def test_every_holder_of_a_shared_card_is_named_and_a_slice_is_told_from_its_card():
    ana, ben = ({"holder": name, "user": name, "purpose": "train", "gpu_memory": 8 << 30} for name in ("ana", "ben"))
    shared = ana | {"gpu": {"index": 1, "slice": None}, "shares": [ana, ben]}
    assert _describe_use(shared) == "GPU 1 is shared by ana (train) with 8 GiB, ben (train) with 8 GiB"
    assert _describe_use(ben | {"gpu": {"index": 1, "slice": 0}, "shares": []}) == "GPU 1:0 is held by ben (train)"
