import random
import shlex

from supervisor.audit import shell


def test_quoted_words_come_back_as_they_were():
    rng = random.Random(8)
    for _ in range(1000):
        commands = [
            ["x", *("".join(rng.choices("ab '\"\\|&;>()`$#\n*é", k=rng.randrange(6))) for _ in range(rng.randrange(4)))]
            for _ in range(rng.randint(1, 3))
        ]
        line = rng.choice([" && ", "|", "; ", "\n"]).join(map(shlex.join, commands))
        assert [(simple.words, simple.literal) for simple in shell.parse(line)] == [(words, True) for words in commands]


def test_no_text_is_refused():
    rng = random.Random(8)
    pieces = [*"a '\"\\|&;<>()`$#\n=", "<<E", "\nE\n", "if ", "fi", "sh -c "]
    for _ in range(3000):
        line = "".join(rng.choices(pieces, k=rng.randrange(14)))
        assert all(simple.words or simple.redirects for simple in shell.flattened(line))


def test_redirections_heredocs_and_branches_are_set_apart():
    cat, tail, b, c = shell.parse("A=1 cat <<'E' 2>&1 >o | tail $(x; y)\nrm -r x\nE\nfor i in 1 2; do b; done && c")
    assert (cat.words, cat.heredoc, cat.redirects[1:]) == (["cat"], "rm -r x\n", (("2>&", "1"), (">", "o")))
    assert (cat.after, tail.literal, b.conditional, c.conditional, c.before) == ("|", False, True, False, "&&")
