"""Passing a checkpoint on the script's command line: by --resume-arg, or by an option of its own."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass

from rankwatch.model import Json
from rankwatch.recover.checkpoints import names
from rankwatch.recover.checkpoints.record import Checkpoint

_THING = (
    r"(from|path|dir|directory|folder|file|ckpt|checkpoint|model|train|training|state|weights|snapshot|last|latest)"
)
_RESUME = re.compile(rf"(.*\.|ckpt_|checkpoint_|do_|auto_?)?(resume|restore|continue|restart_from)(_?{_THING})*")
_NUMBERED = re.compile(r"(resume|restore|load)(_from)?_(epoch|step|iter|iters|iteration)")
_LOAD = re.compile(r"load(_from)?(_(ckpt|checkpoint|snapshot|state))?(_(path|dir|file))?")
_NOUN = re.compile(r"(from_)?(ckpt|checkpoint|snapshot|weights|model)(_(path|file))?")
_SAYS_RESUME = re.compile(r"resum|continu|restor", re.IGNORECASE)
_KEYWORDS = ("latest", "last", "auto", "true", "yes", "must", "allow", "1")
_PLACEHOLDER = re.compile(r"\{(path|dir|name|step)\}")


@dataclass
class Passing:
    edit: Json  # for probe.commands.edit_arguments
    exact: bool  # it names the checkpoint, so the script does not pick one by itself
    counts_on: bool = False  # it gives the epoch or the step to go on from


def digest_parser(event: Json, resume_arg: str | None) -> Json:
    """What is worth remembering of an "options_sample" event. It holds none of the arguments' values."""
    options = [
        {**_traits(option, event["given"]), "flags": option["flags"], "excludes": option["excludes"]}
        for option in event["options"]
    ]
    options = [option for option in options if option["role"]]
    wanted = {flag for option in options for flag in option["flags"] + option["excludes"]}
    wanted.update(word.partition("=")[0] for word in shlex.split(resume_arg or ""))
    for option in event["options"]:
        if wanted & set(option["flags"]):
            wanted.update(option["flags"])
    return {
        "script": event["script"],
        "at": event["at"],
        "options": options,
        "takes": {flag: count for flag, count in event["takes"].items() if flag in wanted},
        "spellings": {word: flag for word, flag in event["spellings"].items() if flag in wanted},
        "open_clip": "--name" in event["given"] and {"--logs", "--save-most-recent"} <= event["takes"].keys(),
    }


def by_template(template: str, checkpoint: Checkpoint, parsers: list[Json]) -> Passing:
    values = {
        "path": checkpoint.path,
        "dir": checkpoint.series_folder,
        "name": os.path.basename(checkpoint.path),
        "step": _number_of(checkpoint) or "0",
    }
    words = shlex.split(template)
    if len(words) == 1 and not _PLACEHOLDER.search(template):  # `--resume-arg=--resume`, for an option with a value
        takes_one = any(parser["takes"].get(words[0]) for parser in parsers)
        words = [words[0] + "{path}"] if words[0].endswith("=") else words + ["{path}"] * takes_one
    remove: dict[str, int | str] = {}
    owner: Json = {}
    for word, following in zip(words, [*words[1:], "-"]):
        name, equals, _ = word.partition("=")
        if word.startswith("-"):
            remove[name] = "?" if equals or not following.startswith("-") else 0
            for parser in (parser for parser in parsers if name in parser["takes"]):
                aliases = next((option["flags"] for option in parser["options"] if name in option["flags"]), [name])
                remove.update(_removal(parser, aliases))
                owner = parser
        elif equals:  # Hydra's, which may also be spelled with a plus or two
            remove.update({f"{plus}{name.lstrip('+')}=": 0 for plus in ("", "+", "++")})
    added = [_PLACEHOLDER.sub(lambda match: values[match.group(1)], word) for word in words]
    exact = any(f"{{{name}}}" in word for word in words for name in ("path", "name", "step"))
    return Passing(_edit(owner, remove, added), exact)


