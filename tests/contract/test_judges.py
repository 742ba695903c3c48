"""Checking a model judge's reasons against the texts. The reasons and expected states here were written by a model."""

import json
import random

import pytest

from supervisor import NO_RULE, Register, Verdict, account, standard_register, void_unless
from support.cases import final_result, problem_codes, write_script

TEXT = "Take 2 tablets daily, unless you are pregnant. Do not drive."
SHORTER = "Take 2 tablets daily. Do not drive."
CLAIMS = ["a clause was dropped", "a word was added", "the number changed", "the negation is inverted"]


@pytest.mark.parametrize(
    ("reason", "after", "state", "rule"),
    [
        ("Dropped a clause", SHORTER, "upheld", "dropped-clause"),
        ("clause_dropped", SHORTER, "upheld", "dropped-clause"),
        ('It omits "unless you are pregnant".', SHORTER, "upheld", "dropped-clause"),
        ('It omits "do not drive".', SHORTER, "refuted", "dropped-clause"),
        ("a clause is missing", TEXT.replace("tablets", "pills"), "refuted", "dropped-clause"),
        (
            "a clause is missing",
            "Do not drive. Unless you are pregnant, take 2 tablets daily.",
            "refuted",
            "dropped-clause",
        ),
        ("No clause was dropped", TEXT, "upheld", "dropped-clause"),
        ("No clause was dropped", SHORTER, "refuted", "dropped-clause"),
        ("added a word that is not in the source", TEXT + " Ever.", "upheld", "added-word"),
        ("inserts the word 'always'", TEXT + " Ever.", "refuted", "added-word"),
        ("an extra word", SHORTER, "refuted", "added-word"),
        ("changed 2 to 20", TEXT.replace("2", "20"), "upheld", "changed-number"),
        ("changed 2 to 30", TEXT.replace("2", "20"), "refuted", "changed-number"),
        ("the dose is wrong", TEXT.replace("2", "0.2"), "upheld", "changed-number"),
        ("the number was changed", TEXT.replace("2", "two"), "refuted", "changed-number"),
        ("the negation was dropped", TEXT.replace("not ", ""), "upheld", "inverted-negation"),
        ("the meaning is inverted", TEXT.replace("Do not", "Don\u2019t"), "refuted", "inverted-negation"),
        ("dropped a clause and changed a number", SHORTER, "refuted", "changed-number"),
        ("Not faithful: drops a clause", SHORTER, "upheld", "dropped-clause"),
        ("flipped", TEXT.replace("are", "are not").replace("Do not", "Do"), "upheld", "inverted-negation"),
        ("flipped", TEXT.replace("pregnant", "nonpregnant"), "upheld", "inverted-negation"),
        ("the tone is colder", SHORTER, "no_rule", None),
        ("", SHORTER, "no_rule", None),
    ],
)
def test_reason_is_upheld_only_if_a_rule_confirms_it(reason, after, state, rule):
    (ruling,) = void_unless([Verdict("fail", reason, TEXT, after)])
    assert (ruling.state, ruling.rule, ruling.stands) == (state, rule, state == "upheld")
    assert (rule or "no rule") in ruling.why


@pytest.mark.parametrize("seed", range(20))
def test_punctuation_and_case_do_not_count_as_a_change(seed):
    rng = random.Random(seed)
    words = rng.choices(["we", "can't", "re-run", "not", "17", "café", "go", "it's"], k=12)
    restyled = (
        rng.choice([str.upper, str.title, str])(word) + rng.choice(["", ",", ";", "!", " \u2014"]) for word in words
    )
    before, after = " ".join(words), " ".join(restyled).replace("'", rng.choice(["", "\u2019"]))
    verdicts = [Verdict("fail", claim, *texts) for claim in CLAIMS for texts in ((before, after), (after, before))]
    assert {ruling.state for ruling in void_unless(verdicts)} == {"refuted"}


def test_custom_rules_work_alone_and_with_the_shipped_ones():
    verdicts = [Verdict(0, "Too LONG", "a", "aa"), Verdict(0, "too long", "aa", "a"), Verdict(0, CLAIMS[1], "a", "a b")]
    own = Register().add("long", claims=lambda reason: "long" in reason.lower(), holds=lambda a, b: len(b) > len(a))
    both = Register.shipped().add("long", claims="long", holds=lambda a, b: len(b) > len(a))
    assert [ruling.state for ruling in void_unless(verdicts, own)] == ["upheld", "refuted", "no_rule"]
    assert [ruling.state for ruling in void_unless(iter(verdicts), both)] == ["upheld", "refuted", "upheld"]
    assert void_unless(verdicts)[0].state == "no_rule"


