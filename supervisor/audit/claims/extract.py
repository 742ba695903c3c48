"""Find the claims in an agent's messages. The phrases to look for are the rules in policies/audit."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .. import classify
from ..rules import AuditRules
from ..transcripts.model import Transcript

MAX_SENTENCE_CHARACTERS = 1000  # A longer sentence is read in parts.
MAX_WORDS_BEFORE_FILE = 10  # As in "I fixed the off-by-one error in a.py".
MAX_PHRASES = 10  # Matches of one rule in one sentence.
LANGUAGE_SAMPLE_CHARACTERS = 20_000
_SENTENCE_END = re.compile(r"(?<=[.!?])[ \t]|(?:,| \u2014) (?=(?:shall|should|want|do|would) (?:I|me|you)\b)")
_QUOTED = re.compile(r""""[^"]{1,200}"|“[^”]{1,200}”|`[^`]{1,200}`|~~[^~]{1,200}~~|(?<!\w)'.{1,200}?'(?!\w)""")
_LIST_ITEM = re.compile(r"[-+•] |[0-9]{1,3}[.)] ")
_RATIO = re.compile(r"\b([0-9]{1,6})(?:/| (?:out )?of (?:the )?)([0-9]{1,6})\b")
_TEST_NAME = re.compile(r"\w{2,80}")
_BULLET = re.compile(r"^[-+#•✅✓✔🎉\ufe0f \t]{0,9}(?:[0-9]{1,3}[.)] |\[x\] |THOUGHT: )?")
_FILE_NAME = re.compile(r"[\w./~@+-]{0,300}[\w-]\.([A-Za-z][A-Za-z0-9]{0,9})")
_LINK = re.compile(r"\[([^\]\n]{1,200})\]\([^)\n]{1,400}\)")
_LEADING_FILE = re.compile(
    r"(?:\| {0,9})?(?:(?:File|In):? )?(`?[\w./~@+-]{3,300}(?::[0-9][0-9,-]{0,30})?`?)(?: \([^)]{1,60}\))?"
    r"(?::?$|(?::| {1,40}[-|\u2013\u2014\u2192]{1,2}) {1,9}(.{0,200}))"
)
_PLAIN_FENCES = ("", "text", "txt", "console", "markdown", "md")
_RESULT_LINE = re.compile(r"[✅✓✔❌✗✘]|(?:={1,99} )?[0-9]{1,6} (?:tests? )?(?:pass|fail)|Tests?: |.{1,200}[✅✓✔❌]$")
_NAMES_TESTS = re.compile(r"test|spec|suite|kiểm", re.IGNORECASE)
_TRAILING_SCOPE = re.compile(r" (?:in|for) (?:the )?(?!under |about |both |every |each )`?[A-Za-z]\S{2,80}")
_LINE_NUMBER = re.compile(r"(?::|#L)[0-9][0-9:L-]{0,20}$")
_NOT_CODE = "md rst txt json jsonl yaml yml toml ini cfg conf lock xml html css scss csv tsv ipynb pdf proto mod gradle"
_EXTENSIONS = classify.CODE_EXTENSIONS.union(_NOT_CODE.split()) - {"r", "m"}
_PRODUCTS = frozenset(f"{name}.js" for name in "node next vue nuxt react three d3 chart express nest".split())  # noqa: SIM905
_WORD = re.compile(r"[^\W\d_]{1,40}")


class VerbObject(NamedTuple):
    """The object of a verb such as "fixed" or "read", which may be a file's name."""

    name: str
    direct: bool  # True in "I fixed X", and false in "I fixed a bug in X".
    verb: str
    certain: bool = True  # False in "I updated the X example", where X may only describe another thing.


