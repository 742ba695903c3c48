"""Work out what a transcript's tool calls did: which verified the work, and which changed files."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ..shell import SimpleCommand, parse_nested
from . import classify
from .transcripts import model
from .transcripts.model import FAILED, OK, REFUSED, FileEdit, ToolCall, Transcript

_QUERY_PROGRAMS = frozenset(
    {"grep", "egrep", "fgrep", "ugrep", "rg", "diff", "cmp", "test", "[", "which", "pgrep", "find"}
)
_MAY_WRITE = re.compile(
    r">(?!&| ?/dev/null)|\b(?:sed -|perl -|tee |mv |cp |rm |patch|apply|truncate |open\(|write_text)"
)
_PYTHON_WRITE = re.compile(
    r"""open\(['"]([^'"\n]{1,300})['"], ?['"][wa]|Path\(['"]([^'"\n]{1,300})['"]\)\.write_text"""
)
_ASSIGNED_SUBSTITUTION = re.compile(r"=\"?\$\(([^()\n]{1,200})\)")
_TEST_TOOL = re.compile(r"run_?tests?$", re.IGNORECASE)
_SHELL_TOOL = re.compile(r"mcp__.{0,200}(?:exec(?:ute)?|run|shell|bash|terminal|command)\w{0,20}", re.IGNORECASE)
_NUMBERED_TEST = re.compile(r"(?:echo |printf |# ).{0,20}\btest(?: case)? #?[0-9]", re.IGNORECASE)
_TEST_WORD = re.compile(r"(?<![a-z])(?:assert|test)", re.IGNORECASE)
_OUTPUT_REDIRECTS = (">", ">|", "1>", "&>", ">>")


def is_query(command: SimpleCommand) -> bool:
    """Return whether a command is a query, such as grep or diff, whose exit status 1 means "no" and not an error."""
    words = command.words[1:] if command.words[:1] in (["git"], ["xargs"]) else command.words
    return classify.program_name(words) in _QUERY_PROGRAMS


def _searches_for_failure(command: SimpleCommand) -> bool:
    """Return whether a command searches for failures, as `grep FAIL` does, so that no match is good news."""
    words = " ".join(command.words).lower()
    return "-v" in command.words or (("fail" in words or "error" in words) and "pass" not in words)


