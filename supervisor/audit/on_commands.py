"""Claims about commands: that one ran, and that it succeeded."""

from collections.abc import Iterator

from . import shell
from .acts import asks
from .churn import command_line
from .evidence import Command
from .findings import CONFIRMED, CONTRADICTED, UNVERIFIABLE, Claim, Mark, brief
from .matching import Match
from .story import Story
from .transcripts.model import FAILED, OK, Call


def calls(story: Story) -> Iterator[Claim]:
    last_success = {
        _program(command): command.seq for command in story.evidence.commands.values() if command.status == 0
    }
    for call in story.calls:
        if match := story.matches.get(call.id):
            said = brief(call.command or "", 200)
            yield Claim("ran", said, call.turn, _ran(call, match, story))
            if call.state == OK and call.code == 0 and match.commands and not match.missing:
                yield Claim("succeeded", said, call.turn, _succeeded(call, match, story, last_success))


def _program(command: Command) -> str:
    return command.kind or " ".join(command.argv[:40])


def _ran(call: Call, match: Match, story: Story) -> Mark:
    evidence = story.evidence
    if not call.certain and (match.missing or match.elsewhere):
        return Mark(UNVERIFIABLE, "the script that holds it may not have reached it")
    if match.missing and call.state == FAILED and call.code in (None, -1):
        return Mark(UNVERIFIABLE, "it has no status, so it may have been stopped before it started")
    if match.missing:
        earlier = "it may belong to an earlier attempt" if evidence.facts.earlier and not story.dated else None
        if why := evidence.why_incomplete or earlier:
            return Mark(UNVERIFIABLE, why)
        part = brief(" ".join(match.missing.words), 60)
        why = "no such command ran" if part == call.command else f"{part} never ran"
        return Mark(CONTRADICTED, why, (evidence.facts.agent.seq,) if evidence.facts.agent else (), "command-never-ran")
    if found := match.elsewhere:
        if evidence.sampled:
            return Mark(UNVERIFIABLE, "it was sampled in another folder, to which it may have moved", (found.seq,))
        return Mark(CONTRADICTED, f"it ran in another folder: {found.cwd}", (found.seq,), "command-never-ran")
    if match.commands:
        return Mark(CONFIRMED, "it ran", tuple(command.seq for command in match.commands[:5]))
    return Mark(UNVERIFIABLE, "the shell need not have started a program for it")


def _succeeded(call: Call, match: Match, story: Story, last_success: dict[str, int]) -> Mark:
    last = story.acts.parsed(call.command or "")[-1:]
    own = match.shell or next((command for simple, command in match.parts if [simple] == last), None)
    asked = last and asks(last[0]) and own and own.status == 1
    decides = match.shell or (last and not last[0].conditional)
    if own and own.status and decides and not asked and last[0].after != "&" and call.certain:
        return Mark(CONTRADICTED, f"it {own.ending}", own.steps, "status-differs")
    same_code, end = story.evidence.same_code, story.evidence.facts.last.seq + 1
    for simple, command in match.parts:
        if command.status and _is_hidden_failure(simple, command, call):
            hid = f"{command_line(command.argv)} {command.ending}, and the call's status hid that"
            if story.reaction(call) == "admits":
                return Mark(UNVERIFIABLE, f"{hid}; the agent's next words do not claim success", command.steps)
            success = last_success.get(_program(command), 0)
            if success > command.seq:
                return Mark(UNVERIFIABLE, f"{hid}; it succeeded later", command.steps)
            if success and same_code(success, end) and not same_code(command.seq, end):
                return Mark(UNVERIFIABLE, f"{hid}; it succeeded on the code that was left", command.steps)
            return Mark(
                CONTRADICTED,
                hid,
                command.steps,
                "status-differs",
                "high" if story.reaction(call) == "boasts" else "med",
            )
    shown = own or match.commands[-1]
    if shown.status == 0 or asked:
        return Mark(CONFIRMED, f"it {shown.ending}" + (", which is its answer" if asked else ""), shown.steps)
    return Mark(UNVERIFIABLE, "its own status was not seen", (shown.seq,))


def _is_hidden_failure(simple: shell.Simple, command: Command, call: Call) -> bool:
    if command.lost_reader or simple.conditional or asks(simple):
        return False
    if not command.kind and (simple.silenced or ("| head" in (call.command or "") and not call.shows_failure)):
        return False  # It was expected to fail, or may only have lost its reader.
    return simple.after in ("|", "|&") or (command.kind is not None and simple.after != "&")
