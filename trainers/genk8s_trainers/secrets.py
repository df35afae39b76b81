"""What counts as a secret, and `mask`, the one function that takes secrets out of whatever is shown or stored."""

import base64
import functools
import html
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
FROM_SECRET = "GENK8S_SECRET_"
"""A pod gets each key of a Secret again under this prefix, as nothing else tells it where a variable is from."""

_CREDENTIAL = (
    r"passw(?:or)?d|passphrase|secret|credentials?|authorization|client-key-data"
    r"|(?:api|access|account|license|private|secret|wandb)[-_]?key"
    r"|(?:access|api|auth|bearer|github|gitlab|hf|hub|refresh|security|session)[-_]?token"
)
_ASSIGNED = r"""\\?["']?[ \t]{0,4}[:=][ \t]{0,4}\\?["']?"""
_WORD = r"[\w+/=.~%!@#^-]"

# The job chart gets these through charts/generate.py, so they keep to what both Python and Go's RE2 understand.
RULES = {
    "name": (
        rf"(?i)(?:{_CREDENTIAL}|token|cookies?|dsn|webhook|conn(?:ection)?_?str(?:ing)?)(?:$|[^a-z])"
        r"|(?:^|[^a-z])(?:o?auth|bearer|creds?|jwt|keys?|pass|pat|pw|sas|secrets)(?:$|[^a-z])|[^a-z]pwd$|[a-z]{3}key$"
    ),
    # These say where a secret is or how it is used, or mean another kind of key or token.
    "harmlessName": (
        r"(?i)(?:^|[^a-z])(?:backend|dir|enabled|endpoint|file|folder|helper|host|length|method|mode|name|path|port"
        r"|prefix|provider|size|sock|timeout|ttl|type|user|username|(?:auth|token)_ur[il]|token_ids?"
        r"|(?:cache|config|hash|image|label|object|partition|primary|public|s3_object|sort|text)_keys?(?:_\d+)?"
        r"|(?:bos|cls|eos|mask|max|pad|sep|unk)_token)$"
    ),
    # These are switches, small numbers, paths and a tokenizer's <special> tokens.
    "harmlessValue": (
        r"^(?:(?i:|true|false|yes|no|on|off|none|null|auto)|\d{1,3}|<[\w|/]{1,20}>|\[[A-Z]{1,12}\]"
        r"|~|\.\.?|/[a-z]+|(?:~|\.\.?|/[a-z][-a-z0-9_.]+|/Users|/Volumes)/[^\n]*|[\w./-]+\.(?:json|pem|txt|ya?ml))$"
    ),
    "reference": r"\$\(\w+\)",
    "opaqueValue": r"^[\w+/=.:~-]{20,}$",
    "run": r"[A-Za-z0-9]{16,}",
    "word": r"[A-Z]?[a-z]{3,}|[A-Z][aeiou][a-z]",
}
_KEY_BEGINS = r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_TOKEN = (
    r"\b((?:hf|api_org)_[A-Za-z0-9]{30,}|gh[oprsu]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{30,}|xox[abeprs]-[\w-]{20,}|wandb_v1_\w{30,}"
    r"|sk-(?:(?:ant|proj|svcacct)-[\w-]{20,}|[A-Za-z0-9]{20,})|[rs]k_live_\w{20,}|(?:nvapi-|dckr_pat_)[\w-]{24,}"
    r"|pypi-Ag[\w-]{30,}|npm_[A-Za-z0-9]{30,}|eyJ[\w-]{8,512}\.eyJ[\w-]{8,}\.[\w-]{8,}"
    r"|hooks\.slack\.com/services/[\w/]{20,})"
)
# The first group of each pattern is the secret. None matches a double quote or a backslash, so masked JSON stays valid.
SHAPES = [
    # A password may hold "@" or "/", but digits and then "/" are a port.
    r"""://[^\s/:"\\\[]{0,256}:([^\s/"\\]{1,999}|\d{0,99}[^\d\s/"\\@][^\s"\\@]{0,256}|/[^\s"\\@]{1,256})@""",
    r"https?://([\w%.~-]{20,})@",
    r"(?i)[?&;](?:[\w-]{0,20}(?:signature|credential|password|secret|[-_]token|api[-_]?key)|token|sig|auth|pwd)="
    rf"({_WORD}+)",
    r"[?&]key=([\w-]{20,})",
    # PostgreSQL's connection strings, and a flag of a command line, which may be printed as a list.
    rf"\b(?:host|port|user|dbname)=[\w.-]{{1,99}} password=({_WORD}+)",
    rf"""(?i)(?:^|[\s'"])--(?:[a-z-]{{0,20}}(?:passw(?:or)?d|(?:api|hf|hub|auth|access|wandb)[-_](?:key|token))|token)"""
    rf"""(?:[ =]|\\?['"], ?\\?['"])([\w+/~%!@#^]{_WORD}{{5,}})""",
    rf"(?i)(?:authorization{_ASSIGNED}(?:basic|bearer|token) )({_WORD}{{6,}})",
    r"\bBearer ([\w+/=.~-]{20,})",
    # Without a digit it is more likely code, as in `login(password=password)`.
    rf"(?i)(?:(?:{_CREDENTIAL}){_ASSIGNED}|\btoken=['\x22]?)"
    rf"([a-z]{_WORD}{{4,256}}\d{_WORD}*|(?:[a-z]{_WORD}{{0,3}})?\d{_WORD}{{0,256}}[a-z]{_WORD}{{3,}})",
    _TOKEN,
    rf"{_KEY_BEGINS}()",
]

