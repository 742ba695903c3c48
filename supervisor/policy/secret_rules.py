"""The rules that recognise a secret: by a variable's name, and by its shape in any text.

All output passes through `find_shapes`, so each pattern starts with a literal, or runs only after a quick test.
The patterns are compiled when first needed. No match includes a backslash, so masked JSON stays valid.
"""

import re
import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

MIN_SECRET_LENGTH = 6
MAX_SECRET_BYTES = 16 * 1024
MAX_KEY_GAP_BYTES = 200  # Between two lines of a private key: its headers, indentation, or a logger's prefix.


class Span(NamedTuple):
    """Where a secret lies in some data."""

    start: int
    end: int
    name: str
    context: int  # Where the text begins by which it was recognised, such as `password=`.


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# Names. These patterns see a name in capitals, with an underscore between its words.
_SETTING = (
    _any_of("""FILE PATH DIR HOME FOLDER SOCK ID NAME USER USERNAME EMAIL TYPE KIND MODE METHOD FORMAT HOST PORT DOMAIN
    REGION URL URI ENDPOINT LENGTH LEN SIZE COUNT LIMIT BUDGET TTL TIMEOUT EXPIRY SECONDS MINUTES DAYS ENABLED PREFIX
    FIELD COLUMN ALGORITHM BACKEND PROVIDER HELPER STORE COMMAND CMD VERSION POLICY SCOPE SHA(?:1|256)? HASH
    DIGEST CHECKSUM COMMIT REV REVISION REF BRANCH TAG FINGERPRINT UUID MODEL CHECKPOINT""")
    + "S?$"
)
_NOT_SECRET = "(?:^|_)" + _any_of(
    _any_of("""SORT PRIMARY FOREIGN PARTITION CACHE PUBLIC PUB PUBLISHABLE GROUP INDEX LOOKUP METRIC TEXT LABEL INPUT
    OUTPUT TARGET OBJECT ROUTING IDEMPOTENCY HOT PREFIX GPG""")
    + "_KEYS?$ "
    + _any_of("EOS BOS PAD UNK SEP CLS MASK STOP START END SPECIAL IMAGE PER MAX MIN NUM NEXT PAGE")
    + "_TOKENS?$ (?:FIRST|SECOND|FORWARD|BACKWARD|MULTI|SINGLE|MUST|LOW|HIGH)_PASS$ PASS_(?:AT|RATE|THROUGH)"
)
_PASSWORD = r"PASSWORD|PASSWD|PASSPHRASE|_(?:PASS|PWD|PW)$|^(?:SSH)?PASS$"
_CREDENTIAL = (
    r"(?:SECRETS?|TOKEN|CREDENTIALS?)(?![A-Z])|(?:^|_)(?:PAT|CREDS|AUTHORIZATION|BEARER|JWT)$|"
    + _any_of("API ACCESS ACCOUNT PRIVATE SECRET SIGNING ENCRYPTION MASTER LICENSE DEPLOY SSH AUTH APP ADMIN CLIENT")
    + "_?KEYS?(?![A-Z])"
)
_MAYBE_SECRET = (
    r"(?<!MON|HOT)(?:KEYS?|TOKENS)(?![A-Z])|(?<![A-Z])(?:PASS|PAT|AUTH|COOKIES?|DSN|WEBHOOK|SALT)(?![A-Z])"
    r"|^(?:BW|OP)_SESSION|_HEADERS$"
)

# Values that stand in for a secret: a reference to one, a blank to fill in, or a default that everybody knows.
_DUMMY = (
    r"(?i)[$%]\(?\{?[a-z_]+\}?\)?s?|\$[({].*|\$[A-Z_][A-Z_0-9]{0,9}|\{.*\}\}|\{[\w.]*\}|<.*>|.*\[masked:.*|(.)\1*"
    r"|.*(?:x{5}|\*{3}|\.{3})|your[-_ ].*|.*[-_]here|(?:change|replace)[-_]?(?:me|this|it)|"
    + _any_of("""true false yes no on off none null nil empty unset enabled disabled auto default required optional
    pass passwd password pwd secret token key test testing example dummy placeholder redacted admin root guest user
    postgres mysql redis rabbitmq minioadmin localhost dev development production""")
)

