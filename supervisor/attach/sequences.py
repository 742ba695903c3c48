"""Chooses which of a job's control sequences reach its screen and its viewers. All that is not listed is dropped."""

import codecs
import re

# The DEC private modes that a job may set, with their usual values.
MODES = {
    1: False,  # Application cursor keys.
    5: False,  # Reverse video.
    7: True,  # Wrap at the right edge.
    25: True,  # Visible cursor.
    **dict.fromkeys((9, 1000, 1002, 1003, 1006), False),  # Mouse reports.
    1004: False,  # Focus reports.
    2004: False,  # Bracketed paste.
}
ALTERNATE_SCREEN_MODES = (47, 1047, 1049)
# Origin mode, the saved cursor and synchronised output are passed on too. A redraw does not set them from `MODES`.
_ALL_MODES = [str(mode) for mode in (*MODES, *ALTERNATE_SCREEN_MODES, 6, 1048, 2026)]
_MODE = f"(?:{'|'.join(_ALL_MODES)})"
MAX_SEQUENCE_CHARACTERS = 4096

# These follow an ESC.
_DRAWING = (
    r"\[[0-9;:]{0,128}[@A-MPSTXZ`adefgmr]|\[[0-9]{0,3}b|\[[su]|\[4[hl]|\[[0-6]? q|\[!p"
    rf"|\[\?{_MODE}[hl]|[78=>DEHMc]|[()][0AB]"
    r"|\]8;[ -~]{1,2048}(?:\x07|\x1b\\)"  # A link.
)
_QUESTION = rf"\[>?0?c|\[[56]n|\[\?{_MODE}\$p"
_STRING_START, _STRING_BODY = r"[\]PX^_k]", r"[^\x07\x18\x1a\x1b\n]*"
_ANY = rf"\[[0-?]*[ -/]*[@-~]?|{_STRING_START}{_STRING_BODY}(?:\x07|\x1b\\)?|[ -/]*[0-~]?"
# The ESC \ that ends a link stays. Alone, it does nothing.
_UNLISTED = re.compile(rf"\x1b(?!{_DRAWING}|{_QUESTION}|\\)(?:{_ANY})")
_UNLISTED_CONTROLS = re.compile(r"[\x00-\x06\x10-\x1a\x1c-\x1f\x7f-\x9f]")
_QUESTIONS = re.compile(rf"\x1b(?:{_QUESTION})")
_UNFINISHED = re.compile(rf"\x1b(?:\[[0-?]*[ -/]*|({_STRING_START}){_STRING_BODY}(\x1b?)|[ -/]*)\Z")
_SEVERAL_MODES = re.compile(r"\x1b\[\?([0-9;]+)([hl])")
_HAS_REPEAT = re.compile(r"\x1b\[[0-9]+b")
# Other sequences are matched too, so that the last letter of one is not taken for the character to repeat.
_REPEAT = re.compile(rf"\x1b(?:{_DRAWING}|\\)|([ -~])\x1b\[([0-9]{{1,3}})b")


class SequenceFilter:
    """Filters a stream of output. What it returns never ends inside a sequence or a character."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> str:
        """Return the text, the sequences that draw, and the questions that the screen answers."""
        output, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        last = output.rfind("\x1b", 0, -1)  # An ESC at the very end may be the start of a string's terminator.
        if match := _UNFINISHED.search(output, max(last, 0)):
            output, self._unfinished = output[: match.start()], match[0]
            if len(match[0]) > MAX_SEQUENCE_CHARACTERS:
                # Keep only enough to drop the rest of it too.
                self._unfinished = f"\x1b_{match[2]}" if match[1] else "\x1b[<"
        return _UNLISTED_CONTROLS.sub("", _UNLISTED.sub(_listed_modes, output))


def _listed_modes(sequence: re.Match[str]) -> str:
    """Return what is kept of an unlisted sequence: if it sets several modes at once, the listed ones."""
    if match := _SEVERAL_MODES.fullmatch(sequence[0]):
        return "".join(f"\x1b[?{mode}{match[2]}" for mode in match[1].split(";") if mode in _ALL_MODES)
    return ""


def for_viewers(filtered: str) -> str:
    """Remove the questions, which the screen has answered, and spell out REP, which many terminals lack."""

    def repeat(match: re.Match[str]) -> str:
        return match[1] * (1 + max(int(match[2]), 1)) if match[1] else match[0]

    shown = _QUESTIONS.sub("", filtered)
    return _REPEAT.sub(repeat, shown) if _HAS_REPEAT.search(shown) else shown


def set_modes(values: dict[int, bool]) -> str:
    """Return the sequences that set these modes. Those to clear come first, since the mouse modes clear each other."""
    return "".join(f"\x1b[?{mode}{'lh'[on]}" for mode, on in sorted(values.items(), key=lambda item: item[1]))


# Plain text: no style or link, ASCII, no insert or origin mode, and no margins. This moves the cursor.
PLAIN = "\x1b[0m\x1b]8;;\x1b\\\x1b(B\x0f\x1b[4l\x1b[?6l\x1b[?7h\x1b[r"
