"""Finds the secrets of a run, and keeps their values out of the record."""

import contextlib
import io
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ..fs import read_file, scan_folder
from ..gitignore import CACHE_FOLDERS, IGNORED_ANYWHERE, IGNORED_AT_ROOT
from . import secret_rules as rules
from .schema import Policy
from .secret_rules import MIN_SECRET_LENGTH, Span, is_placeholder
from .types import expand_url, redact_notify_table

__all__ = ["SecretMask", "build_mask", "find_secret", "is_placeholder", "redact_policy"]

MAX_DOTENV_BYTES = 256 * 1024
MAX_DOTENV_SECRETS = 500
MAX_SEARCHED_NAMES = 2000
_DOTENV_NAME = re.compile(rb"(?:\A|/)(?:\.env(?:rc|[._-][^/]*)?|[^/]*\.env|\.flaskenv|\.dev\.vars)\Z", re.IGNORECASE)
_EXAMPLE_SUFFIXES = (b".example", b".sample", b".template", b".dist")
_UNSEARCHED = {b".git", *CACHE_FOLDERS, *IGNORED_ANYWHERE, *IGNORED_AT_ROOT}
_FIXED_FIELDS = ("code", "status", "kind", "finding", "via")  # They hold our own words, from which outcomes follow.


def find_secret(name: str, value: str, *, named: bool = False) -> str | None:
    """Return the secret in a variable, if any. If the user `named` the variable, a random-looking value counts too."""
    data, kind = os.fsencode(value), rules.classify_name(name)
    spans = list(rules.find_shapes(data, is_command=True))
    is_url = bool(re.match(r"[\w+:.-]+://", value))
    if not (is_url and spans) and _is_secret_value(kind, value.strip(), named):
        return value
    return os.fsdecode(data[spans[0].start : spans[0].end]) if spans else None


def may_be_secret(name: str, value: str) -> bool:
    """Whether to hold a variable back. This is wider than `find_secret`, since a mistake here damages no record."""
    is_setting = re.fullmatch(r"(?i)[\d._e+-]{0,10}|true|false|yes|no|on|off", value) or os.path.exists(value)
    has_password = re.search(r"://[^/@:\s]*:[^/@\s]+@|^jdbc:.*\w/[^/@\s]+@", value)
    return (
        bool(has_password) or rules.looks_generated(value) or (rules.classify_name(name) == "maybe" and not is_setting)
    )


def _is_secret_value(kind: str, value: str, named: bool) -> bool:
    if kind == "setting" or value.lower() in ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null"):
        return False
    if value.startswith(("./", "../", "~/")) or (value.startswith("/") and _looks_like_path(value)):
        return False
    if kind == "other":
        return rules.looks_generated(value) or (
            named and bool(re.fullmatch(r"[\w+=-]{24,}", value)) and rules.looks_random(value)
        )
    if kind == "password":
        return True
    if re.fullmatch(r"-?[\d.,]{1,9}[kKmM]?|<.*>", value):
        return False
    is_words = is_placeholder(value) or re.fullmatch(r"[a-z]+(?:[_./, ][a-z]+)+\d{0,2}|[a-z]+-[a-z]+", value)
    return kind == "credential" or not is_words


def _looks_like_path(value: str) -> bool:
    return os.path.exists(value) or bool(re.fullmatch(r"/[a-z]+(?:/[\w.-]+)+", value))


def is_dotenv(path: bytes) -> bool:
    """Whether a file of this name sets variables, as `.env`, `.env.local` and `prod.env` do."""
    has_word = b"env" in (lowered := path.lower()) or b"vars" in lowered  # Every path of a tree is tested.
    return has_word and bool(_DOTENV_NAME.search(path)) and not path.endswith(_EXAMPLE_SUFFIXES)