# The prefixes that providers give their tokens, and what follows each.
_TOKENS = {
    "sk- sk_live_ sk_test_ rk_live_ rk_test_ whsec_ xai- gsk_ pplx- nvapi- tvly- r8_ wandb_v1_ lsv2_": r"[\w-]{20,}",
    "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- glrt- gldt- dckr_pat_ pypi-AgE GOCSPX- tskey-": r"[\w-]{20,}",
    "hf_ npm_ dop_v1_ shpat_ shpss_ lin_api_ sbp_ glsa_ AGE-SECRET-KEY-": r"[A-Za-z0-9]{20}\w*",
    "xoxb- xoxp- xoxa- xoxr- xoxs- xapp-": r"[\w-]{15,}",
    "AKIA ASIA": r"[A-Z0-9]{16}(?![A-Za-z0-9])",
    "AIza": r"[\w-]{30,}",
    "dapi": r"[0-9a-f]{32}",
    "ya29. hvs.": r"[\w-]{20}[\w.-]*",
    "SG.": r"[\w-]{16,}\.[\w-]{16,}",
    "eyJ": r"[\w-]{8,2000}\.[\w-]{3,}\.[\w-]*",  # A JSON Web Token.
}
_PREFIXES = [prefix.encode() for prefixes in _TOKENS for prefix in prefixes.split()]
_TOKEN = "|".join(re.escape(prefix) + rest for group, rest in _TOKENS.items() for prefix in group.split()).encode()
_TOKEN_BYTES = (string.ascii_letters + string.digits + "_-.").encode()
_ALPHANUMERIC_AS_X = bytes(ord("x" if bytes([byte]).isalnum() else " ") for byte in range(256))
_TOKEN_MARKS = (b"-", b"_", b".", b"AKIA", b"ASIA", b"AIza", b"dapi")  # Every token has one.
_WORD_START = rb"(?:\A|[^A-Za-z0-9]|\\[nrt]|\[[0-9;]*[mK]|%[0-9A-F]{2})\Z"  # Also after an escape or a colour.

