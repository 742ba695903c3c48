"""Keeps what a job's terminal shows, in libghostty-vt, and draws it again on another terminal."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from pyghostty.core import Terminal, check, ffi, init_sized, lib, read_buf

from .. import limits
from .protocol import Size
from .sequences import MODES, PLAIN, set_modes

INSERT_MODE, ORIGIN_MODE, WRAP_MODE, KEYPAD_MODE = 4, 6, 7, 66
_BASIC_COLOUR = re.compile(r"\x1b\[([34])8;5;([0-9]|1[0-5])m")


class Screen:
    """A terminal that nobody sees. `reply` gets its answers to the job's questions. It is not thread-safe."""

    def __init__(self, size: Size, reply: Callable[[bytes], None]) -> None:
        self.size = size
        self._terminal = terminal = Terminal(size.columns, size.rows, limits.MAX_SCROLLBACK_LINES)
        max_bytes = ffi.new("size_t*", limits.MAX_SCROLLBACK_BYTES)
        check(lib.ghostty_terminal_set(terminal._t[0], lib.GHOSTTY_TERMINAL_OPT_SCROLLBACK_MAX_BYTES, max_bytes), "set")
        terminal.on_reply(reply)

    def feed(self, output: str) -> None:
        self._terminal.feed(output)

    def resize(self, size: Size) -> None:
        self._terminal.resize(size.columns, size.rows)
        self.size = size

    @property
    def is_alternate(self) -> bool:
        """Whether a full-screen program has switched to the alternate screen."""
        return bool(self._terminal.get("active_screen", "int"))

    def draw_all(self) -> str:
        """Return what shows the scrollback and the screen on a terminal of this size, below what that has shown."""
        if was_alternate := self.is_alternate:
            self.feed("\x1b[?47l")  # Only the active screen can be read. This mode switches without clearing.
        rows = self._terminal.get("scrollback_rows", "size_t")
        scrollback = self._format("history", rows) if rows else ""
        behind = self._draw_rows(self.size.rows) + "\r\n" if was_alternate else ""
        if was_alternate:
            self.feed("\x1b[?47h")
        return scrollback + "\r\n" * (self.size.rows - (not rows)) + behind + self.draw(switch=was_alternate)

    def draw(self, *, switch: bool) -> str:
        """Return what draws the screen again. With `switch`, the terminal may be on the wrong one of its two."""
        terminal = self._terminal
        parts = [f"\x1b[?1049{'lh'[self.is_alternate]}" * switch, PLAIN, self._draw_rows(self.size.rows)]
        parts.append(set_modes({mode: terminal.mode(mode) for mode in MODES}))
        parts.append("\x1b=" if terminal.mode(KEYPAD_MODE) else "\x1b>")
        return "".join(parts) + self._restore_cursor()

    def draw_banner(self, banner: str) -> str:
        """Return what covers the top right corner with a line of text."""
        banner = banner[-self.size.columns :]
        return f"{PLAIN}\x1b[1;{self.size.columns - len(banner) + 1}H\x1b[7m{banner}\x1b[0m{self._restore_cursor()}"

    def erase_banner(self) -> str:
        return PLAIN + self._draw_rows(1) + self._restore_cursor()

    def _restore_cursor(self) -> str:
        """Return what undoes `PLAIN`: it sets the margins, and the cursor's place and style."""
        terminal = self._terminal
        # The library writes these only after some content.
        cursor = self._format("active", 1, with_cursor=True).removeprefix(self._format("active", 1))
        modes: str = "\x1b[?6h" * terminal.mode(ORIGIN_MODE) + "\x1b[?7l" * (not terminal.mode(WRAP_MODE))
        return modes + cursor + ("\x1b[4h" if terminal.mode(INSERT_MODE, ansi=True) else "")

    def _draw_rows(self, count: int) -> str:
        erased = "".join(f"\x1b[{row + 1}H\x1b[2K{self._draw_empty_row(row)}" for row in range(count))
        return f"{erased}\x1b[H{self._format('active', count)}\x1b[0m"

    def _draw_empty_row(self, row: int) -> str:
        """Return what colours a row that has no text, since the library leaves such rows out."""
        if self._terminal._format_sel(self._select("active", row, row)).strip():
            return ""
        colours = [self._background(column, row) for column in range(self.size.columns)]
        spans = (f"\x1b[{colour}m{' ' * len(list(cells))}" for colour, cells in groupby(colours))
        return _with_basic_colours("".join(spans)) + "\x1b[0m" if any(colours) else ""

    def _background(self, column: int, row: int) -> str:
        """Return the SGR parameters of the colour with which a cell was erased, or "" if it has none."""
        cell, kind = ffi.new("GhosttyCell*"), ffi.new("int*")
        check(lib.ghostty_grid_ref_cell(self._terminal.ref(column, row), cell), "cell")
        lib.ghostty_cell_get(cell[0], lib.GHOSTTY_CELL_DATA_CONTENT_TAG, kind)
        if kind[0] == lib.GHOSTTY_CELL_CONTENT_BG_COLOR_PALETTE:
            lib.ghostty_cell_get(cell[0], lib.GHOSTTY_CELL_DATA_COLOR_PALETTE, index := ffi.new("uint8_t*"))
            return f"48;5;{index[0]}"
        if kind[0] == lib.GHOSTTY_CELL_CONTENT_BG_COLOR_RGB:
            lib.ghostty_cell_get(cell[0], lib.GHOSTTY_CELL_DATA_COLOR_RGB, rgb := ffi.new("GhosttyColorRgb*"))
            return f"48;2;{rgb.r};{rgb.g};{rgb.b}"
        return ""

    def _select(self, area: str, first_row: int, last_row: int) -> Any:
        selection = init_sized("GhosttySelection")
        selection.start = self._terminal.ref(0, first_row, area)[0]
        selection.end = self._terminal.ref(self.size.columns - 1, last_row, area)[0]
        return selection

    def _format(self, area: str, rows: int, *, with_cursor: bool = False) -> str:
        """Return the first rows of "history" or of the "active" screen, as text with control sequences."""
        options, formatter = init_sized("GhosttyFormatterTerminalOptions"), ffi.new("GhosttyFormatter*")
        selection = self._select(area, 0, rows - 1)
        options.emit, options.selection = lib.GHOSTTY_FORMATTER_FORMAT_VT, selection
        options.unwrap = area == "history"
        extra = options.extra
        extra.scrolling_region = extra.screen.cursor = extra.screen.style = extra.screen.charsets = with_cursor
        check(lib.ghostty_formatter_terminal_new(ffi.NULL, formatter, self._terminal._t[0], options[0]), "formatter")
        try:
            return _with_basic_colours(read_buf(lambda *into: lib.ghostty_formatter_format_buf(formatter[0], *into)))
        finally:
            lib.ghostty_formatter_free(formatter[0])

    def close(self) -> None:
        self._terminal.close()


def _with_basic_colours(drawn: str) -> str:
    """Write the first 16 colours in the short form that every terminal knows."""

    def shorten(match: re.Match[str]) -> str:
        is_bright, colour = divmod(int(match[2]), 8)
        return f"\x1b[{10 * int(match[1]) + 60 * is_bright + colour}m"

    return _BASIC_COLOUR.sub(shorten, drawn)