def dotenv_secrets(content: bytes) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each secret in a .env file. Words and numbers are too common to be masked."""
    from dotenv.parser import parse_stream  # Imported late: most workspaces have no such file.

    source = content.decode("utf-16", "replace") if content[:2] == b"\xff\xfe" else os.fsdecode(content)
    for binding in parse_stream(io.StringIO(source.removeprefix("\ufeff"), newline=None)):
        # A shell or Docker reads some lines in another way, and a line that is commented out may still hold a secret.
        written = re.findall(r"""(?m)^[#\s]*(?:export\s+)?([\w.-]+)[ \t]*=[ \t]*["']?([^\s"']+)""", binding.original[0])
        parsed = [(binding.key, binding.value)] if binding.key and binding.value else []
        first_words = binding.value.split()[:1] if binding.value and " " in binding.value else []
        for name, value in dict.fromkeys(parsed + [pair for pair in written if [pair[1]] != first_words]):
            for secret in _secrets_in(name, value, named=True):
                if not is_placeholder(secret) and not re.fullmatch(r"[\d.:]{,11}", secret):
                    yield name, secret


def _secrets_in(name: str, value: str, *, named: bool = False) -> Iterator[str]:
    """Yield every secret in a variable: a list of connection strings has several."""
    if (secret := find_secret(name, value, named=named)) and not rules.is_dummy(secret):
        yield secret
        if secret != value:
            data = os.fsencode(value)
            for span in rules.find_shapes(data, is_command=True):
                part = os.fsdecode(data[span.start : span.end])
                yield from (found for found in {part, unquote(part)} if not is_placeholder(found))


def _find_dotenv_files(workspace: Path) -> Iterator[bytes]:
    """Yield the .env files nearest to the top of a workspace. The search is short, since the run waits for it."""
    folders, budget = deque([os.fsencode(workspace)]), MAX_SEARCHED_NAMES
    yield os.path.join(folders[0], b".env")
    # In a monorepo, the folders above the workspace are readable too.
    top = next((number for number, folder in enumerate(workspace.parents, 1) if os.path.lexists(folder / ".git")), 0)
    above = (os.fsencode(entry.path) for folder in workspace.parents[:top] for entry in scan_folder(folder))
    yield from (path for path in above if is_dotenv(os.path.basename(path)))
    while folders and budget:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, budget):
                budget -= 1
                if entry.is_dir(follow_symlinks=False):
                    folders += [] if entry.name in _UNSEARCHED else [entry.path]
                elif is_dotenv(entry.name):
                    yield entry.path


def _forms(secret: str) -> Iterator[str]:
    """Yield a secret as it is, with a terminal's line ends, escaped for a URL, and escaped for JSON once and twice."""
    yield from (secret, secret.replace("\n", "\r\n"), quote(os.fsencode(secret), safe=""))
    for only_ascii in (True, False):
        once = json.dumps(secret, ensure_ascii=only_ascii)[1:-1]
        yield from (once, json.dumps(once, ensure_ascii=only_ascii)[1:-1])


def _parts(secret: str) -> Iterator[str]:
    """Yield the lines and the random words of a secret, into which a shell or a logger may split it."""
    for line in map(str.strip, secret.splitlines()):
        if not is_placeholder(line) and not line.startswith("-----"):
            yield line
            yield from filter(rules.looks_random, re.split(r"""[\s"',]+|\\n""", line))