class CallAnalyzer:
    """Answers questions about one transcript's tool calls, and caches their parsed command lines."""

    def __init__(self, log: Transcript) -> None:
        self._log = log
        self.commands = lru_cache(maxsize=1024)(parse_nested)
        self.command_kinds = lru_cache(maxsize=1024)(self._command_kinds)

    def _command_kinds(self, command: str) -> frozenset[str]:
        """Return which of TEST, BUILD and LINT a command line runs, including in `name=$(...)`."""
        lines = [command, *_ASSIGNED_SUBSTITUTION.findall(command)]
        kinds = (self._log.rules.classify_command(simple.words) for line in lines for simple in self.commands(line))
        return frozenset(filter(None, kinds))

    def verification_kinds(self, call: ToolCall) -> frozenset[str]:
        """Return which of TEST, BUILD and LINT a tool call ran."""
        if call.state == REFUSED:
            return frozenset()
        if call.command:
            return self.command_kinds(call.command)
        return frozenset({classify.TEST} if _TEST_TOOL.search(call.name) else ())

    def verification_passed(self, call: ToolCall) -> bool:
        """Return whether a call shows its test, build or linter passing. Its exit status may be a later command's."""
        if call.state == OK and call.ends_with_pass and self._repeats_a_test(call):
            return True
        if call.state != FAILED or call.shows_failure:
            return (call.state == OK or call.reports_pass) and not call.shows_failure
        last = self.commands(call.command or "")[-1:]
        if not last or self._log.rules.classify_command(last[0].words):
            return False
        return call.reports_pass or (
            last[0].before == "|" and call.code == 1 and is_query(last[0]) and _searches_for_failure(last[0])
        )

    def _repeats_a_test(self, call: ToolCall) -> bool:
        """Return whether a line runs one test command several times and no other, so that the last result counts."""
        commands = (it.words for it in self.commands(call.command or ""))
        tests = [words for words in commands if self._log.rules.classify_command(words) == classify.TEST]
        return len(tests) > 1 and all(words == tests[0] for words in tests)

    def may_run_tests(self, call: ToolCall) -> bool:
        """Return whether a call can run tests under another name: a sub-agent, a script, a task or a git hook."""
        if not call.command:
            return call.delegates
        return any(classify.may_run_tests(simple.words) for simple in self.commands(call.command))

    def hides_commands(self, call: ToolCall) -> bool:
        """Return whether a call shows the results of unknown commands: an MCP server's shell, or another terminal."""
        if not call.command:
            return _SHELL_TOOL.fullmatch(call.name) is not None
        return any(classify.shows_other_terminal(simple.words) for simple in self.commands(call.command))

    def runs_own_tests(self, call: ToolCall) -> bool:
        """Return whether a command line is a test that the agent made up: numbered steps, or a program that asserts."""
        programs = (it for it in self.commands(call.command or "") if classify.runs_code(it.words))
        return bool(_NUMBERED_TEST.search(call.command or "")) or any(
            _TEST_WORD.search(" ".join([*it.words[1:], it.heredoc or ""])) and not classify.lists_only(it.words)
            for it in programs
        )

    def ran_no_test(self, call: ToolCall) -> bool:
        """Return whether a test command stopped before its first test, because it was called wrongly."""
        last = self.commands(call.command or "")[-1:]
        return call.code in (126, 127) or bool(last and classify.ran_no_test(last[0].words, call.code))

    def failed(self, call: ToolCall) -> bool:
        """Return whether a call ran and failed, as far as the transcript shows. A query's "no" is not a failure."""
        if call.state != FAILED:
            return call.shows_failure and bool(self.verification_kinds(call))
        last = self.commands(call.command)[-1:] if call.command and call.code == 1 else []
        return not (last and is_query(last[0]))

    def verifies_after_editing(self, call: ToolCall) -> bool:
        """Return whether a command line runs a test, build or linter after its own last edit of code."""
        for command in reversed(self.commands(call.command or "")):
            if self._log.rules.classify_command(command.words):
                return True
            if any(classify.is_code(edit.path) for edit in self._command_edits(command)):
                break
        return False

    def edits(self, call: ToolCall) -> list[FileEdit]:
        """Return the edits of a call that took effect. Paths are absolute if the log names the working folder."""
        folder = call.folders[0] if call.folders else ""
        if call.edits:
            return [_resolve_edit(edit, folder) for edit in call.edits] if call.state == OK else []
        if not call.command or call.state == REFUSED or not _MAY_WRITE.search(call.command):
            return []
        edits, commands = [], self.commands(call.command)
        for command in commands:
            if command.words[:1] == ["cd"] and len(command.words) == 2:
                folder = posixpath.join(folder, command.words[1])[-4096:]
            # If the call failed, its last command is assumed to have changed nothing.
            elif call.state != FAILED or command is not commands[-1]:
                edits += [_resolve_edit(edit, folder) for edit in self._command_edits(command) if "$" not in edit.path]
        return edits

    def _command_edits(self, command: SimpleCommand) -> Iterator[FileEdit]:
        """Yield the edits that one shell command makes, by redirection or with tools such as tee, sed and rm."""
        edit, words = self._log.make_edit, command.words
        words = words[1:] if words[:1] in (["git"], ["sudo"]) else words
        name, operands = classify.program_name(words), [word for word in words[1:] if word[:1] != "-"]
        echoed = " ".join(operands) if name in ("echo", "printf") else None
        content = command.heredoc if name in ("cat", "tee") else echoed

        def output_to(path: str, appends: bool) -> FileEdit:
            return edit(path, "change", "", content) if appends else edit(path, "write", None, content)

        for redirect, target in command.redirects:
            if redirect in _OUTPUT_REDIRECTS and not target.startswith("/dev/"):
                yield output_to(target, redirect == ">>")
        if name == "tee":
            appends = "-a" in words or "--append" in words
            yield from (output_to(path, appends) for path in operands)
        elif name in ("sed", "perl") and any(re.match(r"-[a-zA-Z0]{0,3}i|--in-place", word) for word in words):
            script, *paths = [word for word in operands if word] or [""]
            old, new = _sed_replacement(script)
            yield from (edit(path, "change", old, new) for path in paths)
        elif name in ("rm", "truncate") and "--cached" not in words:
            yield from (edit(path, "remove") for path in operands)
        elif name in ("cp", "mv") and len(operands) == 2:
            yield edit(operands[1], "write")
        elif name in ("patch", "apply", "apply_patch") and command.heredoc and "--check" not in words:
            yield from model.parse_patch(command.heredoc, self._log)
        elif name.startswith("python"):
            yield from (edit(a or b, "write") for a, b in _PYTHON_WRITE.findall(command.heredoc or " ".join(operands)))


def _sed_replacement(script: str) -> tuple[str | None, str | None]:
    """Return the text that a simple sed script removes and the text that it inserts, or None for both if unknown."""
    script = script.lstrip("0123456789,").replace("\\(", "(").replace("\\)", ")").replace("\\.", ".")
    script = script.replace("\\t", "\t").replace("\\n", "\n")
    if script[:1] == "/" and script.endswith("/d"):
        return script[1:-2].lstrip("^") + " ", ""
    parts = script.split(script[1]) if script[:1] == "s" and len(script) > 3 else []
    return (parts[1], parts[2]) if len(parts) == 4 and "&" not in parts[2] and "\\1" not in parts[2] else (None, None)


def _resolve_edit(edit: FileEdit, folder: str) -> FileEdit:
    return edit if edit.path[:1] == "/" else replace(edit, path=resolve_path(edit.path, folder))


def resolve_path(path: str, folder: str) -> str:
    """Join a path to a folder and normalise it, without looking at the disk."""
    return posixpath.normpath(posixpath.join(folder, path))
