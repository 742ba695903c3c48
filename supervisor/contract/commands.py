"""Work out what a check's command uses, without running it: its programs, scripts and expected files.

The command is followed through scripts, make targets and package.json scripts. The result is an estimate, because
conditions and functions are not evaluated. An agent may have written the scripts, so a child process parses them.
"""

import gc
import json
import os
import pickle
import posixpath
import re
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

from tree_sitter import Node

from .. import limits, procfs, shell
from .outline import language_for_path

MAKEFILE_NAMES = ("GNUmakefile", "makefile", "Makefile")
MAKE_ASSIGNMENT = re.compile(r"(?:export |override )?\s*(\w+)\s*(\+|\?|:{0,2})=\s*(.*)")
MAKE_RULE = re.compile(r"([^\t#=:][^=:]*)::?([^;=]*)(?:;(.*))?")
MAKE_REFERENCE = re.compile(r"\$[({](\w+)[)}]")
MAX_NESTING = 5
MAX_CHARACTERS = 1_000_000

T = TypeVar("T")


def makefile_includes(source: str) -> list[str]:
    """Return the names of the files that a makefile includes."""
    return [name for line in re.findall(r"^-?include (.*)", source, re.MULTILINE) for name in line.split()]


def makefile_recipes(source: str, goals: list[str]) -> str:
    """Return, as shell text, a makefile's recipes for the goals and their prerequisites. The default is its first."""
    variables, prerequisites, lines = {"MAKE": "make"}, dict[str, list[str]](), dict[str, list[str]]()
    targets: list[str] = []

    def expanded(text: str) -> str:
        for _ in range(MAX_NESTING):
            text = MAKE_REFERENCE.sub(lambda found: variables.get(found[1], "")[:1000], text)[:MAX_CHARACTERS]
        return text

    for line in source.replace("\r\n", "\n").replace("\\\n", " ").splitlines():
        if line.startswith("\t"):
            for target in targets:
                lines[target].append(line)
        elif found := MAKE_ASSIGNMENT.fullmatch(line):
            variables[found[1]] = f"{variables.get(found[1], '')} {found[3]}" if found[2] == "+" else found[3]
        elif found := MAKE_RULE.fullmatch(line.partition(" #")[0]):
            targets = expanded(found[1]).split()
            for target in targets:
                prerequisites.setdefault(target, []).extend(expanded(found[2]).split())
                lines.setdefault(target, []).append(found[3] or "")

    pending = goals[:] or [target for target in prerequisites if not target.startswith(".")][:1]
    reached: dict[str, None] = {}
    while pending:
        if (target := pending.pop()) not in reached:
            reached[target] = None
            pending += prerequisites.get(target, ())
    commands = (expanded(line).lstrip("\t @-+") for target in reached for line in lines.get(target, ()))
    return "\n".join(commands).replace("$$", "$")


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ReadFile = Callable[[str], bytes | None]  # The content of a file of the tree, or None if there is none.