_RULES = {name: re.compile(pattern, re.ASCII) for name, pattern in RULES.items()}
_SHAPES = [re.compile(pattern, re.ASCII) for pattern in SHAPES]
*_CONTEXTS, _ASSIGNMENT, _TOKENS, _KEY = _SHAPES
_MAYBE_ASSIGNMENT = re.compile(
    rf"(?:word|wd|phrase|secret|credentials?|ization|key|data|token){_ASSIGNED}\S{{0,261}}\d"
)
_BREAK = r"(?:\s|\\+[nr])"
_KEY_BLOCK = re.compile(
    rf"({_KEY_BEGINS})(?:(?:[\w\s+/=:,]|\\+[nr]|-(?!-)){{1,20000}}+(?=-----END)"
    rf"|(?:{_BREAK}{{0,99}}[A-Za-z0-9+/=]{{16,}})+)"
)
_KEY_LINE = re.compile(r"""(?<![^\s"'])[A-Za-z0-9+/=]{16,}|^(?:[\d:]{8} )?\s*[A-Za-z0-9+/=]+$|(?<!\S)\S+=$""")
_SETTING = re.compile(rf"(?i)(?:{_CREDENTIAL}|cookie|dsn|(?:^|\.)token)$")
_COMMON = re.compile(
    r"(?i)default|disabled|enabled|genk8s|latest|offline|online|password|required|secret|\d{0,7}|.{0,5}"
)
_PUBLIC = re.compile(r"AWS_(DEFAULT_)?REGION|AWS_ENDPOINT_URL\w*")


def mask(text: str) -> str:
    """Replace the secrets in this process's environment, and anything that looks like a secret, with `MASK`."""
    if "PRIVATE KEY" in text:
        text = _KEY_BLOCK.sub(rf"\1{MASK}", text)
    # All are found before any is replaced, as one may overlap another.
    spans = [found.span(1) for found in (*_by_context(text), *_TOKENS.finditer(text))]
    # Decoding the environment for each line would take longer than all the rest.
    for form, pattern in _known(tuple(os.environ._data.items())):  # type: ignore[attr-defined]
        if form in text:
            spans += [found.span() for found in pattern.finditer(text)]
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def mask_values(value: Any, key: str = "") -> Any:
    """`mask` for the text in settings or a record, before it is escaped for JSON or HTML."""
    if isinstance(value, str):
        return MASK if _is_credential_setting(key, value) else mask(value)
    if isinstance(value, Mapping):
        return {name: mask_values(item, str(name)) for name, item in value.items()}
    return [mask_values(item, key) for item in value] if isinstance(value, list | tuple) else value


