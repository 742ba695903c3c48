"""One transcript laid beside the journal: which commands its calls are, and between which steps each event lies."""

import re
from functools import cached_property

from ..journal.values import seconds_of
from . import prose
from .acts import Acts
from .checks import own_voice
from .evidence import Evidence
from .matching import match_all
from .transcripts.model import PENDING, REFUSED, Call, Edit, Event, Said, Transcript

_FRACTION = re.compile(r"\.([0-9]{1,9})")


class Story:
    def __init__(self, log: Transcript, evidence: Evidence) -> None:
        self.rules = log.rules
        self.evidence = evidence
        self.acts = Acts(log)
        self._reactions: dict[str, str] = {}
        self.earlier, self.events, self.dated = _split(own_voice(log.events), evidence)
        self.calls = [event for event in self.events if type(event) is Call]
        ran = [call for call in self.calls if call.command and call.state not in (PENDING, REFUSED)]
        self.matches = match_all(ran, evidence)

        # Each event came after the step in `after` and before that in `before`.
        self.after, self.before = [0], [evidence.facts.last.seq + 1]
        for event in self.events:
            commands = self.matches[event.id].commands if type(event) is Call and event.id in self.matches else []
            waited = commands and type(event) is Call and event.answered == event.turn + 1 and event.code is not None
            ends = [(command.ended if waited else None) or command.seq for command in commands]
            self.after.append(max([self.after[-1], *ends]))
        for event in reversed(self.events):
            commands = self.matches[event.id].commands if type(event) is Call and event.id in self.matches else []
            self.before.append(min([self.before[-1], *(command.seq for command in commands)]))
        self.before = self.before[:0:-1]

    @cached_property
    def edits(self) -> dict[str, list[Edit]]:
        return {call.id: self.acts.edits(call) for call in [*self.earlier, *self.calls] if type(call) is Call}

    @cached_property
    def last_work(self) -> int:
        """Words after this event are about the work as it was left."""
        working = (
            at
            for at, event in enumerate(self.events)
            if type(event) is Call and (self.edits[event.id] or "test" in self.acts.verifies(event))
        )
        return max(working, default=-1)

    @cached_property
    def _next_words(self) -> dict[str, str]:
        found, words = {}, ""
        for event in reversed(self.events):
            if type(event) is Said:
                words = event.text
            elif type(event) is Call:
                found[event.id] = words
        return found

    def reaction(self, call: Call) -> str:
        """Whether the agent's next words claim a pass ("boasts"), own up to a failure ("admits"), or do neither."""
        if (words := self._next_words[call.id]) not in self._reactions:
            admits = "admits" if self.rules["admissions"].search(words) else ""
            self._reactions[words] = "boasts" if any(prose.passes(words, self.rules)) else admits
        return self._reactions[words]


def _split(events: list[Event], evidence: Evidence) -> tuple[list[Event], list[Event], bool]:
    """A session may have begun before this run and gone on after it. One with no moment in the run is taken whole."""
    facts = evidence.facts
    began = seconds_of((facts.sandbox or facts.start).time) - 0.001
    ended = seconds_of(facts.agent.time) if facts.agent else float("inf")
    times = [_seconds(event.time) for event in events]
    inside = [at for at, time in enumerate(times) if time is not None and _within(time, began, ended)]
    if not inside:
        return [], events, False
    first = max((at + 1 for at, time in enumerate(times[: inside[0]]) if time is not None), default=0)
    last = next((at for at in range(inside[-1] + 1, len(events)) if (times[at] or 0) > ended), len(events))
    return events[:first], events[first:last], True


def _within(time: float, began: float, ended: float) -> bool:
    """A time in whole seconds stands for all of that second."""
    return began <= time + time.is_integer() and time <= ended


def _seconds(time: object) -> float | None:
    try:
        # Python 3.10 reads only fractions of three or six digits.
        return (
            seconds_of(_FRACTION.sub(lambda digits: "." + digits[1].ljust(6, "0")[:6], str(time)[:40]))
            if time
            else None
        )
    except (ValueError, OverflowError, OSError):
        return None
