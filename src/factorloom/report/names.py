"""Keeping the names of people who were never fitted out of a page that may be passed on."""

import re
from collections.abc import Iterable

# A label as `repr` quotes it. An apostrophe follows a letter, and a setting's value follows `=`.
_LABEL = r"""(?<![\w=])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
# Labels as `name_some` lists them.
_LIST = re.compile(rf"({_LABEL}(?:, {_LABEL})*)(?: and (\d[\d,]*) more)?")


def without_strangers(sentences: Iterable[str], known: Iterable[object]) -> list[str]:
    """Put a number in the place of each list of quoted labels, unless all of them are `known`."""
    allowed = {repr(str(label)) for label in known}

    def counted(match: re.Match[str]) -> str:
        labels = re.findall(_LABEL, match[1])
        if allowed.issuperset(labels):
            return match[0]
        return f"{len(labels) + int((match[2] or '0').replace(',', '')):,} (not named here)"

    return [_LIST.sub(counted, sentence) for sentence in sentences]
