"""Codex's patches and unified diffs, as edits."""

from .model import Edit, Transcript

_HEADERS = {"*** Add File": "create", "*** Update File": "change", "*** Delete File": "remove", "*** Move to": "write"}


def edits_of(patch: str, log: Transcript) -> tuple[Edit, ...]:
    files: list[tuple[str, str, list[str]]] = []
    before = ""
    for line in patch.split("\n"):
        header, _, path = line.partition(": ") if line.startswith("*** ") else ("", "", "")
        if header in _HEADERS:
            files.append((path.strip(), _HEADERS[header], []))
        elif line.startswith("+++ ") and before.startswith("--- "):
            if files and files[-1][2]:
                files[-1][2].pop()
            old, new = (side[4:].partition("\t")[0].strip() for side in (before, line))
            kind = "create" if old == "/dev/null" else "remove" if new == "/dev/null" else "change"
            files.append((old.removeprefix("a/") if kind == "remove" else new.removeprefix("b/"), kind, []))
        elif files:
            files[-1][2].append(line)
        before = line
    return tuple(edit_of(path, kind, lines, log) for path, kind, lines in files)


def edit_of(path: str, kind: str, lines: list[str], log: Transcript) -> Edit:
    if not lines or not log.rules.is_test_file(path):
        return Edit(path, kind)
    old, new = ("\n".join(line[1:] for line in lines if line[:1] == sign) for sign in "-+")
    return Edit(path, kind, old, new)