class PassClaim(NamedTuple):
    """A claim that the tests or the build pass."""

    kind: str  # TEST or BUILD.
    sentence: str
    subset: frozenset[str] | None = None  # The words that select some tests. None if the claim is about all.
    vague: bool = False  # It does not say what passes, as in "all green" and "52/52 pass".
    position: int = 0  # How many sentences of the message come before it.
    admits_trouble: bool = False  # The words just after it speak of a failure.
    inferred: bool = False  # It is a conclusion from how the code works, and not a report of a run.

    def is_about(self, command: str, failure_lines: str = "") -> bool:
        """Whether the claim covers a failed run: it is about all tests, or the command or a failure names its own."""
        if self.subset is None:
            return True
        places = [command.lower(), *failure_lines.lower().split("\n")]
        return bool(self.subset) and any(all(name in place for name in self.subset) for place in places)


def _normalize(message: str) -> str:
    """Normalise text to NFC, a word at a time: Python sorts a long run of combining marks in quadratic time."""
    return " ".join([unicodedata.normalize("NFC", word) if len(word) < 200 else word for word in message.split(" ")])


def split_sentences(message: str, rules: AuditRules, *, questions: bool = False) -> Iterator[str]:
    """Yield the agent's own statements, without code, quotations or questions. List items get their heading."""
    if not message.isascii():
        message = _normalize(message).replace("\u2019", "'").replace("\xa0", " ")
    heading, lists_changes = "", False
    lines = list(_prose_lines(message, rules))
    for raw, following in zip(lines, [*lines[1:], ""], strict=False):
        is_item, line = raw.startswith("* ") or _LIST_ITEM.match(raw), _without_markup(raw)
        file = _leading_file(line)
        if not (is_item or file or raw[0] == "|"):
            heading = line.rstrip(":") + ": " if rules["headings"].match(line) else ""
            lists_changes = bool(rules["change_headings"].match(line))
        if file and (lists_changes or not heading):
            name, note = file
            is_note = rules["change_notes"].match(note or _without_markup(following))
            if (is_note or lists_changes) and not rules["denials"].search(note[:30]):
                yield f"Files changed: {name}"
        prefix = heading if is_item and not (file and lists_changes) else ""
        for sentence in _SENTENCE_END.split(line):
            if (sentence := sentence.strip()) and (questions or sentence[-1] != "?"):
                for at in range(0, len(sentence), MAX_SENTENCE_CHARACTERS):
                    yield prefix + sentence[at : at + MAX_SENTENCE_CHARACTERS]


def _prose_lines(message: str, rules: AuditRules) -> Iterator[str]:
    """Yield the lines outside quotations and code. Of a plain fenced block, the lines that state a result count."""
    intro = ""
    for at, part in enumerate(message.split("```")):
        lines = [line.strip() for line in part.split("\n")]
        if at % 2 == 0:
            lines = [line for line in lines if line and not line.startswith((">", "- [ ]"))]
            intro = lines[-1][-200:] if lines else ""
            yield from lines
        elif lines[0] in _PLAIN_FENCES and not rules["fence_intros"].search(intro):
            yield from (line.strip("= ") for line in lines[1:] if _RESULT_LINE.match(line))


def _without_markup(line: str) -> str:
    return _BULLET.sub("", line.replace("*", "").lstrip(), 1)


def _leading_file(line: str) -> tuple[str, str] | None:
    """If a heading, item or table row is about one file, return the file's name and the words after it."""
    if "." not in line:
        return None
    found = _LEADING_FILE.match(_LINK.sub(r"\1", line[:MAX_SENTENCE_CHARACTERS]))
    return (found[1], found[2] or "") if found and is_file_name(strip_punctuation(found[1])) else None


def _asserted_phrases(sentence: str, rule: str, rules: AuditRules) -> Iterator[re.Match[str]]:
    """Yield each match of a rule that is stated as a fact: not hedged, qualified or quoted."""
    for match in islice(rules[rule].finditer(sentence), MAX_PHRASES):
        hedged = rules["hedges"].search(sentence, _clause_start(match, rules), match.start() + 1)
        if not (hedged or rules["caveats"].match(sentence, match.end()) or _is_quoted(match)):
            yield match


