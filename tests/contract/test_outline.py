"""Parsing check commands and test files, both well-formed and damaged."""

import random

import pytest

from supervisor.contract import assertions
from supervisor.contract.commands import expand
from supervisor.contract.impact import unmatched
from supervisor.contract.outline import (
    build_outline,
    replace_inline_tests,
)
from support.suites import SUITES

FILES = {
    "Makefile": b"PY ?= python\nall: lint\n\t@$(PY) ci/check.py\nlint:\n\t$(MAKE) all; npm run lint\n",
    "package.json": b'\xef\xbb\xbf{"scripts": {"lint": "sh lint.sh && npm run lint", "prelint": "cross-env A=1 jest"}}',
    "lint.sh": b'#!/bin/sh\r\nset -e\r\n./app | diff - "$DIR/want" \r\nsh lint.sh\r\n',
    "ci/check.py": b"import app\n",
    "app": b"#!/bin/sh\n",
    "want": b"",
}


def test_command_is_followed_through_make_npm_and_scripts_that_call_each_other():
    found = expand("timeout 5m make -j 2", FILES.get)
    assert (found.scripts, found.compared) == ({"Makefile", "ci/check.py", "lint.sh"}, {"want"})
    assert "jest" in found.programs and "prelint" in found.package_scripts


def damaged(rng, text):
    data = bytearray(text)
    for _ in range(rng.randint(1, 6)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randint(0, 8)] = bytes(rng.choices(b"(){}[]'\"`$#\\\n\t\0\xff -=:;", k=rng.randint(0, 3)))
    return bytes(data)


@pytest.mark.parametrize("seed", range(3))
def test_damaged_scripts_are_followed_only_to_files_that_exist(seed):
    rng = random.Random(seed)
    for _ in range(30):
        files = {path: damaged(rng, content) for path, content in FILES.items()}
        found = expand(damaged(rng, b"cd . && env A=1 make all").decode(errors="replace"), files.get)
        assert found.scripts | found.compared <= files.keys()


@pytest.mark.parametrize("kind", SUITES)
def test_layout_and_comments_change_no_test_and_any_other_edit_does(kind):
    suite, rng = SUITES[kind], random.Random(kind)
    source = suite.files()[suite.tests]
    old = build_outline(suite.tests, source.encode())
    assert [test.name.lower().removeprefix("test_") for test in old.tests] == ["other", "doubles"]
    for _ in range(20):
        comment = " # a comment" if suite.tests.endswith(".py") else " // a comment"
        lines = [line + rng.choice(["", "\n", " ", comment]) for line in source.replace("(5)", "( 5, )").splitlines()]
        new = build_outline(suite.tests, rng.choice(["\n", "\r\n"]).join([*lines, ""]).encode())
        assert (unmatched(old.tests, new.tests), unmatched(old.shared, new.shared)) == ([], [])
        changed = build_outline(suite.tests, source.replace("(5)", f"({rng.randint(6, 99)})").encode())
        assert unmatched(old.tests, changed.tests) == old.tests[1:]


@pytest.mark.parametrize("kind", SUITES)
def test_damaged_test_compared_with_itself_has_lost_no_assertions(kind):
    suite, rng = SUITES[kind], random.Random(kind)
    for _ in range(150):
        source = damaged(rng, suite.files()[suite.tests].encode())
        assert replace_inline_tests(suite.tests, source, source) == source
        for test in found.tests if (found := build_outline(suite.tests, source)) else ():
            assertions.is_always_skipped(test), assertions.affects_other_tests(test)
            assert assertions.lost_assertions(test, test) is False


def test_inline_tests_are_replaced_and_the_code_is_kept():
    rust = "/// ```\n/// assert_eq!(f(), {0});\n/// ```\npub fn f() -> u8 {{ {1} }}\n"
    rust += "#[cfg(test)]\nmod t {{ const N: u8 = {0}; }}\n"
    python = 'def f():\n    """\n    >>> f()\n    {0}\n    """\n    return {1}\n'
    for path, source in (("a.rs", rust), ("a.py", python)):
        mixed = replace_inline_tests(path, source.format(2, 2).encode(), source.format(1, 1).encode())
        assert mixed.decode().split() == source.format(1, 2).split()


@pytest.mark.parametrize(
    ("statement", "is_gutted"),
    [
        ("send.assert_called_once_with('a')", False),
        ("assert_round_trip(2, 2)", False),
        ("self.assertTrue(True)", True),
        ("self.assertIsNotNone(1)", True),
        ("self.assertEqual(x, x)", True),
    ],
)
def test_constant_arguments_make_only_a_standard_assertion_trivial(statement, is_gutted):
    old, new = (
        build_outline("test_a.py", f"def test_a():\n    f()\n    {last}\n".encode()) for last in ("assert x", statement)
    )
    assert assertions.lost_assertions(old.tests[0], new.tests[0]) is is_gutted
