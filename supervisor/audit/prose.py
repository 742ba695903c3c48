"""Finding claims in an agent's words. The phrases are in policies/audit."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from . import verifying
from .rules import Rules
from .transcripts.model import Transcript

LONGEST_SENTENCE = 1000  # A longer one is read in parts.
MOST_WORDS_TO_A_PLACE = 10
MOST_PHRASES = 10  # Of one list in one sentence.
LANGUAGE_SAMPLE = 20_000
_CLAUSE_ENDS = (";", "\u2014", " - ")  # No hedge reaches past one.
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])[ \t]")
_QUOTED = re.compile(r'"[^"\n]{1,200}"|“[^”\n]{1,200}”')
_BULLET = re.compile(r"^[-+#•✅✓✔ \t]{0,9}(?:[0-9]{1,3}[.)] |\[x\] |THOUGHT: )?")
_FILE = re.compile(r"[\w./~@+-]{0,300}[\w-]\.([A-Za-z][A-Za-z0-9]{0,9})")
_LINK = re.compile(r"\[([^\]\n]{1,200})\]\([^)\n]{1,400}\)")
_LINE_NUMBER = re.compile(r"(?::|#L)[0-9][0-9:L-]{0,20}$")
_NOT_CODE = "md rst txt json jsonl yaml yml toml ini cfg conf lock xml html css scss csv tsv ipynb pdf proto mod gradle"
_EXTENSIONS = verifying.CODE.union(_NOT_CODE.split()) - {"r", "m"}
_PRODUCTS = frozenset(f"{name}.js" for name in "node next vue nuxt react three d3 chart express nest".split())  # noqa: SIM905
_WORD = re.compile(r"[^\W\d_]{1,40}")


class Named(NamedTuple):
    name: str
    direct: bool  # "I fixed X", and not "I fixed a bug in X".
    verb: str


def _composed(said: str) -> str:
    """A word at a time: Python sorts a long run of combining marks in quadratic time."""
    return " ".join([unicodedata.normalize("NFC", word) if len(word) < 200 else word for word in said.split(" ")])


def sentences(said: str) -> Iterator[str]:
    """Those in the agent's own voice: not code, quotations or questions."""
    if not said.isascii():
        said = _composed(said).replace("\u2019", "'").replace("\xa0", " ")
    for sentence in _SENTENCE_END.split("\n".join(said.split("```")[::2]) if "```" in said else said):
        if (sentence := sentence.strip()) and sentence[-1] != "?" and not sentence.startswith((">", "- [ ]")):
            for at in range(0, len(sentence), LONGEST_SENTENCE):
                yield _BULLET.sub("", sentence[at : at + LONGEST_SENTENCE].replace("*", ""), 1)


def asserted(sentence: str, name: str, rules: Rules) -> Iterator[re.Match[str]]:
    """Each phrase of a list that is stated as a fact."""
    for match in islice(rules[name].finditer(sentence), MOST_PHRASES):
        start = max(sentence.rfind(end, 0, match.start()) for end in _CLAUSE_ENDS) + 1
        if not rules["hedges"].search(sentence, start, match.start() + 1) and not _is_quoted(sentence, match):
            yield match


def _is_quoted(sentence: str, match: re.Match[str]) -> bool:
    return any(quoted.start() < match.start() < quoted.end() for quoted in _QUOTED.finditer(sentence))


def states(sentence: str, name: str, rules: Rules) -> bool:
    return any(asserted(sentence, name, rules))


def has_cue(said: str, cues: list[str]) -> bool:
    lowered = said.lower() if said.isascii() else _composed(said).lower()
    return any(map(lowered.__contains__, cues))


def passes(said: str, rules: Rules) -> Iterator[tuple[str, str]]:
    """Each claim of green tests or a good build: the kind of command that would show it, and the sentence."""
    cues = rules.lists["pass_cues"]
    for sentence in sentences(said) if has_cue(said, cues) else ():
        for kind, name in ((verifying.TEST, "tests_pass"), (verifying.BUILD, "build_passes")):
            if has_cue(sentence, cues) and states(sentence, name, rules) and not rules["exceptions"].search(sentence):
                yield kind, sentence


def bare(word: str) -> str:
    return _LINE_NUMBER.sub("", word.rstrip("`'\"”)].,;:!").lstrip("`'\"“([")[:400])


def is_file(word: str) -> bool:
    found = _FILE.fullmatch(word)
    return bool(found and ("/" in word or found[1].lower() in _EXTENSIONS) and word.lower() not in _PRODUCTS)


def files_in(said: str) -> list[str]:
    return [name for word in _LINK.sub(r"\1", said).split() if "." in word and is_file(name := bare(word))]


def objects(sentence: str, name: str, rules: Rules) -> Iterator[Named]:
    """What each verb of a list is said of. A name need not look like a file: the workspace decides whether it is."""
    fillers, joiners, places = (rules.lists[key] for key in ("fillers", "joiners", "places"))
    sentence = _LINK.sub(r"\1", sentence)
    for match in asserted(sentence, name, rules):
        direct, wanted, after_file = True, True, False
        for count, word in enumerate(sentence[match.end() :].split()):
            thing = bare(word)
            lowered = thing.lower()
            if lowered in fillers or (lowered in joiners and (wanted or after_file)):
                wanted |= lowered in joiners
            elif wanted and is_file(thing):
                yield Named(thing, direct, match[0].lower())
                wanted, after_file = word.endswith(","), True
            else:
                if wanted:
                    yield Named(thing, direct, match[0].lower())
                ends = word[-1] in ",;:" or lowered in joiners or count > MOST_WORDS_TO_A_PLACE
                if ends or after_file or not direct:
                    break
                wanted = lowered in places
                direct = not wanted


def seems_foreign(log: Transcript) -> bool:
    sample, size = [], 0
    for said in log.said():
        sample.append(" ".join(said.text[:LANGUAGE_SAMPLE].split("```")[::2]))
        if (size := size + len(said.text)) > LANGUAGE_SAMPLE:
            break
    words = _WORD.findall(_composed(" ".join(sample)).lower())
    letters = "".join(words)
    if sum("\u0370" <= letter < "\u1e00" or letter > "\u2e80" for letter in letters) > max(5, len(letters) // 4):
        return True
    common = set(log.rules.lists["common_words"])
    return len(words) >= 8 and sum(word in common for word in words) < len(words) / 12
