"""Judge the merged tree of a planned apply by the run's own policy, with the workspace as the yardstick."""

from dataclasses import replace
from hashlib import sha256

from ..console import notice
from ..copies.apply import RECHECK_LINK, Application, remove_recheck_copy
from ..copies.apply_plan import ApplyPlan, in_git
from ..copies.apply_preview import write_preview
from ..copies.apply_work import Files
from ..errors import UsageError
from ..outcome.facts import Facts
from ..outcome.rules import judge
from ..runner.request import build_request, read_policy, with_private_copy
from ..runner.run import judge_working_tree
from ..runner.session import Run
from ..runner.submission import Submission
from ..runs.lookup import read_facts
from ..settings import Settings
from ..state_dir import RunFolder, StateDir
from ..verdict.acceptance import load_acceptance
from .run import resume_submission


def is_approved(folder: RunFolder, facts: Facts) -> bool:
    """Whether a run passed, or its review was accepted."""
    outcome = judge(facts).outcome
    return outcome == "passed" or (outcome == "review" and load_acceptance(folder) is not None)


def recheck(application: Application, plan: ApplyPlan, why: str, settings: Settings) -> tuple[RunFolder, Facts]:
    """Return the sealed run that judged the merged tree. One that approved the very same merge is used again."""
    home, rechecks = StateDir(settings.home), application.state.rechecks
    key = _digest_merge(application, plan)
    if key in rechecks and (folder := home.run(rechecks[key])).verdict.exists():
        facts = read_facts(folder)
        if allows_apply(folder, facts, application):
            return folder, facts
    notice(f"running the checks again first, since {why}")
    try:
        run = _judge(application, plan, settings)
    finally:
        remove_recheck_copy(application.copy, home)
    rechecks[key] = run.id
    application.save_state()
    return run.folder, run.facts


def _digest_merge(application: Application, plan: ApplyPlan) -> str:
    moves = sorted(
        repr((path, content and (content.sha256 or content.mtime, content.kind, content.mode)))
        for path, _, content, *_ in plan.changes.moves
        if not in_git(path)
    )
    return sha256(repr((application.workspace_digest, application.work.last.run, moves)).encode()).hexdigest()


def _judge(application: Application, plan: ApplyPlan, settings: Settings) -> Run:
    folder, facts = application.runs[-1]
    try:
        was = resume_submission(folder, application.home, checks_only=True)
    except UsageError as error:
        hint = "To apply the changes without a check, add --force"
        if error.hint and "supervisor retry" in error.hint:
            hint = f"{error.hint.replace('supervisor retry', 'supervisor apply')}. {hint}"
        raise UsageError(f"cannot check the merged files: {error.message}", hint=hint) from None
    with with_private_copy(Submission(["sh"], was.directory, layers=was.layers, copy=True), settings) as submission:
        project, resolved = read_policy(submission)
        # No agent runs, so nothing can write an artifact or a metric. The user is waiting, and needs no notification.
        contract = resolved.policy.contract.model_copy(update={"artifacts": (), "metric": ()})
        unused = {"agent": type(resolved.policy.agent)(), "notify": type(resolved.policy.notify)()}
        policy = resolved.policy.model_copy(update={"contract": contract, **unused})
        request = build_request(submission, project, replace(resolved, policy=policy), settings)
        request = replace(request, argv=["supervisor", "apply", facts.run], base=application.workspace_digest)
        copy, view = request.copy, request.confinement.copy
        assert copy and view
        (application.copy.folder / RECHECK_LINK).symlink_to(copy.folder)

        def starting_tree(run: Run) -> Files:
            files = dict(run.recorder.index.tree.files)
            write_preview(plan.changes, copy, view)
            return files

        return judge_working_tree(request, starting_tree)


def allows_apply(folder: RunFolder, facts: Facts, application: Application) -> bool:
    """Whether a recheck passed, or was accepted, or asks for no review but the one that was accepted for the run."""
    if is_approved(folder, facts):
        return True
    judgement, (original, accepted) = judge(facts), application.runs[-1]
    if judgement.outcome != "review" or judge(accepted).outcome != "review" or not is_approved(original, accepted):
        return False
    is_about_checks = all(reason.code == "check-review" for reason in judgement.reasons)
    return is_about_checks and _questions(facts) <= _questions(accepted)


def _questions(facts: Facts) -> set[str]:
    return {
        repr((check.data.name, problem.code, subject))
        for check in facts.checks
        for problem in check.data.problems
        if problem.status == "review"
        for subject in [*problem.culprits, *problem.details] or [problem.says]
    }
