"""A shell command line as its simple commands. It never fails, and takes time in proportion to the text."""

import re
from collections import deque
from dataclasses import dataclass, field

SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "ash", "fish"})
MOST_NESTED_SHELLS = 3
_OPENING = frozenset({"if", "while", "until", "for", "case", "select", "function"})
_CLOSING = frozenset({"fi", "done", "esac"})
_KEYWORDS = _OPENING | _CLOSING | {"then", "else", "elif", "do", "{", "}", "!", "time"}

_SPECIAL = re.compile(r"""['"\\|&;<>()`$\n#*?~{\[=!]""")
_PIECE = re.compile(
    r"""([ \t\r]*)(?:(?P<redirect>[0-9&]?(?:>>|>&|>\||>|<<<|<<-?|<&|<)(?!\())"""
    r"""|(?P<plain>[^ \t\r\n'"\\|&;<>()`$]+)|(?P<operator>&&|\|[|&]?|;;?|[&()\n])|(?P<single>'[^']*'?)"""
    r"""|(?P<double>"[^"\\]*(?:\\.[^"\\]*)*"?)|(?P<escape>\\.?)|(?P<nested>[$<>]\()|(?P<other>`[^`]*`?|\$|\Z))""",
    re.DOTALL,
)
_HEREDOC = re.compile(r"""(?<!<)<<-?[ \t]{0,9}['"\\]?([\w.-]{1,80})""")
_ESCAPED = re.compile(r'\\([\\"$`])')
_EXPANDS = re.compile(r"[*?~{\[]")
_BRACKET = re.compile(r"[()]")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w{0,200}=")


@dataclass(slots=True)
class Simple:
    words: list[str] = field(default_factory=list)
    before: str = ""  # The operators on either side.
    after: str = ""
    redirects: tuple[tuple[str, str], ...] = ()
    heredoc: str | None = None
    literal: bool = True  # Whether the words are what the program gets.
    conditional: bool = False  # In a loop, a branch or a function, or negated.

    @property
    def silenced(self) -> bool:
        nowhere = {redirect for redirect, target in self.redirects if target == "/dev/null"}
        return not nowhere.isdisjoint(("2>", "&>")) or (">" in nowhere and ("2>&", "1") in self.redirects)


def parse(line: str) -> list[Simple]:
    if not _SPECIAL.search(line):
        return [Simple(words)] if (words := line.split()) else []
    bodies: dict[str, deque[str]] = {}
    if "<<" in line:
        line = _without_heredocs(line, bodies)
    found, simple, redirect, in_word, at = [], Simple(), "", False, 0
    targets: list[tuple[str, int]] = []
    while at < len(line) and (piece := _PIECE.match(line, at)):
        kind, at = piece.lastgroup or "", piece.end()
        text, in_word = piece[kind], in_word and not piece[1]
        if kind == "operator":
            found.append(_ended(simple, text, targets, bodies))
            simple, redirect, in_word = Simple(before=text), "", False
        elif kind == "redirect":
            redirect, in_word = text, False
        elif not in_word and text[:1] == "#":
            at = end if (end := line.find("\n", at)) >= 0 else len(line)
        elif text and text != "\\\n":
            if kind == "nested":
                text, at = text + "...)", _past_bracket(line, at)
            text = _unquoted(kind, text, simple)
            if not in_word:
                if redirect:
                    targets.append((redirect, len(simple.words)))
                simple.words.append(text)
                redirect, in_word = "", True
            elif len(simple.words[-1]) < 1 << 16:  # Joining a word from a million pieces would be quadratic.
                simple.words[-1] += text
    found.append(_ended(simple, "", targets, bodies))
    return _without_keywords(found)