def by_own_option(checkpoint: Checkpoint, parsers: list[Json], wants: str | None = None) -> Passing | None:
    """`wants` is "file" or "folder" once the script has shown that it takes the one and not the other."""
    offers = [(option, parser) for parser in parsers for option in parser["options"] if _fits(option, checkpoint)]
    if not offers:
        return None
    option, parser = max(offers, key=lambda offer: (offer[0]["role"] != "switch", offer[0]["score"]))
    switches = [other for other in parser["options"] if other["role"] == "switch" and not other["automatic"]]
    if option["score"] < 2 and switches and option["role"] != "switch":
        option = switches[0] if option["score"] < 1 else option
    words, exact = _words({**option, "wants": wants or option["wants"]}, checkpoint)
    if parser["open_clip"]:  # given a path, it takes its own folder for another run's
        words, exact = [words[0], "latest"], False
    remove = _removal(parser, option["flags"] + option["excludes"])
    for other in parser["options"]:
        if other["role"] == "off":
            remove.update(_removal(parser, other["flags"]))
        elif other is not option and other in switches[:1] and other["flags"][0] not in option["excludes"]:
            remove.update(_removal(parser, other["flags"]))  # `--resume --resume-path PATH`
            words = _words(other, checkpoint)[0] + words
    exact &= not any(other["automatic"] for other in parser["options"])
    return Passing(_edit(parser, remove, words), exact, option["role"] == "number")


def _traits(option: Json, given: list[str]) -> Json:
    name = max(option["flags"], key=len).lstrip("-").replace("-", "_").lower()
    if option["nargs"] == 0:  # BooleanOptionalAction has both `--resume` and `--no-resume`
        name = option["flags"][0].lstrip("-").replace("-", "_").lower() if len(option["flags"][0]) > 2 else name
    uses, value = "\n".join(option["uses"]), rf"\w+\.{re.escape(option['dest'])}\b"
    keyword = next((choice for word in _KEYWORDS for choice in option["choices"] if choice.lower() == word), None)
    role, score = _role_by_verb(option, name, keyword) or _role_by_noun(option, name, uses, value, given) or (None, 0)
    return {
        "role": role,
        "score": score,
        "automatic": name.startswith("auto"),
        "wants": _wanted_form(name, option["help"], uses, value),
        "word": None if option["nargs"] == 0 else keyword or ("1" if option["type"] == "int" else "True"),
        "joined": option["nargs"] in ("?", "*", "+"),
    }


def _is_switch(option: Json) -> bool:
    takes_a_bool = "bool" in option["type"].lower() or (option["default_is_bool"] and option["nargs"] is None)
    return bool(option["nargs"] == 0 or takes_a_bool)


def _role_by_verb(option: Json, name: str, keyword: str | None) -> tuple[str | None, int] | None:
    """For a name that says to resume: what the option takes, and how sure we are of it."""
    if re.fullmatch(r"(no|disable)_?(auto_?)?resume", name) and option["nargs"] == 0:
        return "off", 0
    if _NUMBERED.fullmatch(name):
        return "number", 1
    if not _RESUME.fullmatch(name) or option["turns_off"]:
        return None
    score = 4 if "resume" in name else 3
    if _is_switch(option) or keyword:
        return "switch", score
    if option["type"] == "int":
        return "number" if re.search("epoch|step|iter", option["help"], re.IGNORECASE) else "switch", score
    return None if option["choices"] else "path", score


def _role_by_noun(option: Json, name: str, uses: str, value: str, given: list[str]) -> tuple[str, int] | None:
    """A name such as `--checkpoint` may as well mean where to save, or weights to fine-tune."""
    if _is_switch(option) or option["choices"] or option["type"] == "int":
        return None
    says_resume = _SAYS_RESUME.search(option["help"])
    if _LOAD.fullmatch(name) and (says_resume or name != "load_from"):
        return "path", 2
    if not _NOUN.fullmatch(name) or re.search(rf"save\w*\(.*{value}", uses):
        return None
    if says_resume:
        return "path", 1
    loaded = re.search(rf"load\w*\((\w+\()?{value}", uses) and re.match("from_|ckpt|check|snap", name)
    return ("path", 0) if loaded and set(given).isdisjoint(option["flags"]) else None


