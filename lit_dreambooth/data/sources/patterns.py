"""Patterns that name many shards, such as shards/{000..099}.tar."""

import fnmatch
import re
from contextlib import suppress

from braceexpand import braceexpand

from lit_dreambooth.data.limits import MAX_EXPANDED_CHARACTERS, MAX_PATTERN_CHARACTERS, MAX_SHARDS
from lit_dreambooth.data.sources import files
from lit_dreambooth.data.sources.naming import is_litter
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import is_http, redact

_MAX_NESTING = 32
_NUMBERS = r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}"
_LETTERS = r"\{([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?\}"
_TOKEN = re.compile(f"{_NUMBERS}|{_LETTERS}|[{{}},]")


def _range_length(token: re.Match[str]) -> int:
    first_number, last_number, number_step, first_letter, last_letter, letter_step = token.groups()
    distance = int(last_number) - int(first_number) if first_number else ord(last_letter) - ord(first_letter)
    step = max(int(number_step or letter_step or 1), 1)
    return abs(distance) // step + 1


def _count(pattern: str) -> int:
    """Counts the most names that the pattern gives. braceexpand builds each whole range before it yields a name."""
    # For each open brace, the counts of its alternatives so far.
    levels = [[1]]
    for token in _TOKEN.finditer(pattern):
        if token[0] == "{":
            levels.append([1])
        elif token[0] not in (",", "}"):
            levels[-1][-1] *= _range_length(token)
        elif token[0] == "," and len(levels) > 1:
            levels[-1].append(1)
        elif token[0] == "}" and len(levels) > 1:
            alternatives = levels.pop()
            levels[-1][-1] *= sum(alternatives)
        elif token[0] == "}":
            raise ValueError("a brace closes that never opened")
        if len(levels) > _MAX_NESTING:
            raise ValueError("too many braces are open")
    if len(levels) > 1:
        raise ValueError("a brace never closes")
    return levels[0][0]


def expand(pattern: str, key: str) -> list[str]:
    """Returns the locations that braces and a * in the last part stand for.

    `key` is the config key to name in errors.
    """
    path, mark, query = pattern.partition("?") if is_http(pattern) else (pattern, "", "")
    if len(path) > MAX_PATTERN_CHARACTERS:
        raise UserError(f"{key} is longer than the limit of {MAX_PATTERN_CHARACTERS:,} characters. Use a range.")
    try:
        count = _count(path)
        if count > MAX_SHARDS:
            raise UserError(
                f"{key}: {redact(pattern)} names over {MAX_SHARDS:,} shards, which is the limit. Narrow the pattern."
            )
        if count * len(pattern) > MAX_EXPANDED_CHARACTERS:
            raise UserError(
                f"{key} names {count:,} shards, whose paths are above the limit of {MAX_EXPANDED_CHARACTERS:,} "
                "characters in all. Narrow the pattern, or give their folder."
            )
        paths = list(braceexpand(path, escape=False))
    except ValueError:
        raise UserError(f"{key}: the braces in {redact(pattern)} do not pair up. Write {{00000..00009}}.tar.") from None
    locations = []
    for location in (path + mark + query for path in paths):
        folder, name = files.split(location)
        if "*" not in name:
            locations.append(location)
            continue
        with suppress(FileNotFoundError):
            names = fnmatch.filter(files.list_folder(folder).files, name)
            locations += [files.join(folder, name) for name in sorted(names) if not is_litter(name)]
    return list(dict.fromkeys(locations))
