"""Detect a transcript's format from its content, and read it as a stream."""

import codecs
import errno
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

import orjson

from ... import limits, text
from ...fs import open_regular
from ..rules import AuditRules, default_rules
from . import claude, codex, mini
from .model import Transcript

Opener = Callable[[], IO[bytes]]
# What parsing raises for a record of a known type with an unexpected shape.
RECORD_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError)
BUFFER_BYTES = 1 << 20
_TRAJECTORY_STARTS = (
    *('{"info":', '{"messages":', '{"trajectory_format":', '{"instance_id":'),
    *('[{"role":', '[{"content":'),
)
FORMATS = "Claude Code, Codex or mini-swe-agent"


class NotATranscript(ValueError):
    """The file is not the log of any agent that we know."""


def read_path(path: Path, rules: AuditRules | None = None, *, for_run: bool = True) -> Transcript:
    """Read the transcript at a path, with the logs of its sub-agents. Raise OSError or NotATranscript."""
    folder = path.parent / path.stem / "subagents"  # Where Claude Code keeps them.
    subagent_logs = {found.name: partial(_open, found) for found in sorted(folder.rglob("agent-*.jsonl"))}
    with open(path, "rb", buffering=0) as file:
        find_log, max_line = partial(_sibling_opener, path), limits.MAX_TRANSCRIPT_LINE_BYTES
        return read(file, path.name, rules or default_rules(), subagent_logs, find_log, for_run, max_line)


def _open(path: Path) -> IO[bytes]:
    return open(open_regular(path), "rb", buffering=0)


def _sibling_opener(path: Path, name: str) -> Opener | None:
    """Return a function that opens the named file next to `path`, or None if there is no such file."""
    return partial(_open, path.parent / name) if os.path.isfile(path.parent / name) else None


def read(
    file: IO[bytes],
    name: str,
    rules: AuditRules,
    subagent_logs: Mapping[str, Opener],
    find_log: Callable[[str], Opener | None] = lambda _: None,
    for_run: bool = True,
    max_line: float = math.inf,
) -> Transcript:
    """Read a transcript in any known format, and close the file. Raise NotATranscript if it is none.

    The logs in `subagent_logs` are always read. `find_log` finds other logs that the transcript refers to.
    A line that is longer than `max_line` raises OSError.
    """
    log = Transcript(name, rules, for_run)
    with _text_stream(file) as (head, stream):
        if head.startswith(_TRAJECTORY_STARTS):
            _add_records(log, mini.MiniSweParser(log).add_record, _document_entries(log, stream))
        elif head.startswith("[{"):  # As `--output-format json --verbose` or `jq -s` write it.
            records = (entry for _, entry in _document_entries(log, stream) if type(entry) is dict)
            _read_records(log, records, subagent_logs, find_log)
        else:
            _read_records(log, _json_lines(log, stream, max_line), subagent_logs, find_log)
    if not log.agent:
        raise NotATranscript(f"it is not a transcript of {FORMATS}")
    return log


@contextmanager
def _text_stream(file: IO[bytes]) -> Iterator[tuple[str, IO[str]]]:
    """Yield the start of a file without white space, and the whole file as a text stream.

    The encodings are those of `text.decode`, which cannot stream. PowerShell's `>` writes UTF-16.
    """
    # With two buffers, `peek` waits for a full one even if the file is a slow pipe.
    buffered = io.BufferedReader(io.BufferedReader(cast(io.RawIOBase, file)), BUFFER_BYTES)
    head = buffered.peek()[:8192]
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    with io.TextIOWrapper(buffered, encoding, "replace", newline="\n") as stream:
        yield "".join(head.decode(encoding, "replace").split()), stream


def _document_entries(log: Transcript, stream: IO[str]) -> Iterator[tuple[str, Any]]:
    """Yield the entries of a log that is one JSON document. If it is cut off, count one skipped line and stop."""
    try:
        for entry in mini.JsonStream(stream).entries():
            log.lines_read += 1
            yield entry
    except (ValueError, RecursionError):
        log.lines_skipped += 1


def _read_records(
    log: Transcript,
    records: Iterator[dict[str, Any]],
    subagent_logs: Mapping[str, Opener],
    find_log: Callable[[str], Opener | None],
) -> None:
    """Read records as Claude Code's or Codex's, whichever recognises one first. Read sub-agents' logs too."""
    first = next((record for record in records if claude.recognises(record) or codex.recognises(record)), None)
    if first is None:
        return
    if not claude.recognises(first):
        _add_records(log, codex.CodexParser(log).add_record, chain([first], records))
        return
    followed: set[str] = set()

    def read_subagent(name: str) -> None:
        if name in followed or "/" in name or parser.in_subagent_file:
            return
        if opener := subagent_logs.get(name) or find_log(name):
            followed.add(name)
            log.subagent_logs.append(name)
            parser.in_subagent_file = True
            try:
                with opener() as file, _text_stream(file) as (_, stream):
                    _add_records(log, parser.add_record, _json_lines(log, stream))
            except OSError:
                log.lines_skipped += 1
            parser.in_subagent_file = False

    parser = claude.ClaudeParser(log, lambda agent: read_subagent(f"agent-{agent}.jsonl"))
    _add_records(log, parser.add_record, chain([first], records))
    for name in subagent_logs:
        read_subagent(name)


def _add_records(log: Transcript, add_record: Callable[[Any], None], records: Iterable[Any]) -> None:
    """Pass each record to a parser, and count those of an unexpected shape as skipped."""
    for record in records:
        try:
            add_record(record)
        except RECORD_ERRORS:
            log.lines_read -= 1
            log.lines_skipped += 1


def _json_lines(log: Transcript, stream: IO[str], max_line: float = math.inf) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON Lines stream, and count the lines that are too long or cannot be read."""
    limit, loads = limits.MAX_TRANSCRIPT_RECORD_BYTES, orjson.loads
    while line := stream.readline(limit):
        if len(line) == limit:
            length = limit
            while line and not line.endswith("\n"):
                line = stream.readline(BUFFER_BYTES)
                if (length := length + len(line)) > max_line:
                    raise OSError(errno.EFBIG, f"it has a line of more than {text.size(int(max_line))}")
            log.lines_skipped += 1
            continue
        try:
            record = loads(line)
        except ValueError:
            if not line.strip():
                continue
            record = _parse_leniently(line)
        if type(record) is dict:
            log.lines_read += 1
            yield record
        else:
            log.lines_skipped += 1


def _parse_leniently(line: str) -> Any:
    """Parse what orjson refuses: output cut in the middle of a character, or the BOM of a joined file."""
    try:
        return json.loads(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None