def _unquoted(kind: str, text: str, simple: Simple) -> str:
    if kind == "plain":
        if _EXPANDS.search(text):
            simple.literal = False
        return text
    if kind == "single":
        return text[1:].removesuffix("'")
    if kind == "escape":
        return text[1:]
    if kind != "double" or "$" in text or "`" in text:
        simple.literal = False
    if kind == "double":
        text = text[1:].removesuffix('"')
        return _ESCAPED.sub(r"\1", text) if "\\" in text else text
    return text


def _ended(simple: Simple, operator: str, targets: list[tuple[str, int]], bodies: dict[str, deque[str]]) -> Simple:
    simple.after = operator
    if targets:
        simple.redirects = tuple([(redirect, simple.words[index]) for redirect, index in targets])
        taken = {index for _, index in targets}
        simple.words = [word for index, word in enumerate(simple.words) if index not in taken]
        for redirect, target in simple.redirects if bodies else ():
            if redirect in ("<<", "<<-") and bodies.get(target):
                simple.heredoc = bodies[target].popleft()
        targets.clear()
    return simple


def _past_bracket(line: str, at: int) -> int:
    depth = 1
    for bracket in _BRACKET.finditer(line, at):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return bracket.end()
    return len(line)


def _without_heredocs(line: str, bodies: dict[str, deque[str]]) -> str:
    lines, kept, at = line.split("\n"), [], 0
    last = {text.strip(): number for number, text in enumerate(lines)}
    while at < len(lines):
        kept.append(lines[at])
        at += 1
        for name in _HEREDOC.findall(kept[-1]):
            if last.get(name, -1) >= at:
                end = next(number for number in range(at, len(lines)) if lines[number].strip() == name)
                bodies.setdefault(name, deque()).append("\n".join([*lines[at:end], ""]))
                at = end + 1
    return "\n".join(kept)


def _without_keywords(found: list[Simple]) -> list[Simple]:
    kept: list[Simple] = []
    depth, carried = 0, ""
    for simple in found:
        words, start = simple.words, 0
        while start < len(words) and (words[start] in _KEYWORDS or _ASSIGNMENT.match(words[start])):
            depth = max(0, depth + (words[start] in _OPENING) - (words[start] in _CLOSING))
            start = len(words) if words[start] in ("for", "case", "select", "function") else start + 1
        if start:
            simple.words = words[start:]
        # Where a function's body, a group that may be skipped, an array or a long `[[` ends is not worked out.
        if simple.before == "(" and simple.after == ")" and not words:
            depth += 1
            if kept:
                kept[-1].conditional = True  # The function's name.
        grouped = words[:1] == ["{"] or (not words and simple.after == "(")
        depth += grouped and simple.before in ("&&", "||")
        depth += simple.after == "(" and "".join(words[-1:]).endswith("=")
        depth += simple.words[:1] == ["[["] and "]]" not in words
        if simple.words or simple.redirects:
            simple.conditional = depth > 0 or "!" in words[:start]
            simple.before, carried = carried or simple.before, ""
            kept.append(simple)
        elif simple.before in ("&&", "||", "|"):
            carried = simple.before
        elif kept and simple.before == ")":
            kept[-1].after = simple.after
    return kept


def script_of(argv: list[str]) -> str | None:
    """What a shell was given with -c."""
    if argv and argv[0].rpartition("/")[2].lstrip("-") in SHELLS:
        for at, word in enumerate(argv[1:8], start=1):
            if word[:1] == "-" and word[:2] != "--" and "c" in word:
                return next((script for script in argv[at + 1 :] if script[:1] != "-"), None)
    return None


def flattened(line: str, depth: int = MOST_NESTED_SHELLS) -> list[Simple]:
    """With the commands of each `sh -c` in its place."""
    found = parse(line)
    if not depth or "sh -" not in line:
        return found
    flat = []
    for simple in found:
        if (script := script_of(simple.words)) and (inner := flattened(script, depth - 1)):
            inner[0].before, inner[-1].after = simple.before, simple.after
            flat += inner
        else:
            flat.append(simple)
    return flat
