"""Keep values that look like secrets out of the run folder and of notifications."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "[hidden]"

_SECRET_WORD = re.compile(
    "auth(orization)?|credentials?|pass(phrase|wd)?|pat|pwd|webhook|.*(apikey|password|secret|token)"
)
_TOKEN_KINDS = frozenset(("access", "api", "auth", "bot", "github", "hf", "hub", "slack", "wandb"))
_KEY_KINDS = frozenset(("api", "access", "private", "secret", "license"))
_SHORTEST = 6  # hiding a shorter value everywhere would garble the rest
_QUOTED_PAIR = re.compile(r"""["']([\w.-]{1,100})["']\s{0,9}:\s{0,9}["']([^"']{1,2000})["']""")
_DOTTED_NAME = re.compile(r"\w{1,100}(\.\w{1,100}){1,9}")
_KNOWN_FORMS = re.compile(
    r"(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,500}(?=@)"
    r"|\b(?:hf_[A-Za-z0-9]{30,200}|gh[pousr]_[A-Za-z0-9]{30,200}|github_pat_\w{30,200}|glpat-[\w-]{20,200}"
    r"|sk-[\w-]{32,300}|xox[abprs]-[\w-]{20,200}|A[KS]IA[A-Z0-9]{16}|wandb_v1_\w{30,200})"
    r"|(?<=Bearer )[\w.~+/-]{16,2000}|(?<=[?&]sig=)[\w%-]{16,500}|(?<=Signature=)[\w%-]{16,500}"
)


class Redactor:
    def __init__(self, env: Mapping[str, str], argv: Sequence[str]) -> None:
        self._secrets: list[str] = []
        self.learn(env, argv)

    def learn(self, env: Mapping[str, str], argv: Sequence[str]) -> None:
        found = {value for name, value in (*env.items(), *_assignments(argv)) if _is_secret(name, value)}
        self._secrets = sorted({*self._secrets, *(value for value in found if len(value) >= _SHORTEST)}, key=len)[::-1]

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return _KNOWN_FORMS.sub(HIDDEN, text) if len(text) > 10 else text

    def command(self, argv: Sequence[str]) -> list[str]:
        """Also hides the values that are too short to look for elsewhere."""
        short = {value for name, value in _assignments(argv) if _is_secret(name, value)}
        words = []
        for word in argv:
            name, equals, value = word.partition("=")
            words.append(HIDDEN if word in short else name + equals + HIDDEN if value in short else self.text(word))
        return words

    def data(self, data: Any) -> Any:
        """A copy of JSON data."""
        if isinstance(data, str):
            return self.text(data)
        if isinstance(data, dict):
            return {self.data(key): self._field(key, value) for key, value in list(data.items())}
        if isinstance(data, (list, tuple)):
            return [self.data(item) for item in data]
        return data

    def _field(self, key: Any, value: Any) -> Any:
        is_command = key in ("argv", "arguments", "command") and isinstance(value, list)
        return self.command(value) if is_command and all(isinstance(word, str) for word in value) else self.data(value)


def _assignments(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`--name value` and `name=value`, also inside one word, as in `bash -c '...'`."""
    inner = [part.strip("'\";") for word in argv if " " in word for part in word.split()]
    for words in (argv, inner):
        for word, following in zip(words, [*words[1:], ""]):
            name, equals, value = word.partition("=")
            yield from _QUOTED_PAIR.findall(word)
            if " " in word and not word.startswith("-"):
                continue  # a command of its own, whose words are in `inner`
            if equals:
                yield name, value.strip("'\"")
            elif (word.startswith("-") or _DOTTED_NAME.fullmatch(word)) and not following.startswith("--"):
                yield word, following


def _is_secret(name: str, value: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[:200])]
    if not value or not words or words[-1] in ("file", "path", "dir", "sock") or value.lower() in ("true", "false"):
        return False
    if name in ("PWD", "OLDPWD") or re.fullmatch(r"(~|\.{0,2})(/[\w.-]{1,30})+/?", value):
        return False
    looks_random = len(value) >= 16 and any(map(str.isdecimal, value)) and any(map(str.isalpha, value))
    if words[-1] == "token" and len(words) > 1 and not name.isupper():
        # In training scripts it is as often a tokenizer's: --pad_token, --initializer_token, --max_token.
        return looks_random or bool(_TOKEN_KINDS.intersection(words))
    if _SECRET_WORD.fullmatch(words[-1]):
        return True
    if words[-1] == "key" and _KEY_KINDS.intersection(words):
        return True
    # Hiding an ordinary value, as of --token_mixer, would damage every path that holds it.
    return looks_random and ("key" in words or any(map(_SECRET_WORD.fullmatch, words)))
