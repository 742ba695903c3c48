"""Check the reasons that a model judge gives for its verdicts.

A model invents reasons, so a verdict stands only if a rule finds the claimed difference between the two texts. The
shipped rules cover four claims about English: a dropped clause, an added word, a changed number, an inverted negation.
The names are those of the library four-asserts, and docs/python.md lists where the two differ.
"""

import inspect
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

MAX_REASON_CHARACTERS = 2000
_TOKEN = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|[^\W\d_]+")
_QUOTED = re.compile(r"\"([^\"]+)\"|\u201c([^\u201d]+)\u201d|`([^`]+)`|(?<!\w)['\u2018](.+?)['\u2019](?!\w)")
_NEGATIONS = frozenset(
    ["not", "no", "never", "none", "nobody", "nothing", "neither", "nor", "nowhere", "without", "unless", "except"]
)
QUOTE_REACH = 60  # Characters after a verb within which a quotation is its object.
_NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "non", "dis")
_ZERO_TO_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_NUMBER_WORDS = {word: str(number) for number, word in enumerate(_ZERO_TO_TWENTY.split())}
_TENS = ("thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMBER_WORDS |= {word: f"{tens}0" for tens, word in enumerate(_TENS, start=3)}
_NUMBER_WORDS |= {"hundred": "100", "thousand": "1000", "million": "1000000", "billion": "1000000000"}

_DROP = r"\b(?:drop|omit|omiss|miss(?:ing|es|ed)|remov|delet|strip|los[eti]|truncat|(?:left|leaves?) out|cuts?\b)"
_ADD = r"\b(?:add(?:s|ed|ing|itions?|itional)?\b|insert|extra\b|introduc|invent|hallucinat)"
_CHANGE = r"\b(?:chang|alter|differ|wrong|incorrect|mismatch|swap|replac|modif|bec[oa]me|instead|round)"
_CLAUSE = r"\b(?:clause|sentence|phrase)"
_NUMBER = r"\b(?:number|numer|figure|digit|amount|quantit|percent|dos[ae]|price|date|year)"
_NEGATION = r"\b(?:negat|polarity)|\b(?:invert|inversion|revers|flip|opposite)"
_DENIAL = r"\b(?:no|not|nothing|none|never|neither|without)\b|n't\b"


def tokenize(text: str) -> list[str]:
    """Split a text into lower-case words, with contractions such as "can't" expanded and numbers in one form."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("\u2212", "-")
    text = re.sub(r"\b(?:cannot|can'?t)\b", "can not", text)
    text = re.sub(r"\bwon'?t\b", "will not", text)
    text = re.sub(r"\b(do|does|did|is|are|was|were|has|have|had|could|should|would|must|need)n'?t\b", r"\1 not", text)
    tokens = _TOKEN.findall(text.replace("n't", " not").replace("'", ""))
    return [_normalize_number(token) if token[-1].isdecimal() else _NUMBER_WORDS.get(token, token) for token in tokens]


def _normalize_number(token: str) -> str:
    number = f"{Decimal(token.replace(',', '')):f}"
    return number.rstrip("0").rstrip(".") if "." in number else number


def _same_letters(before: str, after: str) -> bool:
    one, other = (re.sub(r"[\W_]", "", text.casefold()) for text in (before, after))
    return one == other


def _extra_words(one: str, other: str) -> Counter[str]:
    """Count the words that `one` has more often than `other`."""
    return Counter() if _same_letters(one, other) else Counter(tokenize(one)) - Counter(tokenize(other))


def _count(text: str, quote: str) -> int:
    return f" {'  '.join(tokenize(text))} ".count(f" {'  '.join(tokenize(quote))} ")


def _quotes(reason: str, verb: str | None = None) -> list[str]:
    """Return the passages that a reason puts in quotation marks. With `verb`, only those that are its object."""
    reason = reason[:MAX_REASON_CHARACTERS]
    quotes = [quote for quote in _QUOTED.finditer(reason) if tokenize(quote[0])]
    if verb:
        own_words = _QUOTED.sub(lambda quote: " " * len(quote[0]), reason)
        ends = [found.end() for found in re.finditer(verb, own_words, re.IGNORECASE)]
        passive = re.compile(rf"(?: \w+)? (?:is|was|are|were|has been) (?:{verb})", re.IGNORECASE)
        quotes = [
            quote
            for quote in quotes
            if any(0 <= quote.start() - end <= QUOTE_REACH for end in ends) or passive.match(reason, quote.end())
        ]
    return [quote[0][1:-1] for quote in quotes]


def _lost_quote(quotes: list[str], source: str, result: str) -> bool | None:
    """Whether `result` lacks a quoted passage of `source`. None if the quotes are only the wording of `result`."""
    named = [quote for quote in quotes if _count(source, quote) or not _count(result, quote)]
    return any(_count(source, quote) > _count(result, quote) for quote in named) if named else None


def dropped_clause(before: str, after: str) -> bool:
    """Return whether `after` lacks words that `before` has."""
    return bool(_extra_words(before, after))


def added_word(before: str, after: str) -> bool:
    """Return whether `after` has words that `before` lacks."""
    return bool(_extra_words(after, before))


def changed_number(before: str, after: str) -> bool:
    """Return whether the numbers in two texts differ, in any order."""
    return sorted(_numbers(before)) != sorted(_numbers(after))


def _dropped_as_claimed(statement: str, reason: str, before: str, after: str) -> bool:
    """Whether words were dropped. If the judge quoted what was dropped, it must be that."""
    if not (lost := _extra_words(before, after)):
        return False
    if (lost_quote := _lost_quote(_quotes(reason, _DROP), before, after)) is not None:
        return lost_quote
    is_synonym = lost.total() == _extra_words(after, before).total() == 1
    return not (is_synonym and _has(statement, _CLAUSE))


def _added_as_claimed(_statement: str, reason: str, before: str, after: str) -> bool:
    """Whether words were added. If the judge quoted what was added, it must be that."""
    return added_word(before, after) and _lost_quote(_quotes(reason, _ADD), after, before) is not False


def _numbers(text: str) -> list[str]:
    return [word for word in tokenize(text) if word[-1].isdecimal()]


def _number_as_claimed(statement: str, reason: str, before: str, after: str) -> bool:
    """Whether the numbers in the two texts differ, and each number that the judge named is in one of them."""
    named = _numbers(" ".join([*re.findall(r"(?:from|to|became|of) (-?\d[\d.,]*)", statement), *_quotes(reason)]))
    return changed_number(before, after) and set(named) <= {*_numbers(before), *_numbers(after)}


def inverted_negation(before: str, after: str) -> bool:
    """Return whether a negation was added, removed or moved between the two texts."""
    lost, gained = _extra_words(before, after), _extra_words(after, before)
    if not lost and not gained:  # The same words, but the negation may have moved.
        return not _same_letters(before, after) and _negated_words(before) != _negated_words(after)
    by_prefix = any(
        prefix + word in others
        for some, others in ((lost, gained), (gained, lost))
        for word in some
        for prefix in _NEGATING_PREFIXES
    )
    # "Not safe" and "unsafe" say the same.
    return (_negated_words(before).total() != _negated_words(after).total()) != by_prefix


def _inverted_as_claimed(_statement: str, _reason: str, before: str, after: str) -> bool:
    return inverted_negation(before, after)


def _negated_words(text: str) -> Counter[str]:
    """Count the words that directly follow a negation."""
    return Counter(following for word, following in pairwise([*tokenize(text), ""]) if word in _NEGATIONS)


def _claims_dropped_clause(statement: str) -> bool:
    return _has(statement, _DROP) and (_has(statement, _CLAUSE) or not _has(statement, f"{_NEGATION}|{_NUMBER}"))


def _claims_added_word(statement: str) -> bool:
    return _has(statement, _ADD) and not _has(statement, _NEGATION)


def _claims_changed_number(statement: str) -> bool:
    by_name = _has(statement, _NUMBER) and _has(statement, f"{_CHANGE}|{_DROP}")
    return by_name or (_has(statement, r"\d") and _has(statement, _CHANGE))


def _claims_inverted_negation(statement: str) -> bool:
    is_reversal = _has(statement, _NEGATION) and not _has(statement, rf"order|{_NUMBER}")
    return is_reversal or _has(statement, r"\b(?:negat|polarity)")


def _has(statement: str, pattern: str) -> bool:
    return re.search(pattern, statement) is not None


def _statements(reason: str) -> list[str]:
    """Split a reason into statements. Quotations are removed, since they are the texts' words and not the judge's."""
    statement = _QUOTED.sub(" ", reason[:MAX_REASON_CHARACTERS]).casefold().replace("_", " ").replace("\u2019", "'")
    return re.split(r"[;:\n\u2014]|[.,](?!\d)| - | (?:but|because|since) | and (?=(?:\w+ ){2}|\w+ed |\w+s )", statement)


class ShippedRule(NamedTuple):
    """A shipped rule: how to recognise a claim in a statement, and how to check it against the two texts."""

    claimed_by: Callable[[str], bool]
    check: Callable[[str, str, str, str], bool]  # Takes the statement, the whole reason and the two texts.

    def claims(self, reason: str) -> bool:
        """Whether a judge's reason makes the kind of claim that this rule tests."""
        return any(map(self.claimed_by, _statements(reason)))

    def holds(self, verdict: "Verdict") -> bool:
        """Whether the texts confirm each claim of this kind. A claim may be a denial: "no clause was dropped"."""
        return all(
            self.check(statement, verdict.reason, verdict.before, verdict.after) != _denies(statement)
            for statement in filter(self.claimed_by, _statements(verdict.reason))
        )


def _denies(statement: str) -> bool:
    """Whether a denial comes before the claim. "Added a word that is not in the source" denies nothing."""
    claim = re.search(f"{_DROP}|{_ADD}|{_CHANGE}|{_NEGATION}", statement)
    lead = re.sub(r"\b(?:the|a|word) (?:not|no|never)\b", "", statement[: claim.start()] if claim else "")
    lead = " ".join(lead.split()[-5:])
    kept = _has(statement, r"\b(?:preserved|kept|intact|unchanged|retained)\b")
    return _has(statement, _DENIAL) != kept if kept else _has(lead, _DENIAL)


SHIPPED_RULES = {
    "dropped-clause": ShippedRule(_claims_dropped_clause, _dropped_as_claimed),
    "added-word": ShippedRule(_claims_added_word, _added_as_claimed),
    "changed-number": ShippedRule(_claims_changed_number, _number_as_claimed),
    "inverted-negation": ShippedRule(_claims_inverted_negation, _inverted_as_claimed),
}
UPHELD, REFUTED, UNTESTED = "upheld", "refuted", "no_rule"
NO_RULE = "no rule can test this reason"  # The `why` of a ruling that no rule applies to.


@dataclass(frozen=True)
class Verdict:
    """What a judge said, why, and the two texts that it compared."""

    value: Any
    reason: str
    before: str
    after: str


@dataclass(frozen=True)
class Ruling:
    """The result of checking a verdict's reason. It is true only if the reason is upheld."""

    verdict: Verdict
    state: str  # upheld, refuted or no_rule
    rule: str | None
    why: str

    @property
    def stands(self) -> bool:
        """Whether the judge's verdict was upheld."""
        return self.state == UPHELD

    @property
    def void(self) -> bool:
        """Whether the judge's reason was refuted, or no rule could test it."""
        return not self.stands

    def __bool__(self) -> bool:
        return self.stands


class _RegisteredRule(NamedTuple):
    claims: Callable[[str], object]
    holds: Callable[[Verdict], object]


class Register:
    """A set of rules for checking reasons. A new one is empty; `Register.shipped()` has the built-in rules."""

    def __init__(self) -> None:
        self._rules: dict[str, ShippedRule | _RegisteredRule] = {}

    @classmethod
    def shipped(cls) -> "Register":
        """Return a new register that holds the built-in rules."""
        register = cls()
        register._rules.update(SHIPPED_RULES)
        return register

    def add(
        self, name: str, *, claims: Callable[[str], object] | str | re.Pattern[str], holds: Callable[..., object]
    ) -> "Register":
        """Add a rule, and return this register.

        `claims(reason)`, or a regular expression, says whether it applies to the reason, in lower case or as written.
        `holds(before, after)` or `holds(before, after, reason)` checks the claim.
        """
        if isinstance(claims, str):
            claims = re.compile(claims, re.IGNORECASE)
        applies = claims.search if isinstance(claims, re.Pattern) else claims
        if not callable(applies) or not callable(holds):
            raise TypeError("claims takes the judge's reason, and holds takes the two texts. Pass a function for each.")
        count = 3 if _takes_reason(holds) else 2
        self._rules[name] = _RegisteredRule(
            lambda reason: applies(reason.lower()) or applies(reason),
            lambda verdict: holds(*(verdict.before, verdict.after, verdict.reason)[:count]),
        )
        return self

    def _rules_for(self, reason: str) -> list[str]:
        return [name for name, rule in self._rules.items() if rule.claims(reason or "")]

    def which_rule(self, reason: str) -> str | None:
        """Return the name of the first rule that applies to a reason, or None."""
        return next(iter(self._rules_for(reason)), None)

    def check(self, verdict: Verdict) -> Ruling:
        """Check a verdict's reason. One that makes several claims is upheld only if all of them are true."""
        if not (applying := self._rules_for(verdict.reason)):
            return Ruling(verdict, UNTESTED, None, NO_RULE)
        for name in applying:
            if not self._rules[name].holds(verdict):
                return Ruling(verdict, REFUTED, name, f"the two texts do not show what the reason says ({name})")
        return Ruling(verdict, UPHELD, applying[0], f"the two texts show what the reason says ({', '.join(applying)})")


def _takes_reason(holds: Callable[..., object]) -> bool:
    """Return whether a function has a third parameter for the reason. An optional one must be named `reason`."""
    try:
        third = list(inspect.signature(holds).parameters.values())[2]
    except (TypeError, ValueError, IndexError):
        return False
    is_positional = third.kind in (third.POSITIONAL_ONLY, third.POSITIONAL_OR_KEYWORD)
    return is_positional and (third.default is third.empty or third.name == "reason")


def standard_register() -> Register:
    """Return a new register that holds the built-in rules."""
    return Register.shipped()


def void_unless(verdicts: Iterable[Verdict], register: Register | None = None) -> list[Ruling]:
    """Check each verdict's reason against its two texts, and return the rulings in the same order."""
    register = standard_register() if register is None else register
    return [register.check(verdict) for verdict in verdicts]


def account(rulings: Iterable[Ruling]) -> str:
    """Say in one sentence how many verdicts are void, of how many, and for how many of those there was no rule."""
    states = Counter(ruling.state for ruling in rulings)
    if not states:
        return "no verdicts were ruled on"
    void = f"{states[REFUTED] + states[UNTESTED]} of {states.total()} verdicts are void"
    return f"{void}; {states[UNTESTED]} of those because no rule can test the reason"
