"""Read the user's settings files without the secrets in them, for copying into a private home."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ... import limits
from ...fs import read_file
from ...policy.secret_rules import find_shapes

MAX_GIT_INCLUDES = 32
# Other sections are left out. They configure logins, or tools that keep their tokens there.
GIT_SECTIONS = frozenset(
    """add advice alias am apply author blame branch checkout clean clone color commit committer core diff feature
    fetch filter format gc grep http i18n include includeif index init lfs log merge pack protocol pull push rebase
    remote rerere safe stash status submodule tag transfer url user""".split()  # noqa: SIM905
)

_SECRET_WORD = r"token|secret|passw(?:or)?d|passphrase|pass|pwd|credentials?|auth(?:ident|orization)?|key|header|cookie"
_SECRET_KEY = re.compile(
    rf"""(?:{_SECRET_WORD})(?:["']?\s*[=:>]\s*|["']?\s+(?=["']))(?!\s|["']?(?:true|false)\b)""", re.I
)
# A value that goes on after its key's line: in triple quotes, in brackets, after a backslash, or indented further.
_LONG_SECRET = re.compile(
    rf"""^([ \t]*)(?![ \t])[^=\n]{{0,200}}?(?:{_SECRET_WORD})["']?[ \t]*[=:][ \t]*
    (?: ("{{3}}|'{{3}})[\s\S]*?\2 | \[[^\]]*\] | (?:.*\\\n)+ | [>|]?[+-]?[ \t\r]*(?:\n\1[ \t].*)+ ).*\n?""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_XML_PRIVATE = re.compile(rf"<!--.*?-->|<(servers|[\w.-]*(?:{_SECRET_WORD}))>.*?</\1>", re.IGNORECASE | re.DOTALL)
_URL_SECRET = re.compile(r"""(?<=://)(?!git@)[^/\s"']+@|/t/[\w-]{8,}(?=/)""")  # The second is conda's channel token.
_TOKEN_LIKE = re.compile(r"(?<![\w+-])(?=[\w+-]*?[A-Za-z]\d+[A-Za-z])(?=(?:[\w+-]*?\d){4})[\w+-]{20,}")
_GIT_SECTION = re.compile(r"\s*\[\s*(\w+)")
_GIT_PATH_KEYS = "path|excludesfile|attributesfile|template|templatedir|hookspath|sslcainfo"
_GIT_PATH = re.compile(rf"""\s*({_GIT_PATH_KEYS})\s*=\s*"?([^"#;\0]+)""", re.IGNORECASE)
# A path, which may contain a hash that looks like a token.
_PATH = re.compile(r"""(?:^|[\s="'])[~/][^/]\S*""")


class SanitizedSettings(NamedTuple):
    """A settings file without its comments and secrets."""

    text: str
    had_secrets: bool


def read_settings(path: Path) -> SanitizedSettings | None:
    """Return a settings file's harmless lines, or None if it cannot be read."""
    try:
        text = os.fsdecode(read_file(path, limits.MAX_AGENT_SETTINGS_BYTES))
    except OSError:
        return None
    text, had_secrets = _XML_PRIVATE.subn("", text) if path.suffix == ".xml" else _LONG_SECRET.subn("", text)
    kept = []
    for line in text.splitlines(keepends=True):
        public = _URL_SECRET.sub("", line)
        is_comment = public.lstrip().startswith(("#", ";"))
        is_secret = bool(_SECRET_KEY.search(public) or _TOKEN_LIKE.search(_PATH.sub("", public)))
        is_secret = is_secret or any(find_shapes(os.fsencode(public), is_command=True))
        had_secrets += is_secret or public != line or (is_comment and bool(re.search(_SECRET_WORD, line, re.I)))
        if is_secret and public.lstrip().startswith("[") and public.rstrip().endswith("]"):
            kept.append("[removed]\n")  # Otherwise its keys would join the section before it.
        elif not is_secret and not is_comment:
            kept.append(public)
    return SanitizedSettings("".join(kept), bool(had_secrets))


class GitSettings:
    """The user's git configuration for a private home: the files to write there, and the paths that they refer to."""

    def __init__(self, user_home: Path, may_read: Callable[[Path], bool], is_trusted: Callable[[Path], bool]) -> None:
        """Only a file that `is_trusted`, because no agent can edit it, may make other files readable."""
        self._may_read, self._is_trusted = may_read, is_trusted
        self.files: dict[str, SanitizedSettings] = {}  # By path in the private home.
        self.referenced: list[Path] = []  # Such as the global ignore file.
        self._home = user_home
        self._includes = 0

    def add(self, name: str, source: Path) -> None:
        """Add one of git's configuration files, and the files that it includes."""
        if self._may_read(source) and (settings := read_settings(source)):
            self.files[name] = settings._replace(text="".join(self._translate(settings.text, source)))

    def _translate(self, text: str, source: Path) -> Iterator[str]:
        """Yield the lines of the allowed sections, with `~` expanded, since it means another folder inside."""
        section = ""
        for line in text.splitlines(keepends=True):
            if header := _GIT_SECTION.match(line):
                section = header[1].lower()
                line = re.sub(r"(gitdir(?:/i)?:)~/", lambda found: f"{found[1]}{self._home}/", line)
            if section not in GIT_SECTIONS:
                continue
            if not header and (setting := _GIT_PATH.match(line)):
                value = setting[2].strip()
                path = self._home / value[2:] if value.startswith("~/") else Path(value)
                if section.startswith("include") and self._includes < MAX_GIT_INCLUDES:
                    self._includes += 1
                    name = f".config/git/included-{self._includes}"
                    if self._is_trusted(source) or not self._is_trusted(source.parent / path):
                        self.add(name, source.parent / path)
                    line = f"\tpath = ~/{name}\n"
                elif path.is_absolute():
                    self.referenced += [path] if self._is_trusted(source) else []
                    line = f"\t{setting[1]} = {json.dumps(str(path), ensure_ascii=False)}\n"
            yield line