_IN_URL = (
    rb"://(?:[^\s\0/:\"'\\\[]{0,200}:([^\s\0/\"\\]{3,500}|(?!\d+/)[\w+/=]{8,500})@|([\w-]{16,500})@"
    rb"|(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{16,}))"
)
_KEYWORDS = (b"key", b"token", b"secret", b"pass", b"pw", b"auth", b"credential", b"bearer", b"cookie", b"sig")
_SEPARATOR = rb"(?:\\*[\"'])?(?:[ \t]{0,8}(?:=>|:=|:(?!:)|=)[ \t]{0,8}|[ \0])"
_SEPARATOR_MARKS = (b" ", b"=", b":", b"\0")  # Every separator has one.
_SCHEME = rb"(?:(?:bearer|basic|token) )?"
_VALUE = rb"(?(quote)[^\0\r\n\"'\\]|[^\s\0\"'`\\&;,<>()\[\]{}\x1b]){3,4096}|(?<=\0)[^\0]"
_ASSIGNMENT = rb"\w{0,30}(?P<separator>%s)(?P<quote>\\*[\"'])?(?P<scheme>%s)(?P<value>%s)" % (
    _SEPARATOR,
    _SCHEME,
    _VALUE,
)
_NOT_A_COUNT = rb"(?!s?[=: ]+[\d.,]{1,11}(?![^\s,]))"  # Training logs have a count of tokens on every line.
# Programs that take a password with a flag whose name does not say so.
_PASSWORD_FLAGS = {
    b"curl": rb"(?:-u|--user|--proxy-user)[ \0=]?[\"']?[^\s\0:]*:",
    b"mysql": rb"-p[\"']?",
    b"sshpass": rb"-p[ \0]?[\"']?",
    b"login": rb"-p[ \0][\"']?",
    b"wandb": rb"login[ \0](?:--[\w=:/.-]+[ \0])*(?=\w{20})",
    b"redis-cli": rb"-a[ \0][\"']?",
}
# In a command: USER:PASSWORD before a host with no scheme, or after a flag. Not a digest or a version.
_LOGIN = (
    rb"(?<![\w/:.@-])(?!(?:npm|jsr|mailto|workspace):)[\w.-]{1,64}:([^\s\0/@:\"'\\]{3,200})"
    rb"@(?!sha256|v?\d+(?:\.\d+){0,2}(?![\d.]))\w"
    rb"|--(?:basic-|proxy-)?auth[ \0=][\"']?[\w.@-]{1,64}:([^\s\0\"'\\]{3,200})"
)
_KEY_HEADER = rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
_KEY_LINE = rb"(?<!\\)(?:[A-Za-z0-9+/]{20,}=*|[A-Za-z0-9+/]+=*(?=(?:[\r\n]|\\+[nr]){1,2}.{0,80}-----END| -----END))"
_STARTS = {word[:length] for word in (*_PREFIXES, *_KEYWORDS, b"api") for length in range(1, len(word) + 1)}
_UNFINISHED_VALUE = rb"%s(?:\\*[\"'][^\"']*|%s[^\s\"',;]*)" % (_SEPARATOR, _SCHEME)
_AFTER_KEYWORD = rb"\w{0,30}(?:\\*[\"']?[ \t]{0,8}|%s)" % _UNFINISHED_VALUE
_UNFINISHED = rb"(?:(?:%s)%s|://[^\s\"]*|:/?)\Z" % (b"|".join(_KEYWORDS), _AFTER_KEYWORD)