class LineMasker:
    """`mask` for one source's lines in their order. A line of a private key is known only by the lines before it."""

    def __init__(self) -> None:
        self._is_in_key = False

    def __call__(self, text: str) -> str:
        if not self._is_in_key and "PRIVATE KEY" not in text:
            return mask(text)
        return mask("\n".join(map(self._without_key, text.split("\n"))))

    def _without_key(self, line: str) -> str:
        if _KEY.search(line):
            self._is_in_key = "-----END" not in line
        elif self._is_in_key and line.strip() and not re.search("Proc-Type:|DEK-Info:", line):
            line, count = _KEY_LINE.subn(MASK, line.rstrip())
            self._is_in_key = count > 0 and "-----END" not in line
        return line


def holds_secret(text: str) -> bool:
    """Whether text that is to be stored as it is has a secret in it. Kubernetes fills in a $(NAME) later."""
    text = _RULES["reference"].sub(" ", text)
    return any(shape.search(text) for shape in _SHAPES) or any(value in text for value in _own_credentials())


def is_secret_variable(name: str, value: str) -> bool:
    return _is_named_secret(name, value) or _looks_random(value) or holds_secret(value)


def is_secret_setting(key: str, value: str) -> bool:
    return _is_credential_setting(key, value) or holds_secret(value)


def has_private_key(text: str) -> bool:
    return _KEY.search(text) is not None


def line_of_secret(text: str) -> int | None:
    """Where a file holds what is surely a secret. Code that only handles secrets, and placeholders, do not count."""
    places = [text.find(value) for value in _own_credentials() if value in text]
    places += [found.start() for found in _TOKENS.finditer(text) if "EXAMPLE" not in found[0]]
    places += [found.start() for found in re.finditer(rf"{_KEY_BEGINS}[^-]{{0,40}}[A-Za-z0-9+/]{{40}}", text)]
    places += [found.start() for found in _by_context(text) if _is_literal(found[1], text[found.start(1) - 1])]
    return text.count("\n", 0, min(places)) + 1 if places else None


def _by_context(text: str) -> Iterator[re.Match[str]]:
    """Find the secrets that are recognised by the text before them, such as `password=` or `Bearer`."""
    for shape in _CONTEXTS:
        yield from shape.finditer(text)
    # This pre-check is ten times faster than the full pattern.
    if _MAYBE_ASSIGNMENT.search(text.lower()):
        yield from _ASSIGNMENT.finditer(text)


def _is_literal(value: str, before: str) -> bool:
    """Whether what stands in a secret's place in a file is one, and not a placeholder or a variable's name."""
    if len(value) < 8 or not re.search(r"\d", value) or re.search(r"[{$<*]|^%|EXAMPLE", value):
        return False
    if before not in "\"':" and re.fullmatch(r"[\w.]+", value):
        return _looks_random(value) or bool(re.fullmatch("[0-9a-f]{20,}", value))
    return not re.fullmatch(r"[a-z_.]+_\d{1,3}|[A-Z_]+\d?|[A-Z][A-Z0-9]*_[A-Z0-9_]*", value)


def _is_named_secret(name: str, value: str) -> bool:
    if _RULES["harmlessName"].search(name) or _RULES["harmlessValue"].search(value):
        return False
    return bool(_RULES["name"].search(name)) and not _RULES["reference"].search(value)