SHELLS = re.compile(r"(?:ba|da|z|k)?sh|source|\.|bats")
INTERPRETERS = re.compile(
    r"(?:python|pypy)[\d.]*|node|tsx|ts-node|deno|bun|perl|ruby|php|lua|Rscript|julia|tclsh|[gm]?awk"
)
PACKAGE_MANAGERS = frozenset(["npm", "pnpm", "yarn", "bun", "turbo", "lerna", "run-s", "run-p", "npm-run-all"])
# These take another command as their arguments.
LAUNCHERS = _word_set(
    "env exec command time timeout nice nohup stdbuf xargs xvfb-run sudo uv uvx poetry pdm pipenv hatch pipx"
    " conda micromamba coverage npx pnpx cross-env dotenv c8 nyc bundle srun"
)
LAUNCHER_WORDS = re.compile(r"run|exec|dlx|x|[\d.]+[smh]?|\w+=.*|-.*", re.DOTALL)
LAUNCHER_OPTIONS = _word_set("--with --python -p --extra --group --project --directory -n -u --source --env -e")
# These never start the project's code or a test runner.
PLAIN_TOOLS = _word_set(
    ": [ [[ cat cd cmp comm cp cut diff echo exit export false grep egrep fgrep head jq kill ls mkdir mv"
    " printenv printf pwd rg rm sed set sleep sort stat tail tee test touch tr trap true type umask uniq unset"
    " wait wc which"
)
NEVER_FAILING = frozenset([":", "true", "echo", "printf", "set", "export", "sleep"])
COMPARERS = frozenset(["diff", "cmp", "comm", "sha256sum", "sha1sum", "md5sum", "shasum"])
CHECK_SCRIPT_NAME = re.compile(
    r"test|spec|check|judge|verif|valid|grade|eval|assert|compar|lint|setup|(?<![a-z])ci(?![a-z])", re.I
)
VARIABLE_PREFIX = re.compile(r".*(?:\$\{[^}]*\}|\$\w+|\)|`)/?", re.DOTALL)
STRING_LITERAL = re.compile(r"""["'`]([\w./*-]{1,200})["'`]""")


@dataclass
class Expansion:
    """Everything that a check's command was found to use. Paths are relative to the workspace's root."""

    programs: set[str] = field(default_factory=set)  # Base names, and the modules run by `python -m`.
    scripts: set[str] = field(default_factory=set)  # Files whose code decides the check.
    compared: set[str] = field(default_factory=set)  # Files that its output is compared with.
    package_scripts: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # Every argument, and every string in a script of another language.
    folders: set[str] = field(default_factory=lambda: {""})  # The possible working folders of its commands.
    can_fail: bool = False  # Whether any part of it could fail. False for `echo ok; exit 0`.
    text: str = ""  # The source of the command and of every script.
    is_complete: bool = True  # False if its scripts could not be parsed. Then only the command's programs are known.

    def sets_variable(self, variable: str) -> bool:
        """Return whether the command or any of its scripts assigns to a variable."""
        return re.search(rf"\b{variable}\s*[:?+]?=", self.text) is not None

    @property
    def is_plain(self) -> bool:
        """Whether the command uses only basic tools such as grep and diff, and no script."""
        basic_tools = PLAIN_TOOLS | {"env", "exec", "time", "timeout"}
        return self.is_complete and self.programs <= basic_tools and not self.scripts


def expand(command: str, read: ReadFile) -> Expansion:
    """Follow a command through the scripts that it runs, and return everything that it uses."""

    def follow(read: ReadFile) -> Expansion:
        follower = _CommandFollower(read)
        follower.follow_shell(command, direct=True)
        return follower.expansion

    if expansion := _call_in_child(follow, read):
        return expansion
    programs = {posixpath.basename(word) for simple in shell.parse(command) for word in simple.words[:1]}
    return Expansion(programs, can_fail=True, text=command, is_complete=False)


def assignment_offsets(source: bytes, variable: str) -> list[int]:
    """Return the offset of each value that shell source gives to a variable, also as an argument of `env`."""
    prefix = variable.encode() + b"="

    def offsets() -> Iterator[int]:
        for node in shell.walk(source):
            is_of_env = node.parent is not None and shell.node_text(node.parent.child_by_field_name("name")) == "env"
            if (node.type == "variable_assignment" or is_of_env) and source.startswith(prefix, node.start_byte):
                yield node.start_byte + len(prefix)

    return (_call_in_child(lambda _: list(offsets()), lambda _: None) or []) if prefix in source else []