def normalize_name(name: str) -> str:
    """Return a name such as `--api-key` or `apiKey` as `API_KEY`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).strip("_").upper()


@lru_cache(maxsize=1024)
def classify_name(name: str) -> Literal["password", "credential", "maybe", "setting", "other"]:
    """Say what a variable, flag or field of this name holds. A `setting` is known to hold something else."""
    name = normalize_name(name)
    if re.search(r"WEBHOOK_UR[LI]$|SECRET_ID$|ACCESS_KEY_ID$", name):
        return "maybe"
    if re.search(f"(?:^|_){_SETTING}|{_NOT_SECRET}", name):
        return "setting"
    if re.search(_PASSWORD, name):
        return "password"
    if re.search(_CREDENTIAL, name):
        return "credential"
    return "maybe" if re.search(_MAYBE_SECRET, name) else "other"


def is_placeholder(key: str) -> bool:
    """Whether an API key is a dummy such as EMPTY or ollama. Replacing such a word would damage ordinary text."""
    return len(key) < (2 * MIN_SECRET_LENGTH if key.isalpha() else MIN_SECRET_LENGTH)


def is_dummy(value: str) -> bool:
    """Whether a value only stands in for a secret, as `${TOKEN}`, `<your key>` and `changeme` do."""
    return bool(re.fullmatch(_DUMMY, value))


def looks_random(value: str) -> bool:
    """Whether a value has a long run of letters and digits, or is a UUID. A model's or a branch's name is neither."""
    runs = re.findall(r"[A-Za-z0-9+]{16,}", value)
    return (
        any(not run.isalpha() and not run.isdigit() for run in runs)
        or bool(re.fullmatch(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", value))
        or looks_generated(value)
    )


def looks_generated(value: str) -> bool:
    """Whether a value mixes both letter cases and digits as densely as only a random generator does."""
    if not re.fullmatch(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9+/_-]{24,}=*", value):
        return False
    if _share(r"[A-Z][a-z]{2,}", value) > 0.6:
        return False
    kinds = [(char.isdigit(), char.isupper()) for char in value if char.isalnum()]
    return sum(one != other for one, other in pairwise(kinds)) > 0.5 * len(value) > 4 * len(re.findall("[/_-]", value))


def _share(pattern: str, value: str) -> float:
    return sum(map(len, re.findall(pattern, value))) / max(len(value), 1)


def find_shapes(data: bytes, *, is_command: bool = False) -> Iterator[Span]:
    """Yield what looks like a secret in any text. In a command, NUL or a space separates the arguments."""
    yield from _find_assignments(data, is_command)
    if any(mark in data for mark in _TOKEN_MARKS) and b"x" * 10 in data.translate(_ALPHANUMERIC_AS_X):
        for match in re.finditer(_TOKEN, data):
            start, token = match.start(), match[0].decode()
            is_words = re.fullmatch(r"[A-Za-z]{2,6}(?:[-_](?:[a-z]{1,15}\d?|\d{1,4}))+|.*[xX]{8}.*", token)
            if not is_words and re.search(_WORD_START, data[max(start - 16, 0) : start]):
                yield Span(start, match.end(), "TOKEN", start)
    for match in re.finditer(_IN_URL, data) if b"://" in data else ():
        start, end = match.span(match.lastindex or 0)
        if not is_dummy(data[start:end].decode("latin-1")):
            yield Span(start, end, "PASSWORD", match.start())
    for match in re.finditer(_KEY_HEADER, data) if b"PRIVATE KEY" in data else ():
        yield from _find_key_lines(data, match)
    for match in re.finditer(_LOGIN, data) if is_command and (b"@" in data or b"auth" in data) else ():
        start, end = match.span(match.lastindex or 0)
        if not is_dummy(data[start:end].decode("latin-1")):
            yield Span(start, end, "PASSWORD", match.start())
    for program, flag in _PASSWORD_FLAGS.items() if is_command else ():
        pattern = rb"%s[^\n;|&]{0,1000}?[ \0]%s([^\s\0\"'\\$][^\s\0\"'\\]*)" % (program, flag)
        for match in re.finditer(pattern, data) if program in data else ():
            yield Span(*match.span(1), "PASSWORD", match.start())


def _find_assignments(data: bytes, is_command: bool) -> Iterator[Span]:
    """Yield the values that follow a secret's name, as in `TOKEN=...`, `--password ...` and `"apiKey": "..."`."""
    if not any(mark in data for mark in _SEPARATOR_MARKS):
        return  # A bare name, of which a policy has many. Each keyword's pattern is slow to compile.
    lowered = data.lower()
    for keyword in _KEYWORDS:
        for match in (
            re.finditer(keyword + _NOT_A_COUNT * (keyword == b"token") + _ASSIGNMENT, lowered)
            if keyword in lowered
            else ()
        ):
            start, end = match.span("value")
            value = data[start:end].decode("latin-1").rstrip(".: ")
            if not is_command and is_placeholder(value) and match["separator"] != b"=":
                continue
            context = _word_start(data, match.start(), 64)
            if is_command and context and data[context - 1] == 0 and not (match["scheme"] or match["quote"]):
                # The name begins an argument, so the value ends with one, unless that is a shell script.
                argument = data[start : start + MAX_SECRET_BYTES].partition(b"\0")[0].decode("latin-1")
                value = argument if match["separator"] == b"\0" or not re.search(r"\s", argument) else value
            name = data[context : match.start("separator")].decode()
            if _is_secret_assignment(name, value, match, is_command):
                yield Span(start, start + len(value), normalize_name(name), context)


