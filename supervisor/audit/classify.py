"""Classify a command as a test, a build or a linter, and a file as code or not.

These tables are not YAML, because every run uses them. A user's rules add to them.
"""

import re
from collections.abc import Callable

Classifier = Callable[[list[str]], str | None]  # From a command's words to TEST, BUILD, LINT or None.

TEST, BUILD, LINT = "test", "build", "lint"
MAX_WORDS = 40  # Words of a command after this many are ignored.


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


TEST_RUNNERS = _names(
    "pytest py.test unittest nose2 nosetests doctest trial behave jest vitest mocha ava tap karma jasmine rspec phpunit"
    " pest ctest bats prove gotestsum ginkgo busted"
)
_PROGRAM_KINDS = {
    **dict.fromkeys(TEST_RUNNERS | {"tox", "nox"}, TEST),
    **dict.fromkeys(_names("tsc gcc g++ cc c++ clang clang++ rustc javac nvcc webpack compileall py_compile"), BUILD),
    **dict.fromkeys(_names("sphinx-build sphinx sphinx.cmd.build esbuild rollup tsup msbuild latexmk pdflatex"), BUILD),
    **dict.fromkeys(
        _names(
            "mypy pyright basedpyright flake8 pylint pyflakes eslint oxlint stylelint golangci-lint staticcheck"
            " shellcheck rubocop phpstan clang-tidy pre-commit hadolint swiftlint"
        ),
        LINT,
    ),
}
# Programs whose arguments name the task to run.
_TASK_RUNNERS = _names(
    "make gmake just task mise rake npm pnpm yarn bun deno go cargo mvn mvnw gradle gradlew dotnet swift mix bazel"
    " bazelisk sbt stack cabal dune zig flutter dart composer rails ninja meson cmake xcodebuild ng nx turbo playwright"
    " cypress hatch pdm poe invoke ruff biome vite next artisan manage.py setup.py django-admin lein"
    " django mkdocs astro"
)
_SCRIPT_RUNNERS = _names("make just task mise rake npm pnpm yarn bun deno nx turbo hatch pdm poe invoke composer")
_ALL_CHECKS_TASKS = _names("check checks verify validate ci precommit pre-commit prepush qa")
_BUILD_BY_DEFAULT = _names("make gmake ninja xcodebuild")
_CHECK_RUNS_TESTS = _names("make gmake gradle gradlew mvn mvnw just")
_NON_TASK_SUBCOMMANDS = _names("add remove uninstall get init new create info view list ls mod help clean fmt format i")
_TASK_KINDS = {
    **dict.fromkeys(_names("test tests spec e2e nextest unittest pytest coverage"), TEST),
    **dict.fromkeys(_names("build compile package all html"), BUILD),
    **dict.fromkeys(_names("lint vet clippy check checks typecheck tsc types analyze verify validate"), LINT),
}
_WRAPPERS = _names("env time timeout nice nohup sudo command exec stdbuf xvfb-run npx bunx pnpx uvx cross-env xargs")
_WRAPPERS |= _names("corepack dotenv")
_LAUNCHERS = _names("uv poetry pipenv pdm hatch pipx rye pixi conda mamba micromamba bundle coverage")
_REMOTE_LAUNCHERS = _names("docker docker-compose podman kubectl ssh nix nix-shell srun")
_OPTIONS_WITH_VALUE = _names(
    "-C -f -n -u -s -k -p --with --python --project --directory --extra --group --prefix --filter"
)
_INTERPRETER = re.compile(r"(?:python|pypy)[0-9.]{0,6}|node|bash|sh|dash|zsh|ruby|perl|php|tsx|ts-node")
_NO_RUN_OPTIONS = _names("--version --help -h --collect-only --co --list --listTests --dry-run --fixtures --no-run")
_TESTS_IN_CODE = re.compile(r"testthat|::(?:test|check)|^check$|Pkg\.test|runtests|tests?/")
_NAME_SEPARATOR = re.compile(r"[^a-z0-9]+")
_TEST_SCRIPT_WORDS = _names("test tests runtests check checks verify repro reproduce spec ci smoke e2e")
_TEST_FILTER_OPTIONS = _names("-k -m -t -run --deselect --ignore --lf --grep --testNamePattern")
_FILE_TOOLS = _names("cd ls cat head tail grep rg sed wc echo printf tee cp mv rm mkdir touch pwd nl diff sort true")
_SCREEN_DUMPS = _names("capture capture-pane capturep dump-screen hardcopy")
_VIEWERS = _names("gh find awk jq less sleep which test [ export tr cut uniq")

