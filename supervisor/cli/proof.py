"""The commands that prove a run to others: `verify`, `accept`, `receipt`, `anchor`, `export` and `key`."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import notice
from ..errors import Altered, CannotDecide, UsageError
from ..fs import atomic_writer
from ..journal.values import canonical, to_journal_value
from ..state_dir import RunFolder, StateDir
from . import common
from .common import JsonOption, RunArgument, Texts, option, write, write_json, write_lines, write_paths, write_rows

if TYPE_CHECKING:
    from ..outcome.facts import Facts
    from ..verdict.verify import Verification

OutputOption = Annotated[str, option("FILE", "The file to write.", "--output", "-o")]


def verify(
    run: RunArgument = "last",
    key: Annotated[str | None, option("PEM", "The signer's public key. Default: your own key.")] = None,
    require: Annotated[
        str | None, option("OUTCOME", 'Require this outcome. An accepted review counts as "passed".')
    ] = None,
    contract: Annotated[
        str | None, option("FILE", "Require that the run used the contract in this policy file.")
    ] = None,
    commit: Annotated[
        str | None, option("REV", "Require that this commit has the same files that the run checked.")
    ] = None,
    repository: Annotated[
        str | None, option("DIR", "The repository that has the commit. Default: the current folder.", "-C")
    ] = None,
    tsa_root: Annotated[
        str | None, option("PEM", "Require a time stamp from an authority with this root certificate.")
    ] = None,
    anchored_within: Annotated[
        str | None, option("DURATION", "Require that the time stamp was made within this time of the run's end.")
    ] = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also check the run's stored file contents against their hashes.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="Check every run, and say which are damaged.")] = False,
    json: JsonOption = False,
) -> None:
    """Check that a run, an export or a receipt is signed and has not been altered.

    For a run or an export, it also recomputes the outcome from the journal. Exits 0 if the record is authentic,
    whatever its outcome; 1 if it was altered; 3 if that cannot be decided; 4 if it fails a requirement that you gave.

    \b
    Examples:
      supervisor verify last --require passed
      supervisor verify run.zip --key nightly.pem --contract supervisor.toml --commit HEAD
      supervisor verify --all --deep
    """
    from ..api.verify import VerifyOptions, check_record

    demands = VerifyOptions(key, require, contract, commit, repository, tsa_root, anchored_within, deep)
    if everything:
        if run != "last" or demands != VerifyOptions(key=key, deep=deep):
            raise UsageError("--all checks every run, and takes only --deep, --key and --json.")
        return _verify_all(key, deep=deep, json=json)
    try:
        examined = check_record(run, demands, common.command_settings())
    except (Altered, CannotDecide) as error:
        if json:
            write_json({"status": "altered" if isinstance(error, Altered) else "undecided", "why": str(error)})
        raise
    verified = examined.verified
    if json:
        write_json(_verification_json(examined))
    else:
        heading = text.printable(f"{verified.run}   outcome: {verified.outcome}")
        write(f"{common.colourize('AUTHENTIC', 'bold', 1)}  {heading}\n")
        write_rows(_verification_rows(examined))
        if found := examined.comparison:
            write_paths(
                "differs",
                dict.fromkeys(found.differing, "") | dict.fromkeys(found.absent, "the run did not have this file"),
            )
            write_paths("missing", dict.fromkeys(found.uncommitted, "the agent wrote it, but it is not in the commit"))
            unrecorded = dict.fromkeys(found.unrecorded, "the run did not record it")
            write_paths("skipped", unrecorded | dict.fromkeys(found.submodules, "submodule"))
            write_paths("extra", dict.fromkeys(found.beside, "the run had it, but it is not in the commit"))
    return examined.raise_unless_met()


def _verify_all(key: str | None, *, deep: bool, json: bool) -> None:
    from ..api.verify_all import check_state

    home = StateDir(common.command_settings().home)
    checked = check_state(home, key, deep=deep)
    bad, unsealed = checked.with_status("altered", "undecided"), checked.with_status("unsealed")
    status = "altered" if checked.with_status("altered") else "undecided" if bad else "authentic"
    if json:
        runs = [vars(check) for check in checked.runs]
        common.write_journal_json({"status": status, "runs": runs, "damaged_packs": checked.damaged_packs})
        return checked.raise_unless_whole()
    sealed = len(checked.runs) - len(unsealed)
    whole = f"{sealed - len(bad):,} of {text.count(sealed, 'record')} intact"
    contents = ", with their stored contents" if deep else "; --deep also reads their stored contents"
    write(f"{common.colourize(status.upper(), 'bold', 1)}  {whole}{contents}\n")
    rows = [(check.status, f"{check.run}: {check.why}") for check in bad]
    if unsealed:
        rows.append(("skipped", f"{text.join_first([check.run for check in unsealed])}: no verdict to check yet"))
    unneeded = "" if bad else "; no run needs them"
    for name, size in (checked.damaged_packs or {}).items():
        rows.append(("pack", f"{text.count(size, 'byte')} of {home.store}/packs/{name} cannot be read{unneeded}"))
    write_rows(rows)
    return checked.raise_unless_whole()


def _verification_json(examined: "Verification") -> dict[str, object]:
    from ..verdict.acceptance import to_json

    verified, stamp = examined.verified, examined.verified.stamp
    anchor = stamp and {"time": stamp.time.isoformat(), "checked": stamp.checked, "after": verified.anchored_after}
    result = {
        "status": "authentic",
        "keyid": verified.keyid,
        "form": verified.form,
        "outcome_derived": verified.form == "journal",
        "requirements_met": not (examined.unmet or examined.undecided),
        "unmet": examined.unmet,
        "undecided": examined.undecided,
        "acceptance": to_json(verified.acceptance),
        "anchor": anchor,
        "torn": verified.torn,
        "revealed": [{"seq": entry.seq, "type": entry.type, "data": entry.data} for entry in verified.revealed],
        "commit": examined.comparison and to_journal_value(vars(examined.comparison)),
        "deep": examined.depth and to_journal_value(vars(examined.depth)),
    }
    return result | {key: value for key, value in verified.predicate.items() if key not in result}


def _verification_rows(examined: "Verification") -> Iterator[tuple[str, str]]:

    verified = examined.verified
    entries = int(verified.predicate["journal"]["entries"])
    yield "signed", f"by key {verified.keyid[:16]}; checked {verified.checked:,} of {entries:,} journal entries"
    if verified.acceptance:
        yield "accepted", str(verified.acceptance)
    if verified.torn:
        yield "journal", "its last write was incomplete, and was removed before signing; no complete entry was lost"
    if verified.form != "journal":
        yield "outcome", "signed, but not recomputed: that needs the journal, which an export has (supervisor export)"
    if verified.stamp:
        when = ""
        if (delay := verified.anchored_after) is not None:
            when = f", {text.duration(abs(delay))} {'before' if delay < 0 else 'after'} the run's end"
        unchecked = "" if verified.stamp.checked else "; its authority was not checked (add --tsa-root FILE)"
        yield "stamped", verified.stamp.formatted_time + when + unchecked
    for entry in verified.revealed:
        yield "revealed", f"step {entry.seq} {entry.type} {text.shorten(canonical(entry.data).decode(), 400)}"
    if examined.contract_matches:
        yield "contract", "matches the given policy file"
    if found := examined.comparison:
        judged = f"{found.matching:,} of {text.count(found.files, 'file')} match what the run checked"
        more = len(found.beside) + len(found.uncommitted)
        extra = f"; the run also had {text.count(more, 'other file')}" if more else ""
        yield "commit", f"{found.commit[:12]}: {judged}{extra}"
    if depth := examined.depth:
        left_out = f"; {depth.withheld:,} left out of the export" if depth.withheld else ""
        counted = f"read {depth.read:,} of {text.count(depth.objects, 'object')}{left_out}"
        yield "store", "not checked: the run's file contents were pruned" if depth.pruned else counted


def accept(
    run: Annotated[str, typer.Argument(metavar="RUN", help='A run\'s id, the start of one, or "last".')] = "last",
    note: Annotated[
        str | None, option("TEXT", "Why you accept the run. Receipts and exports include this note.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Accept a run whose outcome is review, and sign that decision.

    The verdict does not change, but `verify --require passed` then succeeds. A run can be accepted only once.

    \b
    Example:
      supervisor accept last --note "the default timeout is meant to be 60"
    """
    from ..api.verify import accept_once, refuse_inside_run
    from ..verdict.acceptance import to_json

    refuse_inside_run()
    acceptance, new = accept_once(run, note, StateDir(common.command_settings().home))
    if json:
        write_json((to_json(acceptance) or {}) | {"new": new})
    else:
        write_lines(f"{acceptance.run} {'is' if new else 'was already'} accepted {acceptance}")


