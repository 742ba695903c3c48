"""The commands `apply` and `discard`, for runs that worked in a private copy."""

import os
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import write_stderr
from ..errors import UsageError
from ..state_dir import RunFolder, StateDir
from . import common
from .common import (
    DryRunOption,
    JsonOption,
    RunArgument,
    Texts,
    option,
    write_journal_json,
    write_lines,
    write_paths,
    write_rows,
)
from .restore import ChangeReport

if TYPE_CHECKING:
    from ..copies.apply import Application
    from ..copies.apply_plan import ApplyPlan

COMMITS = {
    "fast-forward": "the run's commits, as a fast-forward",
    "merge": "the run's commits, with a merge commit",
    "rebase": "the run's commits, rebased onto your branch",
    "rewritten": "the run's commits, which replace some that you had",
}


def apply(
    run: RunArgument = "last",
    paths: Annotated[Texts, typer.Argument(metavar="[PATH]...", help="Only these files or folders.")] = None,
    branch: Annotated[str | None, option("NAME", "Put the work on a new git branch, and change no file.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Apply even if the run did not pass, and do not run the checks again.")
    ] = False,
    dry_run: DryRunOption = False,
    json: JsonOption = False,
) -> int:
    """Merge the changes and commits in a run's private copy into the workspace. This can be undone.

    If the workspace has changed since the copy was made, the run's checks must first pass on the merged files.
    Exits 1 if nothing was applied: the run did not pass, there is a conflict, or the merged files did not pass.

    \b
    Examples:
      supervisor apply last
      supervisor apply fix-parser --branch parser
    """
    from ..copies.apply import open_application
    from ..replay.restore import to_workspace_path

    folder, home = _find_own_run(run)
    with open_application(folder, home) as application:
        selected = [to_workspace_path(path, application.copy.project) for path in paths or ()]
        attempt = Attempt(application, application.plan(selected, branch=branch, force=force), dry_run)
        attempt.carry_out(force)
    attempt.write_json() if json else attempt.write_text()
    return 1 if attempt.refusal else 0


def discard(run: RunArgument, json: JsonOption = False) -> int:
    """Delete a run's private copy, with any changes that were not applied. The run's record is kept.

    \b
    Example:
      supervisor discard last
    """
    from ..copies.apply import discard as discard_copy

    folder, home = _find_own_run(run)
    copy = discard_copy(folder, home)
    if json:
        write_journal_json({"run": folder.path.name, "copy": copy.root, "discarded": True})
    else:
        write_lines(f"discarded the copy of run {folder.path.name}. Its record and its diff are kept.")
    return 0


def _find_own_run(name: str) -> tuple[RunFolder, StateDir]:
    """Find a sealed run of this user's. A recheck stands for the run that it judged, since it becomes `last`."""
    from ..runs.copy_state import rechecked_run
    from ..verdict.verify import is_own_run

    with common.open_run(name) as (home, folder, facts):
        common.refuse_saved_workspace(folder, home)
        if not folder.verdict.exists():
            raise UsageError(f"run {facts.run} has not ended", hint=f"Wait for it, or use: supervisor stop {facts.run}")
        if not is_own_run(folder, home):
            raise UsageError(f"this run was not made with your key in {home.runs}, so it has no private copy here.")
        original = rechecked_run(facts.start.data)
    return _find_own_run(original) if original else (folder, home)


