"""Tells an attempt why the one before it did not pass, using only what the agent could have found out by itself."""

from .. import limits, text
from ..contract.contract import Contract
from ..journal.values import name_text
from ..outcome.facts import Facts
from ..outcome.rules import Judgement
from ..recording.output import check_output_name, read_output_tail
from ..summary import agent_reason_rows, describe_metric, path_rows
from .give_up import HOW_TO_GIVE_UP
from .session import Run

TRUNCATION_NOTE = "\n[the rest was left out]\n"
STATUS_PHRASES = {
    "failed": "failed",
    "void": "gave a result that cannot be trusted",
    "review": "needs a person's review",
}


def describe_failures(run: Run, facts: Facts, judgement: Judgement, contract: Contract) -> list[str]:
    """Return a paragraph for each thing that did not hold."""
    parts = []
    if facts.agent and (why := facts.agent.data.why):
        parts.append(f"The attempt was stopped at a limit: {name_text(why)}.")
    for label, value in (*agent_reason_rows(facts, judgement), *path_rows(facts, judgement)):
        parts.append(text.printable(f"{label}: {value}"))
    parts += [text.printable(f"metric: {describe_metric(m.data)}") for m in facts.metrics if m.data.status != "passed"]

    checks = enumerate(zip(facts.declared.checks, facts.checks, strict=True), start=1)
    bad = [(number, declared, result.data) for number, (declared, result) in checks if result.data.status != "passed"]
    max_tail = limits.MAX_FEEDBACK_BYTES // (2 * max(len(bad), 1))
    for number, declared, result in bad:
        name, tail = name_text(declared.name), b""
        if declared.holdout:
            # Leave out its counts, output, command and even its status: each may come from a held-out test.
            lines = [f'The check "{name}" did not pass. It includes held-out tests, whose results are not shown.']
            problems, output = contract.visible_failures(number)
            if problems:
                lines += ["Without them:", *(f"- {problem}" for problem in problems)]
                tail = output[-max_tail:]
        else:
            lines = [f"The check `{name_text(declared.run)}` {STATUS_PHRASES[result.status]}."]
            for problem in result.problems:
                lines.append(f"- {name_text(problem.says)}")
                if len(problem.culprits) > 3:
                    lines += [f"  {name_text(culprit)}" for culprit in problem.culprits]
            tail = read_output_tail(run.folder.path / check_output_name(number, facts.attempt), max_tail)
        parts.append("\n".join(map(text.printable, lines)))
        if plain := text.plain_output(tail).strip("\n"):
            parts[-1] += f"\nThe end of its output:\n{plain}"
    return parts


def encode_feedback(parts: list[str]) -> bytes:
    """Join paragraphs within the limit on feedback. The way to give up comes second, so that it is never cut off."""
    encoded = ("\n\n".join([parts[0], HOW_TO_GIVE_UP, *parts[1:]]) + "\n").encode("utf-8", "backslashreplace")
    if len(encoded) <= limits.MAX_FEEDBACK_BYTES:
        return encoded
    kept = encoded[: limits.MAX_FEEDBACK_BYTES - len(TRUNCATION_NOTE)]
    return (kept.decode(errors="ignore") + TRUNCATION_NOTE).encode()  # The cut may have split a character.
