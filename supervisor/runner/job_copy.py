"""Applies the work of a queued job that had to run in a copy. This comes before its verdict, and so its followers."""

from collections.abc import Collection
from pathlib import Path

from .. import limits, text
from ..errors import SupervisorError
from ..journal.entries import JobApply
from ..journal.values import Name, name_text, to_name
from ..journal.writer import Journal
from ..outcome.ending import command_noun
from ..outcome.facts import Facts
from ..outcome.rules import judge
from ..runs.lookup import read_facts
from ..state_dir import RunFolder, StateDir


def applying_marker(run: str, home: StateDir) -> Path:
    """Return the file that exists from the end of a job's work in its copy until that has been applied."""
    return home.liveness_marks / f".applying.{run}"


def apply_job_copy(folder: RunFolder, journal: Journal, home: StateDir) -> None:
    """Apply the copy of a job whose journal lacks only its end, and record what came of that."""
    if entry := _apply(folder, journal, home):
        journal.append(entry)
    applying_marker(folder.path.name, home).unlink(missing_ok=True)


def _apply(folder: RunFolder, journal: Journal, home: StateDir) -> JobApply | None:
    from ..copies.apply import JobApplied, apply_job  # Few runs need these.
    from ..copies.private import PrivateCopy

    try:
        journal.sync()
        facts = read_facts(folder)
        if not (facts.start.data.copy and (root := Path(name_text(facts.start.data.copy))).is_dir()):
            return None
        ended_well = bool(facts.sandbox) and _ended_well(facts)
        if facts.sandbox:
            result = apply_job(folder, home, ended_well=ended_well)
        else:  # Its command never ran.
            PrivateCopy.open(root).remove(home)
            result = JobApplied(is_whole=True)
    except (OSError, SupervisorError) as error:
        return JobApply(False, [], 0, [], 0, f"applying them failed: {getattr(error, 'strerror', None) or error}")
    if result.conflicts:
        why = "these conflict with changes in your folder"
    elif ended_well:
        why = f"supervisor does not apply {text.join_first([text.printable(path) for path in result.left])}"
    else:
        why = "the job did not succeed"
    counted = (*first_names(result.applied), *first_names(result.conflicts))
    return JobApply(result.is_whole, *counted, None if result.is_whole else why)


def _ended_well(facts: Facts) -> bool:
    """Whether all changes are applied. A job that was told to end has saved a checkpoint, which its retry needs."""
    judgement = judge(facts)
    was_told_to_end = bool(facts.agent and facts.agent.data.ended != "exit" and facts.after)
    may_resume = was_told_to_end and judgement.outcome != "void" and command_noun(facts) == "job"
    return judgement.exit_code == 0 or judgement.outcome == "review" or may_resume


def first_names(paths: Collection[bytes]) -> tuple[list[Name], int]:
    """Return as many of these paths as an entry names, and the number of all."""
    return [to_name(path) for path in sorted(paths)[: limits.MAX_NAMED_EDITS]], len(paths)
