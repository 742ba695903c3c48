"""Search the source files under a path for model calls. No link is followed, and nothing is imported."""

import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import limits, text
from ...fs import open_regular, read_file, real_path
from ...gitignore import IgnoreRules
from ..rules import cpu_limit
from .python import PythonSyntax
from .sites import CallSite, CallsiteRules, SearchTimeout, SourceParseError, Syntax, find_sites

GRAMMARS = {
    **dict.fromkeys((".py", ".pyw"), "python"),
    **dict.fromkeys((".js", ".mjs", ".cjs", ".jsx"), "javascript"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "typescript"),
    ".tsx": "tsx",
}


@dataclass
class FileSearchResult:
    """The call sites found in one file, or the problem that kept a file or folder from being searched."""

    path: Path
    sites: list[CallSite] = field(default_factory=list)
    problem: str | None = None
    undecided: bool = False  # Whether the problem may hide a call.


def detect_grammar(path: Path) -> str | None:
    """Return a file's language from its extension or its #! line, or None if it is not one that we search."""
    if path.suffix:
        return GRAMMARS.get(path.suffix.lower())
    try:
        with open(open_regular(path), "rb") as file:
            found = re.match(rb"#!.*\b(python|node)", file.readline(200))
    except OSError:
        return None
    return found and {b"python": "python", b"node": "javascript"}[found[1]]


def search(top: Path, workspace: Path, rules: CallsiteRules) -> Iterator[FileSearchResult]:
    """Search a file, or every source file under a folder. `top` itself is searched even if it would be ignored."""
    if not top.is_dir():
        yield _search_file(top, detect_grammar(top) or "", rules, follow=True)
        return
    ignored, real = IgnoreRules(rules.ignore, ()), real_path(top)
    start = os.fsencode(real.relative_to(workspace)) if workspace in real.parents else b""
    pending = [(top, b"" if ignored.ignores_folder(start) else start)]
    while pending:
        folder, relative_folder = pending.pop()
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
            folders = {entry.name for entry in entries if entry.is_dir(follow_symlinks=False)}
        except OSError as error:
            yield FileSearchResult(folder, problem=error.strerror, undecided=True)
            continue
        if folder != top and any(entry.name == "pyvenv.cfg" for entry in entries):
            continue
        for entry in entries:
            path, name = folder / entry.name, os.path.join(relative_folder, os.fsencode(entry.name))
            if entry.name in folders:
                pending += [] if ignored.ignores_folder(name) else [(path, name)]
            elif ignored.ignores_file(name):
                continue
            elif entry.is_symlink():
                if path.suffix.lower() in GRAMMARS and real not in real_path(path).parents:
                    yield FileSearchResult(
                        path, problem="it is a link to a file outside the searched folder", undecided=True
                    )
            elif grammar := detect_grammar(path):
                yield _search_file(path, grammar, rules, follow=False)


def _search_file(path: Path, grammar: str, rules: CallsiteRules, *, follow: bool) -> FileSearchResult:
    try:
        content = read_file(path, limits.MAX_SOURCE_BYTES, follow=follow)
    except OSError as error:
        return FileSearchResult(path, problem=error.strerror, undecided=True)
    return search_source(path, content, grammar, rules)


def search_source(path: Path, content: bytes, grammar: str, rules: CallsiteRules) -> FileSearchResult:
    """Find the model calls in one file's content, within a time limit."""
    source = _decode(content, grammar)
    may_call = rules.might_call(source)
    seconds = limits.MAX_SOURCE_SECONDS_PER_MIB * max(len(content) / limits.MIB, 0.5)
    try:
        syntax = _parse(source, grammar, seconds)
        if not may_call:
            return FileSearchResult(path)
        with cpu_limit(seconds, SearchTimeout()):
            sites = find_sites(syntax, rules)
            for line, region in syntax.unparsed_regions():
                if rules.might_hide_call(region):
                    return FileSearchResult(path, sites, f"line {line} does not parse", undecided=True)
    except SourceParseError as error:
        return FileSearchResult(path, problem=str(error), undecided=may_call)
    return FileSearchResult(path, sites)


def _decode(content: bytes, grammar: str) -> str:
    """Decode source code, replacing invalid bytes. Python may declare its own encoding."""
    with suppress(UnicodeDecodeError):
        return text.decode(content)
    if grammar == "python":
        with suppress(SyntaxError, ValueError, LookupError):
            return importlib.util.decode_source(content)
    return text.decode(content.decode("utf-8", "replace").encode())


def _parse(source: str, grammar: str, seconds: float) -> Syntax[Any]:
    if grammar == "python":
        return PythonSyntax(source)
    from .javascript import JavaScriptSyntax

    return JavaScriptSyntax(source, grammar, seconds)
