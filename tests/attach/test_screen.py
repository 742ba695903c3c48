"""The filter on a job's output, and drawing its screen on another terminal."""

import random
import re

import pytest
from pyghostty import Terminal

from supervisor import limits
from supervisor.attach.protocol import Size
from supervisor.attach.screen import Screen
from supervisor.attach.sequences import MODES, SequenceFilter, for_viewers

DRAWING = [
    *("word ", "x" * 27, "漢字", "é", "\r\n", "\r\n\r\n", "\b", "\x1b[K", "\x1b[J", "\x1b[0m", "\x1b[1;31m"),
    *("\x1b[44m", "\x1b[48;2;1;2;3m", "\x1b[2m", "\x1b[H", "\x1b[4;7H", "\x1b[2A", "\x1b[L", "\x1b[2P", "\x1b[3X"),
    *("\x1b[S", "\x1bM", "\x1b[2;5r", "\x1b[r", "\x1b[?1049h", "\x1b[?1049l", "\x1b[?25l", "\x1b[?2004h", "\x1b[?1h"),
    *("\x1b(0lqk\x1b(B", "\x1b]8;;https://example.test\x1b\\link\x1b]8;;\x07"),
]
DROPPED = [
    *("\x1b]52;c;c2VjcmV0\x07", "\x1b]52;c;?\x1b\\", "\x1b]0;title\x07", "\x1b]11;?\x07", "\x1b[21t", "\x1b[8;1;1t"),
    *("\x1b_Ga=T,t=t;L2V0Yw==\x1b\\", "\x1bP+q544e\x1b\\", "\x1b[>1u", "\x1b[?u", "\x1b[>4;2m", "\x1b[?2048h", "\x05"),
    *("\x1bZ", "\x1b[5i", "\x9b", "\x1b[?2048$p", "\x1b]52;c;" + "A" * 9000 + "\x07"),
]
QUESTIONS = ["\x1b[6n", "\x1b[c", "\x1b[>c", "\x1b[5n", "\x1b[?2026$p"]


def filtered_in_pieces(output, rng):
    data, sequences, pieces = output.encode(), SequenceFilter(), []
    while data:
        size = rng.choice([1, 2, 3, 7, 50] if len(data) < 300 else [7, 4096])
        pieces.append(sequences.feed(data[:size]))
        data = data[size:]
    return pieces


def test_viewers_get_only_what_draws_however_the_output_is_cut():
    for seed in range(300):
        rng = random.Random(seed)
        parts = rng.choices(DRAWING + DROPPED + QUESTIONS, k=12)
        shown = "".join(map(for_viewers, filtered_in_pieces("".join(parts), rng)))
        expected = "".join(part for part in parts if part in DRAWING)
        assert shown.replace("\x1b\\", "") == expected.replace("\x1b\\", ""), seed


def test_random_bytes_never_make_a_viewers_terminal_answer_or_wait():
    alphabet = [*"\x1b\x1b\x1b[[]?;>$6nc0pP_\\\x07\x01\x18b", "\x1b[6n", "\x1b[", "52;"]
    answers, viewer = [], Terminal(20, 6)
    viewer.on_reply(answers.append)
    for seed in range(500):
        rng = random.Random(seed)
        for piece in filtered_in_pieces("".join(rng.choices(alphabet, k=40)), rng):
            viewer.feed(for_viewers(piece))
            assert (answers, viewer.get("vt_ground", "bool")) == ([], True), seed
    viewer.feed("\x1b[6n")
    assert answers


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("\x1b[?1006;2048;1000h", "\x1b[?1006h\x1b[?1000h"),
        ("-\x1b[3b|", "----|"),
        ("-\x1b[0m\x1b[3b", "-\x1b[0m\x1b[3b"),
    ],
)
def test_combined_modes_and_repeats_are_spelled_out(output, shown):
    assert for_viewers(SequenceFilter().feed(output.encode())) == shown


def picture(terminal):
    columns, rows = terminal.size
    lines = [line.rstrip() for line in terminal.text().split("\n")]
    cells = [(x, y) for y, line in enumerate(lines) if line.isascii() for x, cell in enumerate(line) if cell != " "]
    return {
        "text": "\n".join(lines).rstrip(),
        "styles": [terminal.style(x, y) for x, y in cells if x < columns and y < rows],
        "cursor": terminal.cursor,
        "screen": terminal.get("active_screen", "int"),
        "modes": [terminal.mode(mode) for mode in MODES],
    }


def test_a_new_viewer_sees_the_same_screen_and_stays_in_step():
    for seed in range(80):
        rng = random.Random(seed)
        before = "".join(rng.choices(DRAWING, k=25))
        after = "".join(rng.choices([part for part in DRAWING if "1049" not in part], k=8))
        screen, always_there, viewer = Screen(Size(6, 20), print), Terminal(20, 6), Terminal(20, 6)
        screen.feed(before)
        always_there.feed(before)
        viewer.feed("$ supervisor attach\r\n" + screen.draw_all())
        viewer.feed(screen.draw_banner("detach key"))
        assert "detach key" in viewer.text()
        viewer.feed(screen.erase_banner())
        assert picture(viewer) == picture(always_there), seed
        for terminal in (screen, always_there, viewer):
            terminal.feed(after)
        assert picture(viewer) == picture(always_there) == picture(screen._terminal), seed
        assert "$ supervisor attach" in viewer.contents() or screen.is_alternate


def test_scrollback_is_bounded_and_lies_behind_a_full_screen_program():
    screen, viewer = Screen(Size(24, 80), print), Terminal(80, 24, scrollback=10**6)
    screen.feed("".join(f"line {number}\r\n" for number in range(30_000)) + "\x1b[?1049h\x1b[44m\x1b[2Jfull")
    drawn = screen.draw_all()
    numbers = [int(number) for number in re.findall(r"line (\d+)", drawn)]
    assert numbers == list(range(numbers[0], 30_000))
    assert 0.9 < len(numbers) / limits.MAX_SCROLLBACK_LINES < 1.1
    viewer.feed(drawn)
    assert (viewer.text().strip(), viewer.style(5, 5)["bg"]) == ("full", ("palette", 4))
    viewer.feed("\x1b[?1049l")
    assert viewer.text().split()[-1] == "29999"
