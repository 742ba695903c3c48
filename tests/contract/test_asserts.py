"""`assert_ran` and `witness` of the Python API."""

import hashlib
import os

import pytest

from supervisor import UsageError, assert_ran, counted, read_lines, unittest_suite, witness


@pytest.mark.parametrize(
    ("counts", "options", "code", "verdict"),
    [
        ((35, 35), {}, 0, "PASSED: ran 35 of 35"),
        ((35, 35), {"failures": 1}, 1, "FAILED: ran 35 of 35, 1 failed"),
        ((35, 33), {"failures": 1}, 2, "VOID: ran 33 of 35, 1 failed; 2 were found but gave no result"),
        ((3, 4), {}, 2, "VOID: ran 4 of 3; more tests ran than were found"),
        ((0, 0), {}, 2, "VOID: ran 0 of 0; there are no tests"),
        ((3, 3), {"unimported": ["a\n.py"]}, 2, "VOID: ran 3 of 3; 1 module could not be imported: a\\n.py"),
    ],
)
def test_assert_ran_gives_an_exit_code_and_a_verdict(counts, options, code, verdict):
    ran = assert_ran(*counts, **options)
    assert (ran.exit_code, ran.verdict, bool(ran)) == (code, verdict, code == 0)


def test_witness_reports_how_much_it_read(tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    one.write_bytes(b"same start, one end")
    other.write_bytes(b"same start, two end")
    whole, part = witness(one), witness(str(one), limit_bytes=10)
    assert (whole.sha256, whole.size, whole.read_bytes) == (hashlib.sha256(one.read_bytes()).hexdigest(), 19, 19)
    assert (whole.whole, part.whole, part.size, part.read_bytes) == (True, False, 19, 10)
    assert part.sha256 == witness(other, limit_bytes=10).sha256
    assert not part.same_as(witness(other, limit_bytes=10))
    assert not whole.same_as(witness(other))
    assert whole.same_as(witness(one, limit_bytes=19))


def test_invalid_arguments_raise_usage_errors(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call, message in (
        (lambda: assert_ran(-1, -1), "discovered is -1"),
        (lambda: witness(tmp_path / "pipe"), "not a regular file"),
        (lambda: witness(tmp_path / "none"), "No such file"),
    ):
        with pytest.raises(UsageError, match=message):
            call()


def test_read_lines_gives_the_total_and_the_digest(tmp_path):
    (path := tmp_path / "log").write_bytes(b"a\r\n\xff\nc")
    part, whole = read_lines(path, 2), read_lines(path)
    assert (part.lines, part.n_of_m, part.whole, whole.whole) == (("a", "\ufffd"), "2 of 3", False, True)
    assert part.witness.same_as(witness(path))
    assert counted(3, whole.witness) == f"counted 3 rows; sha256 {witness(path).sha256[:16]} over all 6 bytes of {path}"
    assert "the first 2 of 6 bytes" in witness(path, limit_bytes=2).how


def test_unittest_suite_names_the_modules_that_did_not_import(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "test_broken_sample.py").write_text("import no_such_module")
    (tmp_path / "test_whole_sample.py").write_text(
        "import unittest\nclass T(unittest.TestCase):\n test_a = test_b = id"
    )
    _, discovered, unimported = unittest_suite(str(tmp_path))
    ran = assert_ran(discovered, 3, unimported=unimported)
    assert (unimported, ran.counts_agree, ran.said_what_it_holds) == (("test_broken_sample",), True, False)
