"""Say what a run did beyond its recorded files: to git, and inside ignored folders. Also what others changed."""

import os
from collections.abc import Iterator

from .. import text
from ..journal.entries import GitChange, GitHistory
from ..journal.values import Json, from_name, name_text
from ..tree.git_folder import INDEX, STASH, STASH_REF, parse_items
from ..tree.workspace import OUTER_GIT
from .facts import Facts

MAX_GIT_PHRASES = 6
REF_KINDS = {b"refs/heads/": "branch", b"refs/tags/": "tag", b"refs/remotes/": "remote branch"}


def unrecorded_rows(facts: Facts) -> Iterator[tuple[str, str]]:
    if phrases := git_phrases(facts):
        more = [f"and {len(phrases) - MAX_GIT_PHRASES:,} more"] * (len(phrases) > MAX_GIT_PHRASES)
        yield "git", "; ".join(phrases[:MAX_GIT_PHRASES] + more)
    described = []
    for counts in facts.ignored:
        if not _is_git_folder(from_name(counts.path)):
            numbers = {"added": counts.added, "changed": counts.changed, "removed": counts.removed}
            files = ", ".join(f"{number:,} {word}" for word, number in numbers.items() if number)
            described.append(f"{text.shorten(name_text(counts.path), 60)} ({files})")
    if described:
        yield "ignored", f"files in {text.join_first(described)}"
    if outside := sorted(facts.outside_changes.keys() - facts.own_output):
        names = text.join_first([text.shorten(text.printable(path), 60) for path in outside])
        yield "others", f"someone else changed {names} during the run"


def changes_json(facts: Facts) -> Json:
    """Return the keys of `show --json` that these rows are about."""
    return {
        "git": git_phrases(facts),
        "ignored": [
            {"path": counts.path, "added": counts.added, "changed": counts.changed, "removed": counts.removed}
            for counts in facts.ignored
        ],
    }


def _is_git_folder(path: bytes) -> bool:
    return os.path.basename(path) == b".git"


def git_phrases(facts: Facts) -> list[str]:
    """Describe the run's net effect on each ref, with what lost work first."""
    by_name: dict[tuple[bytes, bytes], list[GitChange]] = {}
    for change in facts.git:
        by_name.setdefault((from_name(change.repository), from_name(change.name)), []).append(change)
    # The branches of a repository that the run has cloned or made are no news.
    made = {place for (place, name), changes in by_name.items() if name == b"HEAD" and not changes[0].before}
    removed = {
        place for (place, name), changes in by_name.items() if name == b"HEAD" and not all(c.after for c in changes)
    }
    phrases = [f"the repository{_where(place)} was deleted" for place in sorted(removed - made)]
    phrases += [f"a new repository{_where(place)}" for place in sorted(made - removed) if _is_git_folder(place)]
    for (place, name), changes in by_name.items():
        if place not in made | removed and (
            phrase := _describe_changes(name, changes, facts.git_history.get((place, name)))
        ):
            phrases.append(phrase + _where(place))
    if not phrases and facts.before and facts.after and not facts.base and not facts.git:
        phrases += _describe_files(facts)
    return sorted(phrases, key=lambda phrase: not any(word in phrase for word in ("deleted", "dropped", "rewritten")))


def _describe_files(facts: Facts) -> Iterator[str]:
    """Describe a change in a git folder that no ref shows: objects were removed, or the refs are in a reftable."""
    old, new = (snapshot.data.git if snapshot else None for snapshot in (facts.before, facts.after))
    for counts in facts.ignored:
        if from_name(counts.path) == b".git" and old and new and old.head != new.head:
            yield f"HEAD moved from {(old.head or 'nothing')[:7]} to {(new.head or 'nothing')[:7]}"
        elif _is_git_folder(from_name(counts.path)) and counts.removed:
            yield f"{text.count(counts.removed, 'file')} removed from {name_text(counts.path)}"


def _describe_changes(name: bytes, changes: list[GitChange], history: GitHistory | None) -> str | None:
    before, after = ((value and from_name(value)) or None for value in (changes[0].before, changes[-1].after))
    if before == after or name in (INDEX, STASH_REF):
        return None
    if name == STASH:
        gained = sum((change.added or 0) - (change.removed or 0) for change in changes)
        return _count_stashes(gained) if gained else "a stash dropped, and another made"
    ref = _ref_name(name)
    if history and after and history.added is None and before:
        return f"history of {ref} rewritten"
    if history and history.removed:
        return f"history of {ref} rewritten: {text.count(history.removed, 'commit')} dropped, {history.added:,} added"
    if history and history.added:
        return f"{text.count(history.added, 'commit')} on {'' if before else 'new '}{ref}"
    return _describe_move(name, before, after)


def describe_git_move(repository: bytes, name: bytes, before: bytes | None, after: bytes | None) -> str:
    """Describe one change that a restore or an apply makes. For a list, the values are its contents."""
    if name == STASH:
        gained = len(parse_items(name, after)) - len(parse_items(name, before))
        return _count_stashes(gained, "put back") + _where(repository)
    change = "index (the staged files) rewritten" if name == INDEX else _describe_move(name, before, after)
    return change + _where(repository)


def _count_stashes(gained: int, verb: str = "made") -> str:
    return f"{abs(gained):,} stash{'es' * (abs(gained) != 1)} {'dropped' if gained < 0 else verb}"


def _describe_move(name: bytes, before: bytes | None, after: bytes | None) -> str:
    if after is None:
        return f"{_ref_name(name)} deleted (it was at {_value(before or b'')})"
    if name == b"HEAD":
        return f"switched to {_value(after)}"
    return f"{_ref_name(name)} {'moved to' if before else 'created at'} {_value(after)}"


def _ref_name(name: bytes) -> str:
    prefix = next((prefix for prefix in REF_KINDS if name.startswith(prefix)), b"")
    return text.shorten(f"{REF_KINDS.get(prefix, '')} {text.printable(name[len(prefix) :])}".strip(), 80)


def _value(value: bytes) -> str:
    return _ref_name(value[5:]) if value.startswith(b"ref: ") else text.printable(value[:7])


def _where(repository: bytes) -> str:
    is_own = repository in (b".git", OUTER_GIT) or repository.startswith(OUTER_GIT + b"/worktrees/")
    return "" if is_own else f" in {text.shorten(text.printable(repository.removesuffix(b'/.git')), 60)}"