def _call_in_child(function: Callable[[ReadFile], T], read: ReadFile) -> T | None:
    """Return `function(read)`, computed in a child with limited memory and time, or None if the child fails.

    The child is a fork, since a new Python would import code that may have changed since the run began. This process
    reads the files for it, since the store's database connection must not be used across a fork.
    """
    shell.load_grammar()
    ours, theirs = Pipe()
    with ours:
        with theirs:
            if (pid := os.fork()) == 0:
                _child_main(function, theirs)
        try:
            while ours.poll(10 * limits.MAX_SCRIPT_SECONDS):  # A child that is stuck never reaches its CPU limit.
                path, result = pickle.loads(ours.recv_bytes(limits.MAX_EXPANSION_BYTES))
                if path is None:
                    return result  # type: ignore[no-any-return]
                ours.send(read(path))
        except (EOFError, OSError):
            pass
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # A library's caller may reap children itself.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return None


def _child_main(function: Callable[[ReadFile], object], parent: Connection) -> NoReturn:
    def read(path: str) -> bytes | None:
        parent.send((path, None))
        return parent.recv()  # type: ignore[no-any-return]

    try:
        # None of the parent's signal handlers or finalizers may run here, and none of its locks may stay held.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        gc.freeze()
        os.closerange(0, parent.fileno())
        os.closerange(parent.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        inherited_bytes = int((procfs.process_stat(os.getpid()) or [])[20])  # The field vsize.
        for kind, limit in (
            (resource.RLIMIT_AS, inherited_bytes + limits.MAX_SCRIPT_MEMORY_BYTES),
            (resource.RLIMIT_CPU, limits.MAX_SCRIPT_SECONDS),
            (resource.RLIMIT_CORE, 0),
        ):
            if not 0 <= resource.getrlimit(kind)[0] <= limit:  # RLIM_INFINITY is negative.
                resource.setrlimit(kind, (limit, limit))
        parent.send((None, function(read)))
    finally:
        os._exit(0)


class _CommandFollower:
    """Follows a command into scripts, make targets and package.json scripts, and collects what they use."""

    def __init__(self, read: ReadFile) -> None:
        self.expansion = Expansion()
        self._read = read
        self._seen: set[object] = set()
        self._variables: dict[str, str] = {}
        self._written: set[str] = set()

    def _first_visit(self, *key: object) -> bool:
        """Mark a script or target as visited. Return False if it already was, or if too many have been."""
        if key in self._seen or len(self._seen) > limits.MAX_CHECK_SCRIPTS:
            return False
        self._seen.add(key)
        return True

    def _matching_files(self, word: str) -> list[str]:
        """Return the existing files that a word may name, from any of the possible working folders."""
        tail = VARIABLE_PREFIX.sub("", word) if "$" in word or "`" in word else word
        places = {posixpath.normpath(posixpath.join(folder, tail)) for folder in self.expansion.folders}
        return sorted(path for path in places if self._read(path) is not None)

    def follow_shell(self, source: str, *, direct: bool = False) -> None:
        """Follow every command in shell source.

        `direct` marks the check's own command line. A script named there decides the check even if its output is piped.
        """
        self.expansion.text += source + "\n"
        for node in shell.walk(source.encode(errors="replace")):
            if node.type == "variable_assignment" and (value := node.child_by_field_name("value")):
                self._variables[shell.node_text(node.child_by_field_name("name"))] = self._expand_word(value)
                self.expansion.words.add(self._expand_word(value))
            elif node.type == "file_redirect" and (target := node.child_by_field_name("destination")):
                self.expansion.words.add(self._expand_word(target))
                if ">" in shell.node_text(node):
                    self._written.add(self._expand_word(target))
            elif node.type == "for_statement":
                self.expansion.words.update(map(self._expand_word, node.children_by_field_name("value")))
            elif node.type == "test_command":
                self._record_test_comparison(node)
            elif node.type == "command":
                lines = shell.command_lines(node)
                for line in lines:
                    words = list(map(self._expand_word, line))
                    self.expansion.words.update(words)
                    if words[0] in ("test", "["):
                        self._record_test_comparison(node)
                    captured = line is lines[-1] and shell.is_output_captured(node)
                    self._follow_command(words, direct=direct, captured=captured)

    def _expand_word(self, node: Node) -> str:
        """Return a word's text without quotes, with the variables that are known so far substituted."""

        def value(match: re.Match[str]) -> str:
            return self._variables.get(match[1] or match[2], match[0])[:1000]

        return re.sub(r"\$(\w+)|\$\{(\w+)\}", value, shell.word_text(node))

    def _record_test_comparison(self, node: Node) -> None:
        """Record the expected-output files of a shell test, such as `want` in `[ "$(./app)" = "$(cat want)" ]`.

        A file that is compared with a constant is the agent's work, and is not recorded.
        """
        source, self.expansion.can_fail = shell.node_text(node), True
        if source.count("$") + source.count("`") // 2 > 1:
            self._record_expected_files(re.findall(r"(?:\bcat +|\(< *)[\"']?([^\s\"')`]+)", source))

    def _record_expected_files(self, words: list[str]) -> None:
        """Record the files that these words name as expected output, unless the check itself wrote them."""
        unwritten = (word for word in words if word not in self._written)
        self.expansion.compared.update(path for word in unwritten for path in self._matching_files(word))

    def _follow_command(self, words: list[str], *, direct: bool, captured: bool) -> None:
        """Record one command's programs and follow what it runs. `captured` says that its output is piped or saved."""
        while words:
            program, arguments = posixpath.basename(words[0]), words[1:]
            if arguments[:1] in (["--version"], ["--help"], ["-v"] if program == "command" else None):
                self.expansion.can_fail = True
                return
            self.expansion.programs.add(program)
            manager_runs = program in PACKAGE_MANAGERS and arguments[:1] in (["exec"], ["dlx"], ["x"])
            if program not in LAUNCHERS and not manager_runs:
                break
            words = arguments
            while words and LAUNCHER_WORDS.fullmatch(words[0]):
                words = words[2:] if words[0] in LAUNCHER_OPTIONS else words[1:]
        else:
            return
        operands = [word for word in arguments if not word.startswith("-")]
        visited_before = len(self._seen)
        if program == "cd" and operands:
            self._add_folder(operands[0])
        elif program in ("make", "gmake"):
            self._follow_make(arguments)
        elif program in COMPARERS or (program == "grep" and any(re.fullmatch(r"-\w*f", word) for word in arguments)):
            self._record_expected_files(operands)
        elif SHELLS.fullmatch(program) and any(re.fullmatch(r"-\w*c", word) for word in arguments):
            self.follow_shell(" ".join(operands[:1]), direct=direct)
        elif program in PACKAGE_MANAGERS or (program == "node" and "--run" in arguments):
            self._follow_package_manager(program, arguments)
        else:
            for word in self._script_arguments(words):
                for path in self._matching_files(word):
                    if direct or not captured or CHECK_SCRIPT_NAME.search(path):
                        self._follow_script(path)
        is_inert = program in NEVER_FAILING or program == "cd" or words in (["exit"], ["exit", "0"])
        self.expansion.can_fail |= not is_inert and len(self._seen) == visited_before

    def _script_arguments(self, words: list[str]) -> list[str]:
        """Return the words of a command that name the code which it runs."""
        program, arguments = posixpath.basename(words[0]), words[1:]
        if program == "go" and arguments[:1] == ["run"]:
            return [name for word in arguments[1:2] for name in (word, f"{word}/main.go")]
        if not (SHELLS.fullmatch(program) or INTERPRETERS.fullmatch(program)):
            return words[:1] if "/" in words[0] or language_for_path(program) else []
        if "--test" in arguments:
            self.expansion.programs.add("node:test")
            return []
        for at, word in enumerate(arguments):
            if word in ("-c", "-e", "--eval") and INTERPRETERS.fullmatch(program):
                self.expansion.words.update(STRING_LITERAL.findall(" ".join(arguments[at + 1 :])))
                return []
            if word.startswith("-m") and program.startswith("py"):
                module = [word[2:], *arguments[at + 1 :]] if word[2:] else arguments[at + 1 :]
                self._follow_command(module, direct=False, captured=False)
                return [name.replace(".", "/") + ending for name in module[:1] for ending in (".py", "/__main__.py")]
            if not word.startswith("-") and self._matching_files(word):
                return [word]
        return []

    def _add_folder(self, folder: str) -> None:
        """Add a folder to those in which the command may be working."""
        places = {posixpath.normpath(posixpath.join(top, folder)) for top in self.expansion.folders}
        if "$" not in folder and len(self.expansion.folders) < limits.MAX_CHECK_SCRIPTS:
            self.expansion.folders |= places - {"."}

    def _follow_script(self, path: str) -> None:
        """Record a script as part of the check, and follow the commands or the other check scripts that it names."""
        content = self._read(path) or b""
        if not self._first_visit(path) or b"\0" in content[:1024]:  # A binary is built from the agent's work.
            return
        self.expansion.scripts.add(path)
        self.expansion.folders.add(posixpath.dirname(path))
        source = content.decode(errors="replace")
        interpreter = re.match(r"#!.*", source)
        if re.search(r"sh\b|bats", interpreter[0]) if interpreter else not re.search(r"\.(?!\w*sh$|bats$)\w+$", path):
            self.follow_shell(source)
            return
        self.expansion.text += source + "\n"
        self.expansion.can_fail = True
        for word in STRING_LITERAL.findall(source):
            self.expansion.words.add(word)
            for named in self._matching_files(word):
                if CHECK_SCRIPT_NAME.search(named) and (language_for_path(named) or named.endswith(".sh")):
                    self._follow_script(named)

    def _follow_make(self, arguments: list[str]) -> None:
        """Follow the recipes that make would run with these arguments."""
        names, goals, words = list(MAKEFILE_NAMES), [], iter(arguments)
        for word in words:
            if word.startswith("-C"):
                self._add_folder(word[2:] or next(words, ""))
            elif word.startswith("-f"):
                names = [word[2:] or next(words, "")]
            elif not re.match(r"-|\d+$|\w+=", word):
                goals.append(word)
        for path in (path for name in names for path in self._matching_files(name)):
            if self._first_visit(path, *goals):
                source = (self._read(path) or b"").decode(errors="replace")
                included = [found for name in makefile_includes(source) for found in self._matching_files(name)]
                source = "\n".join([source, *((self._read(p) or b"").decode(errors="replace") for p in included)])
                self.expansion.scripts.update([path, *included])
                self.expansion.text += "\n".join(re.findall(r"^export .*", source, re.MULTILINE)) + "\n"
                self.follow_shell(makefile_recipes(source, goals))

    def _follow_package_manager(self, program: str, arguments: list[str]) -> None:
        """Follow the package.json scripts that npm or a similar program would run with these arguments."""
        for at, word in enumerate(arguments[:-1]):
            if word in ("--prefix", "-C", "--dir", "--cwd", "-w", "--workspace"):
                self._add_folder(arguments[at + 1])
        own_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
        wanted = ["test" if word in ("t", "tst") else word for word in own_arguments if not word.startswith("-")]
        self.expansion.package_scripts.update(prefix + name for name in wanted for prefix in ("pre", "", "post"))
        # `yarn jest` runs a program where there is no such script.
        self.expansion.programs.update(wanted[:1] if program in ("yarn", "pnpm", "bun") else ())
        for path in self._matching_files("package.json"):
            scripts = parse_package_json(self._read(path)).get("scripts")
            for name, script in scripts.items() if isinstance(scripts, dict) else ():
                by_pattern = any(word.endswith("*") and name.startswith(word.rstrip("*")) for word in wanted)
                if (name in self.expansion.package_scripts or by_pattern) and self._first_visit(path, name):
                    self.expansion.package_scripts.add(name)
                    self.follow_shell(str(script))


def parse_package_json(content: bytes | None) -> dict[str, object]:
    """Parse a package.json file. Return an empty dictionary if it is missing or invalid."""
    try:
        found = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
