"""The three-way merge of texts agrees with git's."""

import random
import subprocess

from supervisor.replay.merge import Conflict, merge_text


def edited(rng, lines, side):
    lines = list(lines)
    for number in range(rng.randrange(1, 3)):
        at = rng.randrange(len(lines) + 1)
        lines[at : at + rng.randrange(3)] = [f"{side} {number} {i}\r\n" for i in range(rng.randrange(3))]
    return "".join(lines).encode()


def test_whatever_is_merged_is_what_git_would_make_of_it(tmp_path):
    rng, base, merged = random.Random(1), [f"line {number}\n" for number in range(20)], 0
    for _ in range(120):
        sides = {
            "ours": edited(rng, base, "ours"),
            "base": "".join(base).encode(),
            "theirs": edited(rng, base, "theirs"),
        }
        for name, content in sides.items():
            (tmp_path / name).write_bytes(content)
        by_git = subprocess.run(["git", "merge-file", "-p", *sides], cwd=tmp_path, capture_output=True)
        try:
            result = merge_text(sides["base"], sides["ours"], sides["theirs"])
        except Conflict:
            result = None
        assert result == (None if by_git.returncode else by_git.stdout), sides
        merged += result is not None
    assert 30 < merged < 110
