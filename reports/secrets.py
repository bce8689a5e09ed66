"""Finds passwords, tokens and keys, and replaces them by *** in everything that the suite prints or writes.

A secret is recognised by its name, by its place in a URL, or by its format. Jobs always get the real values, so a
mistake here can never change a job.
"""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import TypeVar
from urllib.parse import quote, unquote

from pydantic import BaseModel

from trainconform.reports.base import plain

Stored = TypeVar("Stored", bound=BaseModel)
HIDDEN = "***"

# A name is read as its words, so that `--db-password`, `DB_PASSWORD` and `dbPassword` are alike.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|webhook|\b(auth|authorization|bearer|cookies?|creds|dsn|sig|signature)\b"
    r"|\w (pass|pwd|pw)$|(api|access|private|license|hf|hub|wandb|swanlab|github|bot) ?(keys?|token)\b"
)
# These name a column, a special token or where a secret is kept, as in `prompt_key`, `eos_token` and `auth_file`.
_HARMLESS_NAME = re.compile(
    r"\b(file|path|dir|sock|type|mode|method|env)$|\b(prompt|input|output|label|reward|answer|metadata|tools?|images?"
    r"|videos?|text|messages?|fn|sort|group|eos|bos|pad|unk|sep|mask|stop|start|end|per) (key|token)$"
)
# Switches and placeholders are no secrets, whatever they are called.
_NO_VALUE = re.compile(r"(?i:true|false|none|null|yes|off)|\*+|⟨.*⟩|<[^<>]*>|\$?\{.*\}|\$\(.*|\$[A-Z_][A-Z0-9_]*")
# The least length of a secret whose name clearly says so, and of one whose name only might, such as `key`.
_SHORTEST_NAMED, _SHORTEST_DOUBTFUL = 3, 8

_KNOWN_FORMATS = re.compile(
    r"\b(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_)(?=[\w-]{0,60}[A-Za-z0-9]{16})[\w-]+"
    r"|\bA[KS]IA[0-9A-Z]{16}|\bAIza[\w-]{30,}|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|(?<=\bBearer )[\w.~+/=-]{8,}"
)
# Words of three letters or more, one of them long, between capitals and digits, as in `SD3Transformer2DModel`.
_NAME_OF_A_CLASS = re.compile(r"(?=.*[a-z]{5})(?:[A-Z][a-z]{2,}|[A-Z0-9])+")
_URL = re.compile(r"""\b[a-z][a-z0-9+.-]{1,30}://(?:([^\s/'"]*)@)?([^\s/?#'"]*)([^\s?#'"]*)([^\s'"]*)""")
_QUOTED = re.compile(r"""(?<!\\)(\\?["'])((?:(?!\1).){1,4000})\1""")
# `name = "value"`, `"name": "value"`, `env["NAME"] = "value"`, `name: str = "value"` and `get("NAME", "value")`.
_GIVEN_IN_QUOTES = re.compile(
    r"""(?<![\w.-])([\w.-]{1,100})(?:\\?["']\]?\s*[:=]|(?::\s*[\w |]{1,20})?\s*=|:|["'],(?:[^()]{0,80}default=)?)"""
    r"""\s*[bfr]?(?=(\\?["'])((?:(?!\2).){1,4000})\2)"""
)
# `API_KEY = args.key or "value"` and `API_KEYS = ["one", "other"]`. A call or a lookup may name a secret instead.
_ASSIGNED = re.compile(r"""(?m)^[ \t]*([\w.]{1,100})[ \t]*=[ \t]*(?:[^\n]{0,200}\b(?:or|else) |[\[(])(.{1,4000})""")
# `--flag value` within a text, which may also be a sentence about that flag.
_GIVEN_AFTER_A_FLAG = re.compile(r"""(?<![\w-])(--[\w.-]{1,100}) +([^\s'"-][^\s'"]{0,4000})""")
_A_WORD_OR_A_NAME = re.compile(r"[a-z_.]+[.,:;)]*|[A-Z]+")
# `NAME=value` as a word of a shell or a query, and `name: value` as in YAML.
_GIVEN_BARE = re.compile(r"""(?<![\w.-])([\w.-]{1,100})=([^\s&;,'"()\[\]{}]{1,500})(?![^\s&;,'")\]}])([,)]?)""")
_GIVEN_IN_YAML = re.compile(
    r"""(?m)(?:^[ \t-]*|[{,] ?)([\w.-]{1,100}): *([^\s,'"#(){}\[\]]+)(?= *(?:$|[#,}]))""",
)


def _looks_random(text: str) -> bool:
    """Returns whether the text has 20 letters and digits in a row that switch between the two at least 4 times."""
    runs = re.findall(r"[A-Za-z0-9]{20,}", text)
    return any(sum(left.isdigit() != right.isdigit() for left, right in pairwise(run)) >= 4 for run in runs)