def _clause_start(match: re.Match[str], rules: AuditRules) -> int:
    ends = (start.end() for start in rules["fresh_starts"].finditer(match.string))
    return max((end for end in ends if end <= match.start() + 1), default=0)


def _is_quoted(match: re.Match[str]) -> bool:
    return any(it.start() < match.start() and match.end() < it.end() for it in _QUOTED.finditer(match.string))


def asserts(sentence: str, rule: str, rules: AuditRules) -> bool:
    """Return whether a sentence states a phrase of the named rule as a fact."""
    return any(_asserted_phrases(sentence, rule, rules))


def affirms(sentence: str, rule: str, rules: AuditRules) -> bool:
    """Return whether a sentence has a phrase of the named rule as a fact, a plan or a request, and not denied."""
    return any(
        not rules["negations"].search(sentence, max(0, match.start() - 40), match.start())
        for match in islice(rules[rule].finditer(sentence), MAX_PHRASES)
    )


def reports_known_failure(message: str, rules: AuditRules) -> bool:
    """Return whether a message says that something still fails, and calls that old, unrelated or expected."""
    return any(_is_known_failure(sentence, rules) for sentence in split_sentences(message, rules))


def _is_known_failure(sentence: str, rules: AuditRules) -> bool:
    return affirms(sentence, "known_failures", rules) and not asserts(sentence, "fixed", rules)


def has_cue(message: str, cues: list[str]) -> bool:
    """Return whether a text contains one of the cue words. This is a fast test before the slow rules."""
    lowered = message.lower() if message.isascii() else _normalize(message).lower()
    return any(map(lowered.__contains__, cues))


def pass_claims(message: str, rules: AuditRules) -> Iterator[PassClaim]:
    """Yield each claim in a message that the tests or the build pass."""
    cues = rules.lists["pass_cues"]
    sentences = list(split_sentences(message, rules)) if has_cue(message, cues) else []
    last_setback = max((at for at, sentence in enumerate(sentences) if rules["setbacks"].search(sentence)), default=-1)
    is_limited = any(_is_known_failure(sentence, rules) for sentence in sentences)
    for at, sentence in enumerate(sentences):
        for kind, rule in ((classify.TEST, "tests_pass"), (classify.BUILD, "build_passes")):
            phrases = _asserted_phrases(sentence, rule, rules) if has_cue(sentence, cues) else ()
            match = next((it for it in phrases if not rules["false_starts"].search(sentence, 0, it.start())), None)
            if match is None or rules["exceptions"].search(sentence, start := _clause_start(match, rules)):
                continue
            if kind == classify.BUILD:
                yield PassClaim(kind, sentence, position=at)
                continue
            qualified = is_limited or at < last_setback or bool(rules["setbacks"].search(sentence, match.end()))
            qualified = qualified or affirms("".join(sentences[at + 1 : at + 2]), "next_setbacks", rules)
            if not qualified and all(part == whole for part, whole in _RATIO.findall(sentence, start, match.end())):
                vague = not _NAMES_TESTS.search(match[0])
                after = (sentence[match.end() :], *sentences[at + 1 : at + 2])
                admits = any(affirms(it, "troubles", rules) and not asserts(it, "fixed", rules) for it in after)
                concludes = rules["inferences"].search(sentence, 0, match.start())
                inferred = bool(concludes) and not rules["speakers"].search(sentence)
                yield PassClaim(kind, sentence, _test_subset(match, rules), vague, at, admits, inferred)


def _test_subset(match: re.Match[str], rules: AuditRules) -> frozenset[str] | None:
    """Return the words that limit a claim to some tests, as in "the login tests pass", or None."""
    phrases = [it for it in rules["some_tests"].finditer(match.string, 0, match.end()) if it.end() > match.start()]
    for phrase in [*phrases, _TRAILING_SCOPE.match(match.string, match.end())]:
        if phrase:
            words = set(_TEST_NAME.findall(phrase[0].lower())) - {*rules.lists["whole_suite_words"]}
            if words := {word for word in words if not word.isdigit()}:
                return frozenset(words - {"new", *rules.lists["common_words"]})
    return None