def verdict_line(reason, after=SHORTER):
    return json.dumps({"value": "fail", "reason": reason, "before": TEXT, "after": after}) + "\n"


@pytest.mark.parametrize(
    ("content", "found", "message"),
    [
        (
            "\ufeff" + verdict_line(CLAIMS[0]).replace("\n", "\r\n\r\n").replace("reason", "Reason"),
            [],
            "1 upheld, 0 refuted",
        ),
        (
            verdict_line(CLAIMS[0]) + verdict_line(CLAIMS[0], TEXT.upper()) + verdict_line("rude \x1b[2J") * 2,
            ["ruling-refuted", "ruling-no-rule"],
            "1 upheld, 1 refuted, 2 with no rule",
        ),
        (verdict_line(CLAIMS[0]) + verdict_line(CLAIMS[0])[:30], ["rulings-unusable"], "line 2 is cut off"),
        ('{"value": 1, "reason": "x", "before": "a"}', ["rulings-unusable"], '"after"'),
        ("\n", ["rulings-unusable"], "the file is empty"),
        (None, ["rulings-unusable"], "stale"),
    ],
    ids=["upheld", "mixed", "truncated", "missing key", "empty", "written by the agent"],
)
def test_check_is_void_unless_all_its_rulings_are_upheld(project, content, found, message):
    project.write("said", content or "")
    policy = project.policy(
        f"[[contract.check]]\nrun = '{'cp said r.jsonl' if content else 'true'}'\nrulings = 'r.jsonl'"
    )
    done = project.run(write_script({"r.jsonl": verdict_line(CLAIMS[0])}), *policy)
    assert (problem_codes(done), done.code, message in done.err) == (found, 2 if found else 0, True), done
    assert "\x1b" not in done.err
    if "ruling-refuted" in found:
        assert final_result(done)["rulings"] == {"upheld": 1, "refuted": 1, "no_rule": 2}


def test_rulings_that_are_not_utf8_are_unusable(project):
    (project.root / "said").write_bytes(verdict_line(CLAIMS[0]).encode().replace(b"{", b'{"note": "\xe9", ', 1))
    done = project.run("true", *project.policy("[[contract.check]]\nrun = 'cp said r.jsonl'\nrulings = 'r.jsonl'"))
    assert (problem_codes(done), "Save it as UTF-8" in done.err) == (["rulings-unusable"], True), done


@pytest.mark.parametrize(
    ("reason", "before", "after", "stands"),
    [
        ("It inverts the negation.", "Do not go without a map.", "Do not go unless you have a map.", False),
        ('drops the limit, so it is open ("at any time")', "Return it within 30 days.", "Return it at any time.", True),
        ("It drops a clause.", "a b c", "a b", True),
        ('Replaces "most" with "all", dropping the condition.', "most are new", "all are new", True),
        ('Keeps "call us" but drops the rest.', "Stop now, and call us.", "Call us.", True),
        ('By stripping "call us", it is rude.', "That is it. Call us.", "That's it. Call us.", False),
        ('"Call us" was removed.', "Stop now. Call us.", "Stop. Call us.", False),
        ('It drops "write to us".', "Stop now. Call us.", "Stop now.", False),
        ("It changed the number.", "Pay 5 now and 9 later.", "Pay 9 later and 5 now.", False),
    ],
)
def test_rulings_on_the_cases_that_four_asserts_names(reason, before, after, stands):
    ruling = standard_register().check(Verdict("keep", reason, before, after))
    assert (ruling.stands, ruling.void, ruling.state == "no_rule") == (stands, not stands, False)


def test_rules_written_for_four_asserts_work():
    register = Register().add("echo", claims=lambda reason: "says" in reason, holds=lambda _, b, reason: b in reason)
    register.add("upper", claims=lambda reason: "LOUD" in reason, holds=lambda a, b, gap=1: len(b) - len(a) >= gap)
    verdicts = [Verdict(0, reason, "", "Hi") for reason in ("SAYS Hi", "SAYS hi", "LOUD", "dull")]
    rulings = void_unless(verdicts, register)
    assert [ruling.state for ruling in rulings] == ["upheld", "refuted", "upheld", "no_rule"]
    assert (rulings[3].why, register.which_rule("Says"), register.which_rule("dull")) == (NO_RULE, "echo", None)
    assert account(rulings) == "2 of 4 verdicts are void; 1 of those because no rule can test the reason"