def _wanted_form(name: str, help_text: str, uses: str, value: str) -> str | None:
    """Whether the script takes the value for a file or for a folder, by what it does with it, else by what it says."""
    as_file = re.search(rf"(isfile|torch\.load|open)\({value}\s*[,)]", uses)
    as_folder = re.search(rf"(isdir|listdir)\({value}|join\({value},|{value}\)? ?/ ?\w*[\"']|\{{{value}\}}/", uses)
    if bool(as_file) != bool(as_folder):
        return "file" if as_file else "folder"
    if not as_file and re.search(r"(dir|directory|folder)$", name):
        return "folder"
    says_file, says_folder = (
        re.search(word, help_text.lower()) for word in (r"\bfile|\.pth?\b", r"\bdir\b|director|folder")
    )
    if not as_file and bool(says_file) != bool(says_folder):
        return "file" if says_file else "folder"
    return None


def _fits(option: Json, checkpoint: Checkpoint) -> bool:
    if option["role"] == "number":
        return _number_of(checkpoint) is not None
    # An option for a folder of training state does not take a file of weights.
    lone_weights = not checkpoint.full and not checkpoint.position and checkpoint.path == checkpoint.file
    return option["role"] in ("path", "switch") and not (
        lone_weights and option["wants"] == "folder" and not checkpoint.folder
    )


def _words(option: Json, checkpoint: Checkpoint) -> tuple[list[str], bool]:
    flag = next((flag for flag in option["flags"] if flag.startswith("--")), option["flags"][0])
    if option["role"] == "switch":
        value, exact = option["word"], False
    elif option["role"] == "number":
        value, exact = _number_of(checkpoint), True
    elif checkpoint.layout == "deepspeed" or (flag == "--load" and _is_megatron(checkpoint)):
        value, exact = checkpoint.series_folder, False  # each reads the name from a file there
    elif option["wants"] == "folder":
        value, exact = checkpoint.folder or checkpoint.series_folder, bool(checkpoint.folder)
    else:
        value, exact = (option["wants"] == "file" and checkpoint.file) or checkpoint.path, True
    if value is None:
        return [flag], exact
    # Joined, an option that takes any number of values cannot swallow the words after it.
    return ([f"{flag}={value}"] if option["joined"] else [flag, value]), exact


def _is_megatron(checkpoint: Checkpoint) -> bool:
    return re.fullmatch(r"iter_\d+", os.path.basename(checkpoint.folder or "")) is not None


def _number_of(checkpoint: Checkpoint) -> str | None:
    """The number in its name, else the step that it is at."""
    name = re.sub(r"rank[-_]?\d+", "", os.path.basename(checkpoint.folder or checkpoint.path))
    counted = re.search(r"(?:step|iter|epoch)[-_=]?(\d+)", name)
    numbers = [counted.group(1)] if counted else [number for number in names.numbers_in(name) if number.isdecimal()]
    return str(int(numbers[-1])) if numbers else None if checkpoint.step is None else str(checkpoint.step)


def _removal(parser: Json, flags: list[str]) -> dict[str, int | str]:
    remove = {flag: parser["takes"].get(flag, 1) for flag in flags}
    for word, flag in parser["spellings"].items():
        if flag in remove:
            remove[word] = remove[flag] if flag.startswith(word) else 0  # `-rlast.pt` holds its value
    return remove


def _edit(parser: Json, remove: dict[str, int | str], words: list[str]) -> Json:
    place = {} if parser.get("at") is None else {"at": parser["at"]}
    return {"remove": remove, "add": words, **place}
