from counter import Counter


def test_starts_at_zero():
    assert Counter().value == 0


def test_inc():
    assert Counter().inc() == 1


def test_reset():
    counter = Counter()
    counter.inc(5)
    counter.reset()
    assert counter.value == 0