def _is_secret_assignment(name: str, value: str, match: re.Match[bytes], is_command: bool) -> bool:
    """Prose and code also have such names, so the less a text is like a setting, the more random its value must be."""
    kind = "maybe" if name.lower() in ("sig", "x-amz-signature") else classify_name(name)
    separator, is_flag = match["separator"], name.startswith("-")
    if kind in ("setting", "other") or is_dummy(value) or value.startswith(("-", "./", "../", "~/", "=")):
        return False
    if separator in (b" ", b"\0") and not is_flag:
        return name.lower() in ("bearer", "password") and looks_random(value)
    if b" " in separator and not (match["quote"] or match["scheme"] or is_flag) and _is_code(value):
        return False
    if value.startswith("/") or kind == "maybe":
        is_hash = name.lower() == "key" and re.fullmatch("[0-9a-f-]+", value) and not is_flag
        return looks_generated(value) or ("/" not in value and looks_random(value) and not is_hash)
    is_variable = separator == b"=" and name.isupper()
    if is_flag or is_variable or match["scheme"] or (is_command and separator == b"="):
        if value.isdigit() or len(value) < MIN_SECRET_LENGTH:
            return kind == "password" or len(value) > 2 * MIN_SECRET_LENGTH
        is_exact = is_variable or separator in (b"=", b"\0")
        return not is_placeholder(value) or (kind == "password" and is_command) or is_exact
    if " " in value or (not match["quote"] and _is_code(value)):
        return False
    is_mixed = bool(re.match(r"(?=.*\d)(?=.*[A-Za-z]).{7}", value))
    return looks_random(value) or (is_mixed and (kind == "password" or len(value) >= 16))


def _is_code(value: str) -> bool:
    """Whether a value is rather a name in a program, such as `Ed25519PrivateKey.generate`."""
    is_name = re.fullmatch(r"[A-Za-z_][\w.]*", value) and re.search(r"[_.]|[a-z][A-Z]", value)
    return bool(is_name) and _share(r"[A-Z]?[a-z]{3,}|[_.]", value) > 0.6 and not re.search(r"\d{6}|\d\Z", value)


def _word_start(data: bytes, end: int, max_length: int) -> int:
    before = data[max(end - max_length, 0) : end]
    start = end - len(before) + len(before.rstrip(_TOKEN_BYTES))
    return start + (0 < start < end and data[start - 1 : start] == b"\\")  # The letter of an escape such as \n.


def _find_key_lines(data: bytes, header: re.Match[bytes]) -> Iterator[Span]:
    end = header.end()
    footer = data.find(b"-----END", end, end + MAX_SECRET_BYTES)
    limit = end + MAX_SECRET_BYTES if footer < 0 else footer + len(b"-----END")
    for line in re.compile(_KEY_LINE).finditer(data, end, limit):
        if line.start() - end > MAX_KEY_GAP_BYTES:
            return
        end = line.end()
        yield Span(line.start(), end, "PRIVATE_KEY", header.start())


def find_unfinished(data: bytes) -> int:
    """Return where an ending begins that more data could make into a secret, or the length of `data`."""
    first = max(len(data) - MAX_SECRET_BYTES, 0)
    if (begin := data.rfind(b"-----BEGIN", first)) >= 0 and data.find(b"-----END", begin) < 0:
        header = re.compile(_KEY_HEADER).match(data, begin)
        ends = [header.end(), *(line.end for line in _find_key_lines(data, header))] if header else []
        if (len(data) - ends[-1] <= MAX_KEY_GAP_BYTES + 20) if ends else (b"\n" not in data[begin:]):
            return begin
    first = max(first, data.rfind(b"\n", first) + 1, data.rfind(b"\r", first) + 1)
    if first == len(data):
        return first
    cut, word = len(data), _word_start(data, len(data), len(data) - first)
    last = data[word:]
    if last in _STARTS or re.search(rb"[A-Z_-]", last) or any(prefix in last for prefix in _PREFIXES):
        cut = word
    first = max(first, len(data) - 4096)
    if match := re.search(_UNFINISHED, data[first:].lower()):
        cut = min(cut, _word_start(data, first + match.start(), 64))
    return cut
