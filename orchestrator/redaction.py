"""Keeps secrets out of all that we store or show. docs/safety.md says what counts as one.

A secret is known by the name that it comes under, or by its shape. Once known, it is hidden wherever it turns
up, as `<hidden:NAME>`.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any, TypeVar
from urllib.parse import unquote

T = TypeVar("T")

_ALWAYS = {"secret", "password", "passwd", "passphrase", "apikey", "credential", "credentials"}
_MAYBE = {"token", "key", "auth", "authorization", "pass", "pat", "cookie", "dsn", "webhook"}
_OWNERS = {"api", "access", "private", "license", "auth", "account", "session", "db", "hub", "hf", "wandb"}
_ABOUT_A_SECRET = {"file", "path", "dir", "name", "type", "env", "length", "id"}
_NAMES_OF_DIGESTS = {"revision", "commit", "sha", "hash", "checksum", "md5", "sha256", "id", "name", "resume"}
_SHORTEST, _SHORTEST_IN_THE_ENVIRONMENT, _SHORTEST_KEY, _SHORTEST_UNNAMED = 4, 6, 8, 24

_NO_SECRET = re.compile(r"(?i)true|false|none|null|auto|--.*|[<\[].*[>\]]|(~|\.{0,2})/.*|\d{1,5}(\.\d*)?")
_PLAIN_WORDS = re.compile(r"([a-z]{1,15}\d?|\d{1,3})([_./-]([a-z]{1,15}\d?|\d{1,3}))*")
_RANDOM = re.compile(r"(?=(.*?[A-Za-z]\d){4})[A-Za-z0-9+=]+([_-][A-Za-z0-9+=]+){0,2}")
_SHAPES = re.compile(
    r"://[^/\s:@]*:(?P<PASSWORD>[^\s/]+)@|(?:https?)://(?P<USER>[^/\s:@]{16,})@"
    r"|[?&](?:sig|X-Amz-Signature|X-Goog-Signature|Signature)=(?P<SIGNATURE>[^&\s'\"]+)"
    r"|\b(?:Bearer|Basic) (?P<BEARER>(?=\S*[\dA-Z=])[\w.~+/=-]{8,})"
    r"|\b(?P<TOKEN>hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|wandb_v1_|xox[abp]-|sk-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
)
_NAMED = re.compile(
    r"(?<![\w.-])(?=(?P<name>[\w.-]{3,80}+)['\"]?(?:\s?(?P<sign>[=:])\s?|(?P<flag>\s|['\"], ))"
    r"(?:(?P<quote>['\"])(?P<quoted>.+?)(?P=quote)|(?!Bearer |Basic )(?P<bare>[^\s'\",;&)\]}]+)))"
)
_MAY_NAME_ONE = re.compile(r"(?i)secret|pass|key|credential|token|auth|pat\b|cookie|dsn|webhook")
_HIDDEN = re.compile(r"<hidden:(\w+)>")

_known: dict[str, str] = {}  # each secret, with its name


class NotRevealed(Exception):
    def __str__(self) -> str:
        return f"The sweep was given a secret, which was not stored. Set {self.args[0]} to it, and try again."


def learn(given: Any = ()) -> None:
    """Notes the secrets in the environment, and in `given`: a command line, a config or a spec."""
    for name, value in list(os.environ.items()):
        for found in _in_a_variable(name, value):
            _note(*found)
    for found in _in_data("", given):
        _note(*found)


def is_mentioned_in(text: str) -> bool:
    return any(secret in text for secret in _known)


def hidden(value: T) -> T:
    """The same text, container or dataclass, without the secrets that are known or that it shows."""
    learn()
    return _mapped(_hidden_text, value)


def revealed(value: T) -> T:
    """Puts back what was hidden, from what is known or from the variable of its name. Raises NotRevealed."""

    def secret_of(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        secret = next((known for known in _known if _known[known] == name), os.environ.get(name))
        if secret is None:
            raise NotRevealed(name)
        _note(name, secret)
        return secret

    learn()
    return _mapped(lambda text: _HIDDEN.sub(secret_of, text), value)


def is_a_secrets_name(name: str) -> bool:
    *earlier, last = _words(name)
    if last in _ABOUT_A_SECRET:
        return False
    says_whose = last in _MAYBE and (earlier[-1] in _OWNERS if earlier else last != "key")
    return says_whose or not _ALWAYS.isdisjoint([*earlier, last])


def _is_secret(name: str, value: str) -> bool:
    if len(value) < _SHORTEST or _NO_SECRET.fullmatch(value):
        return False
    # The value tells a `text_key` or a `pool_token` from an `openai_key` or a `comet_token`.
    may_be_one = _words(name)[-1] in _MAYBE and len(value) >= _SHORTEST_KEY
    return is_a_secrets_name(name) or (may_be_one and not _PLAIN_WORDS.fullmatch(value))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name)] or [""]


def _variable(name: str) -> str:
    """`model.hub_token` and `--hub-token` are both HUB_TOKEN."""
    return "_".join(_words(name.rpartition(".")[2])).upper() or "SECRET"


def _note(name: str, secret: str) -> None:
    stem, taken = _variable(name), set(_known.values())
    names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
    for form in (secret, unquote(secret)):
        if form not in _known and not _HIDDEN.search(form):
            _known[form] = next(free for free in names if free not in taken)


@lru_cache(maxsize=1024)
def _in_a_variable(name: str, value: str) -> list[tuple[str, str]]:
    found = [(name, value)] if _is_secret(name, value) else _in_text(value)
    return [(name, secret) for _, secret in found if len(secret) >= _SHORTEST_IN_THE_ENVIRONMENT]


def _in_data(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield from [(name, value)] if _is_secret(name, value) else _in_text(value)
    elif isinstance(value, dict) or dataclasses.is_dataclass(value):
        for key, item in (value if isinstance(value, dict) else vars(value)).items():
            if item:
                yield from _in_data(str(key), item)
    elif isinstance(value, list | tuple):
        for before, item in zip(["", *value], value, strict=False):
            if isinstance(item, str):
                yield from _in_a_word(before if str(before).startswith("-") else name, item)
            else:
                yield from _in_data(name, item)


def _in_a_word(flag: str, word: str) -> Iterator[tuple[str, str]]:
    """Of a command line, where a long random word is a secret under any flag but a digest's."""
    if assignment := re.fullmatch(r"([-+\w.]+)=(.+)", word, re.DOTALL):
        yield from _in_a_word(*assignment.groups())
    if word.startswith("--"):
        return
    if (
        len(word) >= _SHORTEST_UNNAMED
        and _RANDOM.fullmatch(word)
        and _words(flag)[-1] not in _NAMES_OF_DIGESTS
    ):
        yield flag, word
    elif not assignment or is_a_secrets_name(flag):
        yield from _in_data(flag, word)