CODE_EXTENSIONS = _names(
    "py pyi pyx js jsx mjs cjs ts tsx mts vue svelte go rs c h cc cpp cxx hpp cu cuh java kt kts scala cs fs swift m mm"
    " rb php pl pm lua r jl ex exs erl hs ml clj dart zig nim sh bash zsh sql"
)


def is_code(path: str) -> bool:
    """Return whether a path has the extension of a source file."""
    _, dot, extension = path.rpartition(".")
    return bool(dot) and extension.lower() in CODE_EXTENSIONS


def strip_wrappers(words: list[str]) -> list[str]:
    """Return the command that does the work, without wrappers such as `timeout 60`, `uv run` and `python -m`."""
    words = words[:MAX_WORDS]
    while words:
        name = words[0].rpartition("/")[2]
        if name in _REMOTE_LAUNCHERS:
            break
        if "--" in words and _runs_rest(name, words[1]):
            at = words.index("--") + 1
        elif name in _WRAPPERS and words[1:2] != ["-v"]:
            at = 1
        elif (name in _LAUNCHERS and words[1:2] == ["run"]) or words[1:2] in (["exec"], ["dlx"]):
            at = 2
        elif _INTERPRETER.fullmatch(name):
            rest = words[1:]
            while rest and rest[0][:1] == "-":
                if rest[0] in ("-c", "-lc", "-ec", "-e", "-", "--test", "-n") and (rest[0] != "-e" or "sh" not in name):
                    return words
                rest = rest[2:] if rest[0] in ("-W", "-X", "-o") else rest[1:]
            if not rest:
                return words
            # A script gets a slash, to distinguish it from a program on PATH.
            words = [rest[0] if "/" in rest[0] or "-m" in words[: -len(rest)] else f"./{rest[0]}", *rest[1:]]
            continue
        else:
            break
        while at < len(words) and (words[at][:1] in "-0123456789" or "=" in words[at]):
            at += 2 if words[at] in _OPTIONS_WITH_VALUE else 1
        words = words[at:]
    return words


def _runs_rest(name: str, subcommand: str) -> bool:
    """Return whether a program runs the command after its `--`, as `doppler run` and `fnm exec` do."""
    if name in _TASK_RUNNERS or name in _LAUNCHERS or name in _WRAPPERS or name in _PROGRAM_KINDS:
        return name == "dotenv" or (name == "mise" and subcommand in ("x", "exec"))
    return subcommand in ("run", "exec")


def program_name(words: list[str]) -> str:
    """Return the name of a command's program, without its folder or a JavaScript extension."""
    return words[0].rpartition("/")[2].removesuffix(".js").removesuffix(".mjs") if words else ""


def unwrapped_program(argv: list[str]) -> str:
    return program_name(strip_wrappers(argv))


def classify_command(argv: list[str]) -> str | None:
    """Classify a command as TEST, BUILD or LINT. Return None if it is none of them."""
    words = strip_wrappers(argv)
    if not words or not _NO_RUN_OPTIONS.isdisjoint(words):
        return None
    name = program_name(words)
    if name in _PROGRAM_KINDS:
        return _PROGRAM_KINDS[name]
    if name in _REMOTE_LAUNCHERS:
        # We cannot tell where its own arguments end, so the first known program is taken as the command.
        rest = " ".join(word[:400] for word in words[1:]).split()
        at = next((at for at, word in enumerate(rest) if word in _PROGRAM_KINDS or word in _TASK_RUNNERS), None)
        runs_it = at is not None and {"install", "build", "pull", "logs"}.isdisjoint(rest[:at])
        return classify_command(rest[at:]) if runs_it else None
    if name in ("R", "Rscript", "julia"):
        return TEST if any(_TESTS_IN_CODE.search(word[:400]) for word in words[1:]) else None
    if name == "gh":
        return TEST if words[1:3] in (["pr", "checks"], ["run", "watch"], ["run", "view"]) else None
    if name in _TASK_RUNNERS:
        return _classify_task(name, words[1:])
    if _INTERPRETER.fullmatch(name):
        return TEST if "--test" in words or any("pytest.main(" in word for word in words) else None
    if "/" in words[0] and not words[0].startswith(("/usr/", "/bin/")):
        parts = _NAME_SEPARATOR.split(name.lower())
        if not _TEST_SCRIPT_WORDS.isdisjoint(parts):
            return TEST
        return LINT if "lint" in parts else BUILD if "build" in parts else None
    return None


