"""Render a run for the terminal: its summary, its patch and its timeline."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import limits, text
from ..console import notice
from ..fs import open_regular
from ..gitignore import Patterns
from ..journal.entries import CommandStart, ModelExchange, NetworkRequest, RunEnd
from ..journal.reader import JournalReader
from ..journal.values import Json, parse_timestamp, to_journal_value
from ..journal.writer import is_being_written
from ..outcome.facts import Changes, Facts, TrafficTotals
from ..outcome.rules import judge
from ..recording.output import AGENT_OUTPUT
from ..replay.disk_usage import describe_if_large
from ..replay.timeline import Step, Timeline, flatten, fold, select
from ..runs.archive import OUTPUT_FILE_NAME
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..summary import heading_parts, summary_rows
from ..verdict.acceptance import load_acceptance
from .common import OUTCOME_COLOURS, colourize, command_settings, write, write_json

PATCH_COLOURS = {b"diff": "bold", b"--- ": "bold", b"+++ ": "bold", b"@@": "cyan", b"+": "green", b"-": "red"}
FOLLOW_SECONDS = 0.25
MAX_CHANGES = 8
OUTPUT_LINES, FAILURE_LINES = 3, 10
TAIL_BYTES = 16 * limits.KIB
MAX_INDENT = 12
CHANGE_STYLES = {"added": ("+", "green"), "changed": ("~", "yellow"), "removed": ("-", "red")}


def write_patch(
    changes: Changes,
    store: Store,
    *,
    readable: bool = False,
    why_missing: str | None = None,
    old_store: Store | None = None,
) -> bool:
    """Print a patch, as escaped text on a terminal or with `readable`. Return whether the store lacked a content."""
    from ..replay.patch import Patch

    readable = readable or os.isatty(1)
    with open(1, "wb", closefd=False) as out:
        patch = Patch(changes, store, binary=not readable, old_store=old_store, why_missing=why_missing)
        for line in patch:
            out.write(_format_patch_line(line) if readable else line)
    for path, why in patch.left_out.items():
        notice(f"not in the patch: {text.printable(path)} ({why})")
    if patch.left_out:
        notice(f"showed {len(changes) - len(patch.left_out):,} of {text.count(len(changes), 'changed path')}")
    return patch.lacks_content


def _format_patch_line(line: bytes) -> bytes:
    colour = next((colour for start, colour in PATCH_COLOURS.items() if line.startswith(start)), None)
    return colourize("\t".join(map(text.printable, line[:-1].split(b"\t"))), colour, 1).encode() + b"\n"


def format_summary(facts: Facts, state: str, folder: RunFolder, *, fd: int, in_full: bool = False) -> str:
    """Format a run's summary for the stream `fd`. Its rows come from `supervisor.summary`."""
    outcome = judge(facts).outcome if facts.end else state
    if load_acceptance(folder):
        outcome = "review (accepted)"
    parts = [text.printable(facts.run), *heading_parts(facts)]
    rows = summary_rows(facts, state, folder, in_full=in_full)
    if large := describe_if_large(folder):
        rows.insert(next((at for at, row in enumerate(rows) if row[0] == "next"), len(rows)), ("store", large))
    width = max([8, *(len(text.printable(label)) for label, _ in rows)])
    lines = [f"{colourize(outcome.upper(), OUTCOME_COLOURS.get(outcome, 'bold'), fd)}  {'   '.join(parts)}"]
    for label, content in rows:
        shown = colourize(text.printable(label).ljust(width), "red" if label == "HIGH" else None, fd)
        lines.append(f"  {shown}  {text.printable(content)}")
    return "\n".join(lines)


@dataclass(frozen=True)
class TimelineOptions:
    """The flags of `replay` that choose which steps are listed, and how."""

    first: int
    last: int | None
    paths: Patterns
    failures: bool
    everything: bool
    json: bool

    def apply(self, steps: list[Step]) -> list[Step]:
        """Filter steps by range, failure and path, and fold them unless the options ask for every step."""
        if self.first or self.last is not None:
            last = float("inf") if self.last is None else self.last
            steps = select(steps, lambda step: self.first <= step.seq <= last, with_own=False)
        if self.failures:
            steps = select(steps, lambda step: step.failed, with_own=True)
        if self.paths:
            steps = select(steps, lambda step: step.path is not None and self.paths.match(step.path), with_own=False)
        return steps if self.everything or self.paths or self.json else fold(steps, MAX_CHANGES)