def receipt(
    output: OutputOption,
    run: RunArgument = "last",
    reveal: Annotated[
        Texts, option("SEQ", "Include a journal entry in full, by step number or by type, such as contract.declare.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="The receipt's format.", help="Whose format.")] = "supervisor",
    keep_secret: Annotated[
        bool,
        typer.Option(
            "--keep-secret", help="With --format verify-proof: include the secret that starts its hash chain."
        ),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Write a small file that proves a run's outcome to someone else.

    It holds the signed verdict and the hashes of the journal's entries, but no file contents and no output.

    \b
    Example:
      supervisor receipt last -o run.receipt.json --reveal contract.declare
    """
    from ..verdict.receipt import encode_verify_proof, sealed_parts, write_receipt

    verify_proof = common.parse_choice(format, ("supervisor", "verify-proof"), "--format") == "verify-proof"
    if verify_proof and reveal:
        raise UsageError("--reveal: a verify-proof receipt cannot include journal entries", hint="Leave out --format.")
    if keep_secret and not verify_proof:
        raise UsageError(
            "--keep-secret needs --format verify-proof",
            hint="To include journal entries in the default format, use --reveal.",
        )
    with common.open_sealed_run(run) as (home, folder, facts), common.output_file(output, home, folder) as target:
        steps = _parse_reveal(reveal or [], folder, facts)
        with atomic_writer(target) as file:
            if verify_proof:
                file.write(encode_verify_proof(folder, facts.run, sealed_parts(folder), keep_secret=keep_secret))
            else:
                write_receipt(folder, file, steps)
    entries = facts.last.seq + 1
    if json:
        common.write_journal_json({"run": facts.run, "path": target, "entries": entries, "revealed": sorted(steps)})
    else:
        revealed = f"; {len(steps):,} included in full" if steps else ""
        notice(f"wrote {output}: the verdict and the hashes of {entries:,} journal entries{revealed}")


def _parse_reveal(values: list[str], folder: RunFolder, facts: "Facts") -> set[int]:
    """Return the steps that `--reveal` selects, by number or by entry type."""
    from ..journal.reader import JournalReader
    from ..replay.history import parse_step

    words = {word for item in values for word in item.lower().replace(",", " ").split()}
    types = {word for word in words if re.fullmatch(r"[a-z]+[.a-z]*", word)}
    steps, known = {parse_step(word, facts, "--reveal") for word in words - types}, set()
    for entry in JournalReader(folder.journal) if types else ():
        known.add(entry.type)
        if entry.type in types:
            steps.add(entry.seq)
    for word in types - known:
        guess = text.did_you_mean(word, known)
        hint = None if guess else "Give a step's number, or a type such as contract.declare."
        raise UsageError(f'--reveal: this run has no entry of the type "{word}"{guess}', hint=hint)
    return steps


def anchor(
    run: RunArgument = "last",
    url: Annotated[
        str | None,
        option("URL", "The URL of an RFC 3161 time stamp authority. Default: anchor.url in the policy.", "--url"),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Get a trusted time stamp for a run's verdict. Only a hash leaves this machine.

    A run keeps its first time stamp. Exits 70 if the time stamp authority gives none.

    \b
    Example:
      supervisor anchor last --url https://tsa.example.org/
    """
    from ..verdict import timestamp
    from ..verdict.verify import is_own_run

    url = None if url is None else timestamp.check_url(url, "--url")
    with common.open_sealed_run(run) as (home, folder, facts):
        if folder.source:
            raise UsageError(
                "an export cannot be changed",
                hint="Run supervisor anchor on the machine that made the run, then export it again.",
            )
        stamp = timestamp.load_stamp(folder)
        new = stamp is None
        if stamp is None:
            if not url and is_own_run(folder, home):  # A stranger's journal does not get to choose where we connect.
                url = timestamp.configured_url(facts)
            url = url or _configured_anchor_url()
            if not url:
                raise UsageError(
                    "no time stamp authority is set", hint="Give one with --url, or set anchor.url in the policy."
                )
            stamp = timestamp.anchor(folder, url)
    if json:
        write_json({"run": facts.run, "time": stamp.time.isoformat(), "new": new})
    elif new:
        write(f"run {text.printable(facts.run)} got a time stamp: {stamp.formatted_time}\n")
    else:
        write_lines(
            f"the run already has a time stamp, from {stamp.formatted_time}. To get a new one, remove {folder.stamp}"
        )


def _configured_anchor_url() -> str | None:
    from ..rerun.environment import resolve_rerun_policy

    return resolve_rerun_policy([], {}).policy.anchor.url


def export(
    output: OutputOption,
    run: RunArgument = "last",
    format: Annotated[
        str,
        typer.Option(
            metavar="zip|sigstore", help="The file's format. With sigstore, it holds only the signed verdict."
        ),
    ] = "zip",
    exclude: Annotated[
        Texts, typer.Option(metavar="PATTERN", help="Also leave out the contents of these files.")
    ] = None,
    include: Annotated[
        Texts, typer.Option(metavar="PATTERN", help="Include these files even if they look secret or git ignores them.")
    ] = None,
    no_output: Annotated[bool, typer.Option("--no-output", help="Leave out output, transcripts and prompts.")] = False,
    json: JsonOption = False,
) -> None:
    """Pack a run's journal, verdict, output and files into one file. Commands such as show, diff and verify open it.

    Files that contain a secret are left out, and so are files that git ignores and that the run did not change.

    \b
    Examples:
      supervisor export last -o run.zip
      supervisor export last -o run.sigstore.json --format sigstore
    """
    from ..replay.export import write_export
    from ..replay.history import open_store
    from ..verdict.receipt import encode_sigstore_bundle

    only_bundle = common.parse_choice(format, ("zip", "sigstore"), "--format") == "sigstore"
    if only_bundle and (exclude or include):
        raise UsageError("a Sigstore bundle has no contents, so --exclude and --include do not apply.")
    excluded, included = common.parse_patterns(exclude, "--exclude"), common.parse_patterns(include, "--include")
    with common.open_sealed_run(run) as (home, folder, facts), common.output_file(output, home, folder) as target:
        if only_bundle:
            with atomic_writer(target) as file:
                file.write(encode_sigstore_bundle(folder))
            if folder.acceptance.exists():
                hint = "To show that it was accepted, use supervisor receipt"
                notice("a Sigstore bundle contains only the verdict", hint=hint)
            return common.write_journal_json({"run": facts.run, "path": target}) if json else notice(f"wrote {output}")
        with closing(open_store(folder, home)) as store:
            bundle = encode_sigstore_bundle(folder)
            done = write_export(
                folder, facts, store, target, bundle, output=not no_output, exclude=excluded, include=included
            )
        pruned = folder.pruned.exists()
    if json:
        lists = {"left_out": sorted(done.left_out), "missing": sorted(done.missing), "pruned": pruned}
        lists |= {"ignored": sorted(done.ignored), "left_out_output": done.left_out_output}
        counts = {"packed": done.packed, "objects": done.objects}
        return common.write_journal_json({"run": facts.run, "path": target} | counts | lists)
    contents = "no file contents (they were pruned)" if pruned else f"{done.packed:,} of {done.objects:,} file contents"
    notice(f"wrote {output}: the journal, the verdict{'' if no_output else ', the output'} and {contents}")
    for what, paths in (
        ("left out", (done.left_out - done.ignored) | set(map(str.encode, done.left_out_output))),
        ("left out, since git ignores them", done.ignored),
        ("missing from the store", done.missing),
    ):
        if paths:
            notice(f"{what}: {text.join_first([text.printable(path) for path in sorted(paths)], 10)}")
    if done.left_out or done.left_out_output:
        notice("to include a file that was left out, add --include PATTERN")
    return None


def key(json: JsonOption = False) -> None:
    """Print the public key with which others verify your runs.

    \b
    Example:
      supervisor key > nightly.pem
    """
    from ..verdict import sign

    public = sign.load_signing_key(StateDir(common.command_settings().home)).public_key()
    if json:
        write_json({"keyid": sign.key_id(public), "pem": sign.to_pem(public)})
    else:
        write(sign.to_pem(public))