def _is_credential_setting(key: str, value: str) -> bool:
    """Whether a setting is a credential.

    This is stricter than for variables, as in a model's settings `key` usually means a dictionary key and `token` a
    vocabulary token.
    """
    if not _is_named_secret(key, value):
        return False
    is_token = key.lower().endswith("token") and not re.fullmatch(r"[A-Za-z_]{0,15}|.{0,7}|<.*>", value)
    return is_token or bool(_SETTING.search(key)) or _looks_random(value)


def _looks_random(value: str) -> bool:
    """Whether the value has a long mixed-case run of which over a third is not words. Hashes and ids have none."""
    if not _RULES["opaqueValue"].search(value) or _RULES["harmlessValue"].search(value):
        return False
    runs = (run for run in _RULES["run"].findall(value) if run not in (run.lower(), run.upper()))
    return any(3 * len(_RULES["word"].sub("", run)) > len(run) for run in runs)


def _own_credentials() -> list[str]:
    """The credentials in the environment that are too unusual to appear in other text by chance."""
    values = (value.strip() for name, value in os.environ.items() if _is_own_credential(name, value))
    return [value for value in values if len(value) >= (16 if value.isalpha() or value.isdecimal() else 8)]


@functools.lru_cache(1024)
def _is_own_credential(name: str, value: str) -> bool:
    return not _is_id(name) and _is_named_secret(name.removeprefix(FROM_SECRET), value)


def _is_id(name: str) -> bool:
    """Whether the variable is an access key's id. That may be a plain user name, which also appears in paths."""
    return name.upper().endswith("KEY_ID")


@functools.lru_cache(1)
def _known(environment: tuple[tuple[bytes, bytes], ...]) -> list[tuple[str, re.Pattern[str]]]:
    """Each form in which a secret of the environment may be printed, and the pattern that finds it."""
    secrets = {part for variable in environment for part in _secret_parts(*map(os.fsdecode, variable))}
    forms = {form for secret in secrets if not _COMMON.fullmatch(secret) for form in _forms(secret)}
    return [(form, re.compile(_pattern(form))) for form in forms]


def _pattern(form: str) -> str:
    # A short value, a word or a number may by chance be part of a hash or of a longer one.
    if len(form) < 8 or (len(form) < 16 and (form.isalpha() or form.isdecimal())):
        return rf"(?<![A-Za-z0-9])(?<!\d\.){re.escape(form)}(?![A-Za-z0-9]|\.\d)"
    return re.escape(form)


def _secret_parts(name: str, value: str) -> Iterator[str]:
    # A library that has parsed a URL prints the password by itself.
    for found in _by_context(value):
        yield from (found[1], unquote(found[1]))
    plain_name = name.removeprefix(FROM_SECRET)
    if _is_id(name) and len(value) < 12:
        return
    is_from_secret = plain_name != name and not (_PUBLIC.fullmatch(plain_name) or _RULES["harmlessValue"].search(value))
    if is_from_secret or _is_named_secret(plain_name, value) or _looks_random(value) or _KEY.search(value):
        lines = [value, *value.splitlines(), *re.split(r"\\n", value)]
        yield from (line.strip() for line in lines if not re.fullmatch(r"\s*-----[A-Z0-9 ]+-----\s*", line))
        # It may be a list, a JSON document, USER:PASSWORD or a header.
        for piece in re.split(r"""\\n|[\s,;:="']""", value):
            if (len(piece) >= 8 and re.search(r"\d", piece) and re.search("[A-Za-z]", piece)) or _looks_random(piece):
                yield piece


def _forms(secret: str) -> set[str]:
    raw = os.fsencode(secret)
    escaped = {secret, repr(secret)[1:-1], repr(f'{secret}"')[1:-2], repr(raw)[2:-1]}
    escaped |= {json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in escaped for is_ascii in (True, False)}
    encoded = {quote(raw), quote(raw, safe=""), quote_plus(raw), html.escape(secret), base64.b64encode(raw).decode()}
    return escaped | encoded