class TimelinePrinter:
    def __init__(self, folder: RunFolder, facts: Facts, options: TimelineOptions) -> None:
        self._folder, self._facts, self._options = folder, facts, options
        self._start_time = parse_timestamp(facts.began or facts.last.time)
        self._digits = max(4, len(str(facts.last.seq)))
        self._width = max(shutil.get_terminal_size().columns, 60) if os.isatty(1) else 200
        self._commands = self._shown = self._requests = 0
        self._totals = TrafficTotals()
        self._parts: dict[int, Path] = {}

    def print(self, home: StateDir, *, follow: bool) -> None:
        """Print the run's timeline. With `follow`, keep printing new steps until the run ends."""
        reader, timeline, ended = JournalReader(self._folder.journal), Timeline(), False
        while True:
            is_local = self._facts.start.data.host == os.uname().nodename
            # Check this before reading, so that nothing written before the end is missed.
            live = is_being_written(self._folder.journal) if is_local else self._folder.path.parent == home.runs
            if follow and not live:
                command_settings()  # Seals it, if its supervisor has died.
            for entry in reader:
                timeline.add(entry)
                if isinstance(entry.data, ModelExchange):
                    self._totals.add_call(entry.data)
                self._requests += isinstance(entry.data, NetworkRequest)
                self._commands += isinstance(entry.data, CommandStart)
                ended = isinstance(entry.data, RunEnd)
            self._parts = self._list_output()
            if not ended and self._parts and not follow:
                timeline.add_output(max(self._parts) + self._parts[max(self._parts)].stat().st_size)
            self._write_steps(self._options.apply(timeline.take(live=live and not ended)), lines=follow)
            if ended or not (follow and live):
                break
            time.sleep(FOLLOW_SECONDS)
        if not self._options.json:
            write(colourize(self._format_footer(ended, live, reader.torn_bytes), "dim", 1) + "\n")

    def _format_footer(self, ended: bool, live: bool, torn: int) -> str:
        parts = [f"showed {self._shown:,} of {text.count(self._commands, 'command')}"]
        options = self._options
        if self._shown < self._commands and not (options.paths or options.failures or options.everything):
            parts.append("--all shows every command")
        if calls := self._totals.models.total():
            spent = f"{self._totals.input_tokens:,} tokens in, {self._totals.output_tokens:,} out"
            parts.append(f"{text.count(calls, 'model call')}, {spent}")
        if self._requests:
            parts.append(text.count(self._requests, "network request"))
        if not ended:
            parts.append("the run is still going (add --follow to watch it)" if live else "the run has no verdict")
        if torn and not live:
            parts.append(f"the journal ends with an incomplete entry of {text.count(torn, 'byte')}")
        return "; ".join(parts)

    def _write_steps(self, steps: list[Step], *, lines: bool) -> None:
        self._shown += sum(step.kind == "command" for step in flatten(steps))
        if not self._options.json:
            with open(1, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as out:
                out.writelines(line + "\n" for line in self._format_steps(steps, False))
        elif lines:
            for step in flatten(steps):
                write_json(self._as_json(step), indent=None)
        else:
            write_json({"run": self._facts.run, "steps": [self._as_json(step) for step in flatten(steps)]})

    def _as_json(self, step: Step) -> Json:
        content = "\n".join(self._output_excerpt(step, FAILURE_LINES)) if step.kind == "output" else step.label
        fields = {"seq": step.seq, "kind": step.kind, "depth": step.depth, "failed": step.failed}
        fields |= {"text": to_journal_value(content), "after": round(max(step.time - self._start_time, 0), 3)}
        return fields | dict(to_journal_value(step.details))

    def _format_steps(self, steps: list[Step], in_failure: bool) -> Iterator[str]:
        for step in steps:
            indent = "  " * min(step.depth, MAX_INDENT)
            if step.kind == "output":
                limit = FAILURE_LINES if in_failure else OUTPUT_LINES
                yield from (self._format_output_line(indent, line) for line in self._output_excerpt(step, limit))
                continue
            minutes, seconds = divmod(max(step.time - self._start_time, 0), 60)
            clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{int(seconds):02d}"
            mark = colourize("!", "red", 1) if step.failed else " "
            margin = colourize(f"{step.seq:>{self._digits}} {clock}", "dim", 1)
            yield f"{margin} {mark} {indent}{self._step_label(step, self._width - self._digits - 11 - len(indent))}"
            if (log := step.details.get("log")) and OUTPUT_FILE_NAME.fullmatch(log):
                tail = _nonblank_lines(_read_range(self._folder.path / log, -TAIL_BYTES, TAIL_BYTES))[-FAILURE_LINES:]
                yield from (self._format_output_line(indent + "  ", line) for line in tail)
            yield from self._format_steps(step.children, step.failed)

    def _format_output_line(self, indent: str, line: str) -> str:
        margin = " " * (self._digits + 11) + indent
        return margin + colourize(self._shorten(f"| {line}", self._width - len(margin)), "dim", 1)

    def _shorten(self, content: str, room: int) -> str:
        return content if self._options.everything else text.shorten(content, max(room, 24))

    def _step_label(self, step: Step, room: int) -> str:
        content, facts = text.printable(step.label), step.details
        if step.kind == "change":
            sign, colour = CHANGE_STYLES[facts["change"]]
            return colourize(f"{sign} {content}", colour, 1)
        if step.kind == "folded":
            ((what, counts),) = facts.items()
            named = text.join_first([f"{name} ({n:,})" if n > 1 else name for name, n in counts.most_common()], 4)
            total = sum(counts.values())
            counted = text.count(total, "minor command") if what == "commands" else f"{total:,} more"
            return colourize(self._shorten(f"... {counted}: {named}", room), "dim", 1)
        if step.kind == "event":
            return colourize(content, "red" if step.failed else "cyan", 1)
        folder = facts["folder"] not in (".", "") and f"in {text.shorten(facts['folder'], 40)}"
        took = "seconds" in facts and text.duration(facts["seconds"])
        about = text.printable(", ".join(part for part in (folder, facts["status"], took) if part))
        line = self._shorten(f"{'$' if step.kind == 'command' else 'end of'} {content}", room - len(about) - 4)
        red = "red" if step.failed else None
        return colourize(line, red or "bold", 1) + colourize(f"  [{about}]", red, 1)

    def _list_output(self) -> dict[int, Path]:
        """Return the files of the agent's output, by the offset at which each begins."""
        names = (name for name in os.listdir(self._folder.path) if name.startswith(AGENT_OUTPUT))
        matches = filter(None, map(OUTPUT_FILE_NAME.fullmatch, names))
        return {int((match[1] or ".0")[1:]): self._folder.path / match[0] for match in matches}

    def _output_excerpt(self, step: Step, limit: int) -> list[str]:
        """Return a step's output, cut to about `limit` lines with a note of what is left out."""
        end = step.details["to"]
        start = max(step.details["from"], end - TAIL_BYTES)
        data = b"".join(
            _read_range(path, max(start - offset, 0), end - max(start, offset))
            for offset, path in sorted(self._parts.items())
            if start - limits.MAX_OUTPUT_PART_BYTES < offset < end
        )
        lines = _nonblank_lines(data[-TAIL_BYTES:])
        is_complete = start == step.details["from"] and (data or self._folder.pruned.exists())
        if is_complete and (len(lines) <= limit + 1 or self._options.everything):
            return lines
        size = text.size(end - step.details["from"])
        if start > step.details["from"] or not lines:
            return [f"... {size} of output{', which ends:' if lines else ', not kept'}", *lines[-limit:]]
        head = limit // 2
        return [*lines[:head], f"... {len(lines) - limit:,} more lines", *lines[head - limit :]]


def _read_range(path: Path, offset: int, size: int) -> bytes:
    """Read part of a file, or nothing if it is unreadable. A negative offset counts from the end."""
    with contextlib.suppress(OSError, OverflowError), open(open_regular(path, follow=False), "rb") as file:
        file.seek(offset if offset >= 0 else max(os.fstat(file.fileno()).st_size + offset, 0))
        return file.read(size)
    return b""


def _nonblank_lines(data: bytes) -> list[str]:
    return [line.expandtabs() for line in text.plain_output(data).split("\n") if line.strip()]
