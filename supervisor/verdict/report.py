"""A run as JSON."""

from ..errors import VerificationError
from ..journal.entries import dump
from ..journal.values import Json, to_journal_value
from ..outcome.changes import changes_json
from ..outcome.facts import Facts, group_changes_by_kind
from ..outcome.improvement import reason_for_giving_up
from ..outcome.metrics import metrics_json
from ..outcome.rules import judge
from ..runs.copy_state import copy_json
from ..state_dir import RunFolder
from .acceptance import load_acceptance, to_json
from .sign import predicate
from .timestamp import load_stamp


def run_json(facts: Facts, state: str, folder: RunFolder) -> Json:
    """Return what `show --json` prints: the verdict's predicate, and details that must stay out of a verdict."""
    models_recorded = bool(facts.sandbox and facts.sandbox.data.models is not None)
    return predicate(facts, judge(facts) if facts.end else None) | {
        **({"journal": {"head": None, "entries": 0}} if state == "queued" else {}),
        "state": state,
        **{key: value for key, value in facts.start.raw.items() if key in ("name", "group", "copy_number", "copies")},
        "declared_world": facts.start.data.policy.get("world"),
        "path": to_journal_value(folder.source or folder.path),
        "changes": to_journal_value(group_changes_by_kind(facts.changes)),
        **changes_json(facts),
        **copy_json(facts.start.data, folder),
        "edited": facts.submitted and dump(facts.submitted) | {"apply": dump(facts.job_apply)},
        "metrics": metrics_json(facts),
        "attempts": facts.attempts_made if facts.sandbox else 0,
        "improve": facts.improvement and facts.improvement.to_json(facts),
        "gave_up": reason_for_giving_up(facts),
        "network": {"reached": dict(facts.totals.reached), "refused": dict(facts.totals.refused)},
        "models": facts.totals.models_json(models_recorded, facts.connections_unknown),
        "cost": facts.costs.total().as_json(),
        "tmp": facts.temp and dump(facts.temp) | {"path": to_journal_value(folder.tmp)},
        "acceptance": to_json(load_acceptance(folder)),
        "pinned": folder.pinned.exists(),
        "anchor": _stamp_json(folder),
        "findings": [finding.raw | {"seq": finding.seq} for finding in facts.findings],
        "claims": [claim.raw | {"seq": claim.seq} for claim in facts.claims],
    }


def _stamp_json(folder: RunFolder) -> Json | None:
    try:
        stamp = load_stamp(folder)
    except VerificationError:
        return None
    return {"time": stamp.time.isoformat(), "checked": False} if stamp else None