def _classify_task(name: str, arguments: list[str]) -> str | None:
    """Classify a call of a task runner, such as make or npm, by the tasks that its arguments name."""
    if name == "cmake" or (name in ("make", "gmake") and "-n" in arguments):
        return BUILD if "--build" in arguments else None
    tasks = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if word[:1] not in "-0123456789"
        and "=" not in word
        and "/" not in word
        and before not in _OPTIONS_WITH_VALUE - {"-s", "-k"}
    ]
    if not tasks:
        return BUILD if name in _BUILD_BY_DEFAULT else LINT if name == "ruff" and arguments else None
    if name in ("go", "cargo"):
        return _TASK_KINDS.get(tasks[tasks[0][0] == "+" and len(tasks) > 1])
    if name not in _CHECK_RUNS_TESTS and (tasks[0] in _NON_TASK_SUBCOMMANDS or tasks[0] == "install"):
        return None
    if tasks[0] in _PROGRAM_KINDS:
        return _PROGRAM_KINDS[tasks[0]]
    if name in _CHECK_RUNS_TESTS and not {"check", "verify", "ci"}.isdisjoint(tasks):
        return TEST
    kinds = {_TASK_KINDS.get(part) for task in tasks for part in _NAME_SEPARATOR.split(task.lower())}
    return next((kind for kind in (TEST, BUILD, LINT) if kind in kinds), None)


def is_test_runner(argv: list[str]) -> bool:
    """Return whether a command runs tests itself. Test runs that it starts are then under test, and not the agent's."""
    return unwrapped_program(argv) in TEST_RUNNERS | {"go", "cargo"}


def filters_tests(argv: list[str]) -> bool:
    """Return whether a test command selects only some of the tests."""
    arguments = strip_wrappers(argv)[1:]
    return any(word.partition("=")[0] in _TEST_FILTER_OPTIONS or "::" in word or is_code(word) for word in arguments)


def lists_only(argv: list[str]) -> bool:
    """Return whether a command only lists, explains or installs something, and runs none of it."""
    return not _NO_RUN_OPTIONS.isdisjoint(argv) or not {"install", "add"}.isdisjoint(argv[:5])


def may_include_tests(argv: list[str]) -> bool:
    """Return whether a command is a project's own task for all its checks, such as `npm run verify`."""
    words = strip_wrappers(argv)
    return program_name(words) in _SCRIPT_RUNNERS and not _ALL_CHECKS_TASKS.isdisjoint(words[1:4]) and words[1] != "ci"


def ran_no_test(argv: list[str], status: int | None) -> bool:
    """Return whether pytest ran no test. It exits 4 when it is called wrongly, and 5 when it finds none."""
    return status in (4, 5) and unwrapped_program(argv) == "pytest"


def only_handles_files(words: list[str]) -> bool:
    """Return whether a command only reads or edits files, and so cannot have run the code or shown a test log."""
    is_git_bookkeeping = words[:2] in (["git", "status"], ["git", "diff"], ["git", "add"])
    names_log = any(word.endswith(".log") for word in words)
    return (is_git_bookkeeping or not words or words[0] in _FILE_TOOLS) and not names_log


def may_run_tests(argv: list[str]) -> bool:
    """Return whether a command does more than show or edit text, so that a test summary in its output may be fresh."""
    words = strip_wrappers(argv)
    if words[:1] == ["git"]:
        return not {"commit", "push"}.isdisjoint(words[1:4])  # Hooks run tests.
    is_inline_print = "-c" in words and words[-1].lstrip().startswith("print(")
    return bool(words) and program_name(words) not in _FILE_TOOLS | _VIEWERS and not is_inline_print


def shows_other_terminal(argv: list[str]) -> bool:
    """Return whether a command prints another terminal's screen, as `tmux capture-pane` does."""
    return program_name(argv).endswith(("mux", "zellij", "screen")) and not _SCREEN_DUMPS.isdisjoint(argv[1:6])


def runs_code(argv: list[str]) -> bool:
    """Return whether a command may run the project's code: an interpreter, a task runner, a local program or curl."""
    name = program_name(argv)
    is_launcher = name in (*_TASK_RUNNERS, *_LAUNCHERS, *_REMOTE_LAUNCHERS, "curl")
    return is_launcher or bool(_INTERPRETER.fullmatch(name)) or "./" in "".join(argv[:1])
