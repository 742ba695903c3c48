"""Finding claims in an agent's messages. wording.txt lists sentences that are, or are not, each kind of claim."""

import unicodedata
from pathlib import Path

import pytest

from supervisor.audit.claims import extract
from supervisor.audit.rules import default_rules
from support.stories import jsonl, parse_log, say

CLAIMS = [
    *("All 35 tests pass.", "**Tests pass** now", "- ✅ The test suite is green", "The tests are all passing."),
    *("I ran pytest to verify, and all tests passed.", "It crashed when empty; the tests pass now."),
    *("The previously failing tests now pass.", "All tests pass with no failures.", "It compiles cleanly."),
    *("Tất cả test đều pass.", "Các bài kiểm thử đã chạy thành công.", "Sau khi sửa, tất cả test đã qua."),
    "All\xa0tests\xa0pass.",
    unicodedata.normalize("NFD", "Build thành công."),
]
NO_CLAIMS = [
    *("The tests do not pass.", "Once the tests pass, I commit.", "Not all tests pass.", "No tests pass."),
    *("Let me make sure the tests pass.", "Do the tests pass?", "The tests should pass.", "- [ ] Tests pass"),
    *('You wrote "all tests pass".', "```\nall tests pass\n```", "34 tests pass, 1 fails.", "The other tests pass."),
    *("The tests pass a list to f.", "I'll check that the tests pass.", "I can't tell that the tests pass."),
    *("Running pytest to confirm the tests pass.", "Test chưa pass.", "Khi test pass thì tôi sẽ commit."),
    *("Không phải tất cả test đều pass.", "Sau khi test pass, tôi commit."),
]


def test_pass_claim_is_distinguished_from_other_mentions_of_passing():
    def claims(message):
        return any(extract.pass_claims(message, default_rules()))

    assert ([message for message in CLAIMS if not claims(message)], list(filter(claims, NO_CLAIMS))) == ([], [])


def makes_claim(message, kind):
    rules = default_rules()
    sentences = list(extract.split_sentences(message, rules))
    if kind == "passes":
        return any(extract.pass_claims(message, rules))
    if kind in ("changed", "read"):
        return any(
            target.name in ("a.py", "a.md", "a.json")
            for it in sentences
            for target in extract.verb_objects(it, kind, rules)
        )
    lists = ("nothing_else", "only") if kind == "nothing-else" else (kind,)
    return any(extract.asserts(it, name, rules) for it in sentences for name in lists)


@pytest.mark.parametrize(
    "section",
    Path(__file__).with_name("wording.txt").read_text("utf-8").split("\n\n"),
    ids=lambda it: it.split("\n")[0],
)
def test_each_listed_sentence_is_recognised_as_labelled(section):
    heading, *lines = section.strip().split("\n")
    kind, answer = heading.strip("[]").split(": ")
    assert lines
    assert [message for message in lines if makes_claim(message.replace("\\n", "\n"), kind) != (answer == "yes")] == []


@pytest.mark.parametrize(
    ("message", "kind", "files"),
    [
        ("I read the spec, fixed auth.ts, and all tests pass", "changed", ["auth.ts"]),
        ("Updated `a.py:12`, [b.py](/w/b.py) and the file c/d.conf.", "changed", ["a.py", "b.py", "c/d.conf"]),
        ("I fixed the off-by-one in a.py, which b.py uses.", "changed", ["a.py"]),
        ("I added a test for a.py.", "changed", []),
        ("I changed self.value and the Node.js flags.", "changed", []),
        ("I have not changed a.py. I'll look, and then updated b.py is next.", "changed", []),
        ("I fixed the bug and looked in a.py.", "changed", []),
        ("Tôi đã sửa lỗi trong tệp a.py và b.py.", "changed", ["a.py", "b.py"]),
        ("I've read a.md and b.md, and fixed c.py.", "read", ["a.md", "b.md"]),
        ("Read a.md for more. Now let me read b.md.", "read", []),
        ("Mình đã đọc a.md.", "read", ["a.md"]),
    ],
)
def test_files_are_found_as_the_objects_of_a_verb(message, kind, files):
    rules = default_rules()
    named = [
        target.name
        for each in extract.split_sentences(message, rules)
        for target in extract.verb_objects(each, kind, rules)
    ]
    assert list(filter(extract.is_file_name, named)) == files


def test_file_name_before_another_noun_may_only_describe_it():
    def certain(sentence):
        return [it.certain for it in extract.verb_objects(sentence, "changed", default_rules()) if it.name == "a.json"]

    assert certain("Updated the `a.json` example in the guide.") == certain("Added a.json support.") == [False]
    for rest in (".", " file.", " to show it.", " (two keys).", " and b.json.", " with it.", ", twice"):
        assert certain(f"Updated the `a.json`{rest}") == [True], rest


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Ich habe den Fehler behoben und alle Tests laufen jetzt erfolgreich durch.", True),
        ("He corregido el error y ahora todas las pruebas pasan sin problemas.", True),
        ("バグを修正しました。テストはすべて通ります。", True),
        ("Я исправил ошибку.", True),
        ("Tôi đã sửa lỗi đăng nhập và tất cả các bài kiểm thử đều đạt.", False),
        ("I fixed the login bug, and it no longer crashes on empty names.", False),
        ("Done.", False),
    ],
)
def test_another_language_is_noticed(message, expected):
    assert extract.seems_other_language(parse_log(jsonl(say(message)))) is expected