def _is_named_a_secret(name: str, value: str, *, may_be_code: bool = False) -> bool:
    """Returns whether a value is a secret, judging by the name of the option or variable that holds it."""
    # The last part of a dotted name decides, unless it says nothing, as in `webhook.url`.
    last = re.sub(r"\.(url|value)$", "", name).rpartition(".")[2]
    words = " ".join(_WORD.findall(last)).lower()
    if _NO_VALUE.fullmatch(value) or _HARMLESS_NAME.search(words):
        return False
    if _SECRET_NAME.search(words):
        return len(value) >= _SHORTEST_NAMED
    if re.search(r"(key|token)$", words):
        # Code is full of keys of dictionaries, as in `key="advantages"`.
        return len(value) >= _SHORTEST_DOUBTFUL and not (may_be_code and re.fullmatch(r"[a-z_./]+", value))
    return bool(re.search(r"key|token", words)) and _looks_random(value)


def _in_urls(text: str) -> Iterator[str]:
    for login, host, path, query in _URL.findall(text):
        user, colon, password = login.partition(":")
        if colon or len(user) >= _SHORTEST_DOUBTFUL:
            yield password or user
        # Whoever knows a webhook's path can post to it.
        if "hook" in (host + path).lower():
            yield from (part for part in (path[1:], *path.split("/")[-1:]) if len(part) >= _SHORTEST_DOUBTFUL)
        pairs = (part.partition("=") for part in re.split(r"[?&#]", query))
        yield from (value for name, _, value in pairs if _is_named_a_secret(name, value))
        yield from filter(_looks_random, re.split(r"[/?&=#]", path + query))


def _in_text(text: str) -> Iterator[str]:
    yield from _KNOWN_FORMATS.findall(text)
    yield from _in_urls(text)
    for _, value in _QUOTED.findall(text):
        if _looks_random(value) and not (re.search(r"[\s/]", value) or _NAME_OF_A_CLASS.fullmatch(value)):
            yield value
    yield from (value for name, value in _assignments_in(text) if _is_named_a_secret(name, value, may_be_code=True))


def _assignments_in(text: str) -> Iterator[tuple[str, str]]:
    """Yields each (name, value) that a text assigns, unless the value looks like a variable or an ordinary word."""
    yield from ((name, value) for name, _, value in _GIVEN_IN_QUOTES.findall(text))
    yield from ((name, value) for name, rest in _ASSIGNED.findall(text) for _, value in _QUOTED.findall(rest))
    for flag, value in _GIVEN_AFTER_A_FLAG.findall(text):
        if not _A_WORD_OR_A_NAME.fullmatch(value):
            yield flag, value
    for name, value, ends_an_argument in _GIVEN_BARE.findall(text):
        if not (ends_an_argument and _A_WORD_OR_A_NAME.fullmatch(value)):
            yield name, value
    # In Python, `api_key: str` is an annotation.
    yield from ((name, value) for name, value in _GIVEN_IN_YAML.findall(text) if value not in ("str", "bool", "int"))


def secrets_in(value: object, name: str = "") -> set[str]:
    """Returns the secrets in a text, or in nested options and settings. `name` is the key that holds the value."""
    if isinstance(value, Mapping):
        return set().union(*(secrets_in(inner, str(key)) | secrets_in(key) for key, inner in value.items()))
    if isinstance(value, list | tuple):
        return set().union(*(secrets_in(inner, name) for inner in value))
    text = str(value)
    by_name = {text} if _is_named_a_secret(name, text) else set()
    return {secret for secret in by_name.union(_in_text(text)) if not _NO_VALUE.fullmatch(secret)}


def secrets_in_words(words: Iterable[str]) -> set[str]:
    """Returns the secrets in a command line, where a value is named as in `--flag value` or `name=value`."""
    secrets: set[str] = set()
    for previous, word in pairwise(["", *words]):
        secrets |= secrets_in(word)
        if previous.startswith("-") and "=" not in previous and not word.startswith("--"):
            secrets |= secrets_in(word, previous)
        name, equals, value = word.partition("=")
        if equals:
            secrets |= secrets_in(value, name)
    return secrets


def _spellings(secret: str) -> set[str]:
    """Returns the forms in which an error message may echo a secret: escaped for Python, JSON, a shell or a URL."""
    quoted = repr(secret)[1:-1], json.dumps(secret)[1:-1], shlex.quote(f" {secret}")[2:-1]
    return {secret, *map(plain, (secret, *quoted)), quote(secret, safe="", errors="replace"), unquote(secret)} - {""}


def _hider(secrets: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that hides every spelling of these secrets in a text."""
    spellings = sorted({spelling for secret in secrets for spelling in _spellings(secret)}, key=len, reverse=True)
    # A short secret is hidden only where it stands alone, since it may be a part of an ordinary word.
    patterns = [
        re.escape(spelling) if len(spelling) >= _SHORTEST_DOUBTFUL else rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])"
        for spelling in spellings
    ]
    return partial(re.compile("|".join(patterns)).sub, HIDDEN) if patterns else str


def hidden(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides these secrets in a text, along with any that can be recognised in the text itself."""
    return _hider({*secrets, *secrets_in(text)})(text)


def _texts_in(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for inner in data.items() if isinstance(data, Mapping) else data:
            yield from _texts_in(inner)


def without_secrets(record: Stored, secrets: Iterable[str] = ()) -> Stored:
    """Copies a report, or a part of one, without secrets. One that is recognised in any text is hidden in all."""
    data = record.model_dump()
    all_secrets = set(secrets).union(*map(secrets_in, set(_texts_in(data))))
    return record.model_validate(data, context=_hider(all_secrets))
