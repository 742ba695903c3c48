"""The public `verify` and `accept`, for Python and for the command line.

The rules are in `verdict`. This module gives them what they cannot read themselves: a policy, a commit, the store.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .. import limits, text
from ..errors import Altered, CannotDecide, UsageError
from ..fs import real_path, write_file
from ..journal.values import Json, format_timestamp, from_name, to_journal_value
from ..outcome.facts import MALFORMED
from ..outcome.rules import OUTCOMES
from ..procfs import user_name
from ..replay.history import History, RecordingSettings, check_objects, open_store
from ..runs.liveness import has_dead_runs
from ..runs.lookup import find, find_run, read_facts, read_if_queued
from ..settings import Settings, load_settings
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentMissing, StoreCheck
from ..verdict import commit as git
from ..verdict.acceptance import Acceptance, sign_acceptance
from ..verdict.receipt import read_receipt
from ..verdict.sign import load_signing_key, read_verdict
from ..verdict.verify import Verification, Verified, is_own_run, list_paths, trusted_key, verify_receipt, verify_run

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class VerifyOptions:
    """The arguments of `verify`: the key to trust, and what the record must show."""

    key: StrPath | bytes | None = None
    require: str | None = None
    contract: StrPath | None = None
    commit: str | None = None
    repository: StrPath | None = None
    tsa_root: StrPath | None = None
    anchored_within: str | float | None = None
    deep: bool = False


def verify(
    run: StrPath = "last",
    *,
    key: StrPath | bytes | None = None,
    require: str | None = None,
    contract: StrPath | None = None,
    commit: str | None = None,
    repository: StrPath | None = None,
    tsa_root: StrPath | None = None,
    anchored_within: str | float | None = None,
    deep: bool = False,
) -> Verified:
    """Return the record only if it is authentic and meets every requirement. Each argument is the flag of that name.

    `key` is the signer's public key, as a PEM file or its text; by default, the local key. `repository` is `-C`.
    Raises `Altered`, `CannotDecide` or `RequirementNotMet`.
    """
    settings = load_settings()
    _seal_dead_runs(StateDir(settings.home))
    options = VerifyOptions(key, require, contract, commit, repository, tsa_root, anchored_within, deep)
    result = check_record(run, options, settings)
    result.raise_unless_met()
    return result.verified


def check_record(run: StrPath, options: VerifyOptions, settings: Settings) -> Verification:
    """Raise unless the record is authentic, and return how it meets each requirement."""
    # 1. The options are valid.
    home, key = StateDir(settings.home), options.key
    outcome = None if options.require is None else _parse_outcome(options.require)
    max_delay = _parse_max_delay(options)
    if isinstance(key, str) and "BEGIN PUBLIC KEY" in key:
        key = key.encode()
    trusted = trusted_key(key if key is None or isinstance(key, bytes) else Path(key), home)
    roots = None if options.tsa_root is None else Path(options.tsa_root)

    # 2. The run, export or receipt is authentic.
    record = find(run, home)
    if not isinstance(record, RunFolder):
        folder, verified = None, verify_receipt(read_receipt(record), trusted, roots)
    elif read_if_queued(record):
        raise CannotDecide(
            f"run {record.path.name} is queued, and has no record yet",
            hint=f"Wait for it: supervisor wait {record.path.name}",
        )
    else:
        folder, verified = record, replace(verify_run(record, trusted, roots), path=record.source or record.path)

    # 3. It meets each requirement that was given.
    result = Verification(verified)
    if outcome is not None:
        result.require_outcome(outcome)
    if roots is not None:
        result.require_stamp(max_delay)
    try:
        if options.contract is not None:
            result.require_contract(_read_contract(path := Path(options.contract)), path)
        if options.commit is not None:
            _check_commit(result, folder, options, settings)
        if options.deep:
            _check_store(result, folder, home)
    except MALFORMED:
        raise Altered("the record is signed, but required fields are missing or invalid") from None
    return result


def _parse_outcome(given: str) -> str:
    outcome = given.strip().lower()
    if outcome not in OUTCOMES:
        guess = text.did_you_mean(outcome, OUTCOMES)
        hint = None if guess else f"Choose from {', '.join(OUTCOMES)}."
        raise UsageError(f'--require: "{given}" is not an outcome{guess}', hint=hint)
    return outcome


def _parse_max_delay(options: VerifyOptions) -> float | None:
    from ..policy.types import parse_duration

    if options.anchored_within is None:
        return None
    if options.tsa_root is None:
        raise UsageError(
            "--anchored-within needs --tsa-root, because anyone can fake a time stamp that is not checked",
            hint="Add --tsa-root FILE, with the root certificate of the time stamp authority.",
        )
    try:
        return parse_duration(options.anchored_within)
    except ValueError as error:
        raise UsageError(f"--anchored-within: {error}.") from None


def _read_contract(path: Path) -> Json:
    """Return the contract that a run would declare under this policy file alone."""
    from ..contract.contract import contract_record
    from ..policy.load import read_layer
    from ..policy.schema import Policy

    values = read_layer(path, str(path), trusted=True)
    if not values.get("contract"):
        raise UsageError(f"--contract: {path} declares no contract", hint="Give a policy file with a [contract] table.")
    for number, check in enumerate(values["contract"].get("check", ()), start=1):
        check["name"] = check.get("name") or f"check-{number}"
    declared: Json = to_journal_value(contract_record(Policy.model_validate(values)))
    return declared


@contextmanager
def open_commit(rev: str, folder: Path, settings: Settings, flag: str) -> Iterator[git.Commit]:
    """Read a commit's files in `folder`. Git runs in a sandbox, since a repository's settings can run commands."""
    from ..recording.output import run_shell
    from ..rerun.environment import read_only_backend

    backend = read_only_backend(folder, settings)
    path = (backend.trusted_search_path("PATH") + ":/usr/bin:/bin").lstrip(":")
    env = {"PATH": path, "REV": rev.strip(), "GIT_NO_REPLACE_OBJECTS": "1", "GIT_NO_LAZY_FETCH": "1"}
    with tempfile.TemporaryFile() as dump:

        def save(_: object, data: bytes) -> None:
            dump.write(data)

        ended = run_shell(backend, git.DUMP_SCRIPT, env, git.DUMP_TIMEOUT_SECONDS, save, lambda: None, read_only=True)
        dump.seek(0)
        commit = None
        with suppress(ValueError, IndexError):
            commit = git.parse_dump(dump) if ended.status == 0 else None
        if commit is None:
            reason = git.DUMP_ERRORS.get(ended.status or 0, "git could not read every file of {rev}")
            raise UsageError(f"{flag}: {reason.format(folder=folder, rev=rev)}.")
        yield commit


def _check_commit(result: Verification, folder: RunFolder | None, options: VerifyOptions, settings: Settings) -> None:
    # 1. Read the commit: from the run's workspace if the user is inside it, or else from the given or current folder.
    home, judged = StateDir(settings.home), result.verified.predicate["tree"]["after"]
    facts = read_facts(folder) if folder else None
    root = real_path(Path(options.repository or "."))
    if facts and options.repository is None and root.is_relative_to(workspace := RecordingSettings(facts).workspace):
        root = workspace if is_own_run(folder, home) else root
    with open_commit(options.commit or "", root, settings, "--commit") as commit:
        pass  # Only its digests are needed.

    # 2. Compare the trees' digests, which is all that a receipt allows.
    if judged is None:
        result.unmet.append("the run ended before its checks, so there are no checked files to compare with the commit")
        return
    if commit.tree.digest() == judged:
        result.comparison = git.CommitComparison(commit.id, len(commit.tree.files), submodules=commit.submodules)
        return

    # 3. Compare file by file.
    try:
        if folder is None or facts is None or facts.after is None:
            raise ContentMissing("a receipt lists no files")
        with closing(open_store(folder, home)) as store:
            tree = History(folder, store).tree_at(facts.after.seq)
            uncommitted = git.find_uncommitted(commit, tree, facts.changes_by_agent, store.read)
    except ContentMissing as error:
        result.undecided.append(
            f"the commit differs from the files that the run checked. To see how, verify an export of the run ({error})"
        )
        return
    unreadable = {from_name(item.path) for item in facts.after.data.unreadable}
    comparison = git.compare_commit(commit, tree, RecordingSettings(facts).make_ignore_rules(), unreadable)
    result.require_commit(comparison, uncommitted, root)


def _check_store(result: Verification, folder: RunFolder | None, home: StateDir) -> None:
    """Check that the store has an intact copy of every object of the run, for `--deep`."""
    if folder is None:
        result.undecided.append(
            "a receipt has no file contents for --deep to check. Ask for an export, made with: supervisor export RUN"
        )
    elif result.verified.predicate["tree"]["before"] is None:
        result.depth = StoreCheck()
    else:
        with closing(open_store(folder, home)) as store:
            check = result.depth = check_objects(folder, store)
        if check.lost and not store.foreign and folder.path.parent != home.runs:
            result.undecided.append(
                "its file contents are not stored on this machine. Ask for an export, made with: supervisor export RUN"
            )
        elif check.lost:
            counts = f"read {check.read:,} of {text.count(check.objects, 'object')}"
            others = "" if store.foreign else ". To see which other runs are affected: supervisor verify --all --deep"
            lost = list_paths(check.lost)
            raise Altered(f"the store is damaged: {counts}; there is no intact copy of {lost}{others}")


def accept(run: StrPath = "last", *, note: str | None = None) -> Acceptance:
    """Sign your decision that a run whose outcome is review is right. A run keeps its first acceptance.

    Raises `UsageError` for any other outcome and inside a run, and `Altered` if the record is not authentic.
    """
    refuse_inside_run()
    home = StateDir(load_settings().home)
    _seal_dead_runs(home)
    return accept_once(run, note, home)[0]


def _seal_dead_runs(home: StateDir) -> None:
    if has_dead_runs(home):
        from ..runner.recovery import seal_dead_runs  # Slow to import, and seldom needed.

        seal_dead_runs(home)


def refuse_inside_run() -> None:
    """Raise inside a run. This is for a clear message: what stops an agent is that the sandbox hides the key."""
    if "SUPERVISOR_RUN" in os.environ:
        raise UsageError(
            "a review cannot be accepted from inside a run",
            hint="A person must run supervisor accept in their own shell.",
        )


def accept_once(run: StrPath, note: str | None, home: StateDir) -> tuple[Acceptance, bool]:
    """Accept a review unless it is accepted already. Return its acceptance, and whether this call made it."""
    if note and len(note) > limits.MAX_NOTE_CHARACTERS:
        raise UsageError(
            f"the note has {len(note):,} characters", hint=f"Shorten it to {limits.MAX_NOTE_CHARACTERS:,}."
        )
    folder = find_run(run, home)
    if folder.source:
        raise UsageError(
            "an export cannot be changed", hint="Accept the run on the machine that made it, and export it again."
        )
    if not folder.verdict.exists():
        raise UsageError(
            f"run {folder.path.name} has no verdict yet", hint=f"Wait for it: supervisor wait {folder.path.name}"
        )
    try:
        verified = verify_run(folder, trusted := trusted_key(None, home))
    except CannotDecide as error:
        raise UsageError(f"only a run that verifies with your own key can be accepted, and {error}") from None
    if verified.outcome != "review":
        advice = (
            "It does not need to be accepted." if verified.passed else f"To see why: supervisor show {verified.run}"
        )
        raise UsageError(
            f"only a review can be accepted, and the outcome of {verified.run} is {verified.outcome}", hint=advice
        )
    if verified.acceptance:
        return verified.acceptance, False

    now, note = format_timestamp(time.time_ns()), (note or "").strip() or None
    acceptance = Acceptance(verified.run, user_name(os.geteuid()), os.uname().nodename, now, note)
    try:
        signed = sign_acceptance(acceptance, read_verdict(folder), load_signing_key(home))
        write_file(folder.acceptance, signed, replace=False)
    except UnicodeEncodeError:
        raise UsageError("the note has a character that is not valid UTF-8", hint="Remove it.") from None
    except OSError as error:
        raise UsageError(f"cannot write {folder.acceptance}: {error.strerror}") from None
    # Of two people who accept at once, the first to write wins.
    saved = verify_run(folder, trusted).acceptance or acceptance
    return saved, saved.time == now