class SecretMask:
    """Replaces each secret in the data that it is called with by `[masked:NAME]`.

    It knows the values that it was given. With `shapes`, it also replaces whatever else looks like a secret.
    """

    def __init__(self, secrets: Iterable[tuple[str, str]], *, shapes: bool = False) -> None:
        self._shapes = shapes
        self._values: dict[str, str] = {}  # The name of each value.
        self._forms: dict[bytes, str] = {}
        self._dotenv_budget = MAX_DOTENV_SECRETS
        self.add(secrets)

    @property
    def has_values(self) -> bool:
        return bool(self._values)

    def add(self, secrets: Iterable[tuple[str, str]]) -> None:
        """Mask these values too, from now on. Other threads may be using the mask."""
        forms = dict(self._forms)
        for name, value in secrets:
            if len(value := value.strip()) >= MIN_SECRET_LENGTH and value not in self._values:
                self._values[value] = name = re.sub(r"[^A-Za-z0-9_:]", "_", name)[:64]
                for secret, label in ((value, name), *((part, f"{name}:part") for part in _parts(value))):
                    for form in _forms(secret):
                        forms.setdefault(os.fsencode(form), label)
        self._forms = forms

    def add_dotenv(self, content: bytes, *, untrusted: bool = False) -> None:
        """Mask the secrets of a .env file. An agent could list its own commands there, so then only random values."""
        found = {value: name for name, value in dotenv_secrets(content) if value not in self._values}
        new = [(name, value) for value, name in found.items() if not untrusted or _is_random_word(value)]
        self.add(new[: self._dotenv_budget])
        self._dotenv_budget = max(self._dotenv_budget - len(new), 0)

    def add_inputs(self, argv: Sequence[str], workspace: Path, policy: Policy) -> None:
        """Mask the secrets that a run is given apart from its variables: in .env files, and typed in its commands."""
        for path in dict.fromkeys(_find_dotenv_files(workspace)):
            with contextlib.suppress(OSError):
                self.add_dotenv(read_file(Path(os.fsdecode(path)), MAX_DOTENV_BYTES))
        for command in map(os.fsencode, ("\0".join(argv), *(check.run for check in policy.contract.check))):
            spans = rules.find_shapes(command, is_command=True)
            typed = [(span.name, os.fsdecode(command[span.start : span.end])) for span in spans]
            self.add((name, value) for name, value in typed if not is_placeholder(value))
        variables = [word.partition("=") for word in argv if re.match(r"[A-Z_][A-Z_0-9]*=", word)]
        typed = [(name, secret) for name, _, value in variables for secret in _secrets_in(name, value)]
        self.add((name, value) for name, value in typed if not is_placeholder(value))

    def without_words(self) -> "SecretMask":
        """Return a mask that spares a secret which is also an ordinary word, for text that has a meaning of its own."""
        return self._select(lambda value: not is_placeholder(value), shapes=self._shapes)

    def for_test_ids(self) -> "SecretMask":
        """Return a mask of only the random values, which cannot be in a test's id by chance."""
        return self._select(rules.looks_random, shapes=False)

    def _select(self, wanted: Callable[[str], bool], *, shapes: bool) -> "SecretMask":
        return SecretMask([(name, value) for value, name in list(self._values.items()) if wanted(value)], shapes=shapes)

    def find_values(self, data: bytes) -> Iterator[Span]:
        """Yield each place of a known value."""
        for form, name in self._forms.items():
            at = data.find(form)
            while at >= 0:
                yield Span(at, at + len(form), name, at)
                at = data.find(form, at + len(form))

    def find(self, data: bytes, *, is_command: bool = False) -> list[Span]:
        """Return the places of all secrets in order. Of those that start together, the longest comes first."""
        shapes = rules.find_shapes(data, is_command=is_command) if self._shapes else ()
        return sorted([*self.find_values(data), *shapes], key=lambda span: (span.start, -span.end))

    def __call__(self, data: bytes) -> bytes:
        return _replace(data, self.find(data))

    def mask_lines(self, data: bytes) -> list[bytes]:
        """Return the masked lines of a file. Each keeps its number, even after a secret of several lines."""
        return _replace(data, self.find(data), keep_lines=True).split(b"\n")

    def mask_arguments(self, argv: Sequence[bytes]) -> list[bytes]:
        """Mask a command's arguments together, since a flag such as `--password` tells what the next one is."""
        command = b"\0".join(argv)
        return _replace(command, self.find(command, is_command=True)).split(b"\0") if argv else []

    def mask_command(self, argv: Sequence[str]) -> list[str]:
        """Do the same as `mask_arguments`, for text."""
        return [os.fsdecode(word) for word in self.mask_arguments([os.fsencode(word) for word in argv])]

    def mask_nested(self, value: Any) -> Any:
        """Return a copy of nested dictionaries and lists with every string masked, except for codes and statuses."""
        if isinstance(value, dict):
            return {key: item if key in _FIXED_FIELDS else self.mask_nested(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_nested(item) for item in value]
        return os.fsdecode(self(os.fsencode(value))) if isinstance(value, str) else value

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Split a stream's data into a masked part that is safe to pass on, and a tail that may begin a secret."""
        cut = rules.find_unfinished(data) if self._shapes else len(data)
        for secret in self._forms:
            at = data.find(secret[:1], max(0, len(data) - len(secret) + 1), cut)
            while at >= 0 and not secret.startswith(data[at:]):
                at = data.find(secret[:1], at + 1, cut)
            if at >= 0:
                cut = at
        spans = self.find(data)
        for span in sorted(spans, key=lambda span: -span.end):
            # Do not cut through a secret, nor cut it off from what makes it one. The tail must not grow for ever.
            if span.context < cut < span.end and len(data) - span.end < rules.MAX_SECRET_BYTES:
                cut = span.context
        return _replace(data[:cut], [span for span in spans if span.start < cut]), data[cut:]


def _is_random_word(value: str) -> bool:
    return rules.looks_generated(value) or (rules.looks_random(value) and not re.search(r"[\s/;|&]", value))


def _replace(data: bytes, spans: list[Span], *, keep_lines: bool = False) -> bytes:
    parts: list[bytes] = []
    done = 0
    for start, end, name, _ in spans:
        if end > done:
            line_ends = data.count(b"\n", max(start, done), end) if keep_lines else 0
            parts += data[done:start], b"\n".join([b"[masked:%s]" % name.encode()] * (line_ends + 1))
            done = end
    return b"".join([*parts, data[done:]])


def variable_secrets(variables: Iterable[tuple[str, str]], *, named: bool = False) -> list[tuple[str, str]]:
    """Return the name and the secret of each variable that holds one."""
    return [(name, secret) for name, value in variables for secret in _secrets_in(name, value, named=named)]


def build_mask(policy: Policy, host_env: Mapping[str, str], requested: Sequence[tuple[str, str]]) -> SecretMask:
    """Return the mask for a run. `requested` are the variables that its policy passes by name."""
    keys = [model.key for model in policy.model if model.key]
    secrets = variable_secrets(requested, named=True)
    # Also mask secrets that are not passed on, since the user's shell may have put them into the arguments.
    secrets += variable_secrets(host_env.items())
    secrets += [(name, value) for name, value in (*host_env.items(), *requested) if name in keys]
    secrets += [("NOTIFY_URL", expand_url(url, host_env) or "") for url in policy.notify.urls]
    return SecretMask(secrets, shapes=True)


def redact_policy(value: Any, key: str = "") -> Any:
    """Return a dumped policy without the values of its variables, and without its notification secrets."""
    if key == "notify":
        return redact_notify_table(value)
    if isinstance(value, dict):
        return {name: redact_policy(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item.partition("=")[0] if key == "env" else redact_policy(item) for item in value]
    return value