@lru_cache(maxsize=4096)
def _in_text(text: str) -> list[tuple[str, str]]:
    found = [(match.lastgroup or "", match[match.lastindex or 0]) for match in _SHAPES.finditer(text)]
    for match in _NAMED.finditer(text) if _MAY_NAME_ONE.search(text) else ():
        name, value = match["name"], match["quoted"] or match["bare"]
        is_prose = match["sign"] == ":" and match["bare"] and _PLAIN_WORDS.fullmatch(value)
        if (name.startswith("--") or not match["flag"]) and not is_prose and _is_secret(name, value):
            found.append((name, value))
    return [(name, secret) for name, secret in found if len(secret) >= _SHORTEST and "<hidden:" not in secret]


def _hidden_text(text: str) -> str:
    if len(text) < _SHORTEST:
        return text
    secrets = {secret: _variable(name) for name, secret in _in_text(text)} | _known
    present = sorted((secret for secret in secrets if secret in text), key=len, reverse=True)
    if not present:
        return text
    # A short one may also be a part of an ordinary word.
    forms = [re.escape(s) if len(s) >= _SHORTEST_KEY else rf"(?<!\w){re.escape(s)}(?!\w)" for s in present]
    pattern = "|".join([_HIDDEN.pattern, *forms])
    return re.sub(pattern, lambda match: match[0] if match[1] else f"<hidden:{secrets[match[0]]}>", text)


def _mapped(change: Callable[[str], str], value: Any) -> Any:
    if type(value) is str:
        return change(value)
    if isinstance(value, list) and value and not isinstance(value[0], float | int):
        return [_mapped(change, item) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        record = object.__new__(type(value))
        vars(record).update(_mapped(change, vars(value)))
        return record
    return value