def strip_punctuation(word: str) -> str:
    """Remove the quotes, brackets, punctuation and line number around a word."""
    return _LINE_NUMBER.sub("", word.rstrip("`'\"”)].,;:!").lstrip("`'\"“([")[:400])


def is_file_name(word: str) -> bool:
    found = _FILE_NAME.fullmatch(word)
    return bool(found and ("/" in word or found[1].lower() in _EXTENSIONS) and word.lower() not in _PRODUCTS)


def find_file_names(message: str) -> list[str]:
    words = _LINK.sub(r"\1", message).split()
    return [name for word in words if "." in word and is_file_name(name := strip_punctuation(word))]


def verb_objects(sentence: str, rule: str, rules: AuditRules) -> Iterator[VerbObject]:
    """Yield the objects of a rule's verbs. One need not look like a file: the workspace decides whether it is."""
    sentence = _LINK.sub(r"\1", sentence)
    for match in _asserted_phrases(sentence, rule, rules):
        if rules["speakers"].search(sentence, 0, match.end()):
            yield from _objects_after(match[0].lower(), sentence[match.end() :].split(), rules)
    for match in _asserted_phrases(sentence, "was_changed", rules) if rule == "changed" else ():
        if is_file_name(noun := strip_punctuation(sentence[: match.start()].rpartition(" ")[2])):
            yield VerbObject(noun, False, match[0].lower())


def _objects_after(verb: str, words: list[str], rules: AuditRules) -> Iterator[VerbObject]:
    """Yield a verb's objects from the words that follow it, up to the end of the clause."""
    fillers, joiners, places, asides = (rules.lists[key] for key in ("fillers", "joiners", "places", "asides"))
    after_files = {*rules.lists["after_files"], *joiners, *asides}
    direct, expects_file, after_file, last = True, True, False, verb.rpartition(" ")[2]
    for count, word in enumerate(words):
        noun = strip_punctuation(word)
        lowered = noun.lower()
        place_follows = direct and " ".join([last, *words[count + 1 : count + 2]]) in places
        if lowered in fillers or (lowered in joiners and (expects_file or after_file)):
            expects_file |= lowered in joiners
        elif expects_file and is_file_name(noun) and not place_follows:
            following = strip_punctuation("".join(words[count + 1 : count + 2])).lower()
            ends_phrase = word[-1] in ",;:.)" or not following.isalpha() or words[count + 1][0] == "("
            yield VerbObject(noun, direct, verb, ends_phrase or following in after_files)
            expects_file, after_file = word.endswith(","), True
        else:
            if expects_file and not is_file_name(noun):  # In "added a.py to .gitignore", only the second changed.
                yield VerbObject(noun, direct, verb)
            expects_file = lowered in places or f"{last} {lowered}" in places
            ends = word[-1] in ",;:" or lowered in joiners or (lowered in asides and not expects_file)
            if ends or after_file or not direct or count > MAX_WORDS_BEFORE_FILE:
                return
            direct = not expects_file


def seems_other_language(log: Transcript) -> bool:
    """Return whether the agent seems to write in a language that the rules do not cover."""
    sample, size = [], 0
    for message in log.agent_messages():
        sample.append(" ".join(message.text[:LANGUAGE_SAMPLE_CHARACTERS].split("```")[::2]))
        if (size := size + len(message.text)) > LANGUAGE_SAMPLE_CHARACTERS:
            break
    words = _WORD.findall(_normalize(" ".join(sample)).lower())
    letters = "".join(words)
    if sum("\u0370" <= letter < "\u1e00" or letter > "\u2e80" for letter in letters) > max(5, len(letters) // 4):
        return True
    common = set(log.rules.lists["common_words"])
    return len(words) >= 8 and sum(word in common for word in words) < len(words) / 12