class Attempt:
    """One try at a planned apply, and its report."""

    def __init__(self, application: "Application", plan: "ApplyPlan", dry_run: bool) -> None:
        self._application, self._plan, self._dry_run = application, plan, dry_run
        self._run = application.work.last.run
        self.refusal: tuple[str, str] | None = None  # A code, and a sentence.
        self._advice: list[str] = []
        self._why_recheck: str | None = None
        self._recheck: tuple[str, str] | None = None  # Its run, and its outcome.

    def carry_out(self, force: bool) -> None:
        application, plan = self._application, self._plan
        if not force:
            self._require_approval()
        if plan.conflicts and not self.refusal:
            self._refuse_conflicts(force)
        if not (self.refusal or force):
            self._why_recheck = application.why_recheck(plan)
        if self._why_recheck and application.work.last.declared.checks and not self._dry_run:
            self._run_recheck(self._why_recheck)
        if not (self.refusal or self._dry_run):
            application.commit(plan, self._recheck[0] if self._recheck else None)

    def _require_approval(self) -> None:
        from ..api.recheck import is_approved
        from ..outcome.rules import judge

        folder, facts = self._application.runs[-1]
        if not is_approved(folder, facts):
            outcome = judge(facts).outcome
            why = {"review": "needs your review", "unchecked": "had no checks", "failed": "failed"}
            self.refusal = "not-passed", f"run {self._run} {why.get(outcome, f'is {outcome}')}"
            accept = [f"supervisor diff {self._run}, then supervisor accept {self._run}"] * (outcome == "review")
            self._advice = accept or ["to apply it anyway, add --force"]

    def _refuse_conflicts(self, force: bool) -> None:
        from ..copies.apply_git import find_repository

        self.refusal = "conflict", f"run {self._run} has {text.count(len(self._plan.conflicts), 'conflict')}"
        if find_repository(self._application.copy.project) and self._application.branch is None:
            self._advice.append(f"to merge it with git: supervisor apply {self._run}{' --force' * force} --branch NAME")
        for path in self._plan.clashes[:1]:
            name = text.path(os.path.relpath(self._application.copy.project / os.fsdecode(path)))
            self._advice.append(f"to take the copy's version of a file: supervisor apply {self._run} --force {name}")

    def _run_recheck(self, why: str) -> None:
        from ..api.recheck import allows_apply, recheck
        from ..outcome.rules import judge
        from ..runner.session import own_output_files
        from .render import format_summary

        application, project = self._application, self._application.copy.project
        folder, facts = recheck(application, self._plan, why, common.command_settings())
        self._recheck = facts.run, judge(facts).outcome
        own_output = set(map(os.fsencode, own_output_files(project)))
        if not allows_apply(folder, facts, application):
            write_stderr(format_summary(facts, "done", folder, fd=2))
            self.refusal = "recheck", "the checks did not pass on the merged files"
            accept = [f"supervisor accept {facts.run}, then apply again"] * (self._recheck[1] == "review")
            self._advice = accept or ["to apply it anyway, add --force"]
        elif moved := [text.printable(path) for path in application.find_later_changes() if path not in own_output]:
            self.refusal = "moved", f"{text.join_first(moved)} changed in the workspace while the checks ran again"
            self._advice = ["run the same command again"]

    def _high_findings(self) -> list[str]:
        from ..journal.values import name_text

        found = (entry.data for _, facts in self._application.runs for entry in facts.findings)
        return list(dict.fromkeys(name_text(finding.message) for finding in found if finding.severity == "high"))

    def _report(self) -> ChangeReport:
        from ..replay.transaction import Transaction

        changes = self._plan.changes
        shown = Transaction(changes.disk, changes.store) if self.refusal else changes
        return ChangeReport(shown, self._plan.conflicts, git_details=False)

    def write_json(self) -> None:
        application, plan = self._application, self._plan
        report = self._report().as_json("applied")
        write_journal_json(
            {
                "run": self._run,
                "workspace": application.copy.project,
                "dry_run": self._dry_run,
                "refused": self.refusal and self.refusal[0],
                **report,
                "branch": application.branch,
                "commits": application.git.how if application.git.how in COMMITS and not self.refusal else None,
                "needs_recheck": self._why_recheck,
                "recheck": self._recheck and {"run": self._recheck[0], "outcome": self._recheck[1]},
                "left": common.reasons_json(plan.left),
                "skipped": common.reasons_json(plan.skipped),
                "findings": self._high_findings(),
                "copy": None if application.state.ended else application.copy.root,
            }
        )

    def write_text(self) -> None:
        application, plan, report = self._application, self._plan, self._report()
        if self.refusal:
            write_lines(f"nothing was applied: {self.refusal[1]}")
            report.write_rows()
            write_rows([("copy", str(application.copy.root))])
            write_rows(("" if number else "next", line) for number, line in enumerate(self._advice))
            return
        work = f"{'' if plan.is_whole else 'a part of '}run {self._run}"
        if application.branch is not None:
            write_lines(f"{'would put' if self._dry_run else 'put'} {work} on the branch {application.branch}")
        elif plan.is_empty:
            write_lines(f"nothing to apply: {application.copy.project} needs no change for run {self._run}")
        else:
            write_lines(f"{'would apply' if self._dry_run else 'applied'} {work} to {application.copy.project}")
        write_rows(("HIGH", message) for message in self._high_findings())
        if self._why_recheck:
            write_rows([("recheck", self._describe_recheck())])
        report.write_rows()
        write_rows([("git", COMMITS[application.git.how])] if application.git.how in COMMITS else [])
        write_paths("skipped", plan.skipped)
        write_paths("left", plan.left)
        if not plan.is_whole:
            drop = shlex.join(["supervisor", "discard", self._run])
            write_rows([("copy", f"kept in {application.copy.root}"), ("", f"to drop what is left: {drop}")])
        report.write_undo()

    def _describe_recheck(self) -> str:
        if self._recheck:
            run, outcome = self._recheck
            return f"{'passed' if outcome == 'passed' else 'review, which you accepted'}; signed as run {run}"
        if self._application.work.last.declared.checks:
            return f"the checks would run again first, since {self._why_recheck}"
        return f"not done: the run has no check to repeat. Note that {self._why_recheck}"
