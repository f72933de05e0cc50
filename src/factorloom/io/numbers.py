"""Numbers as people write them, with errors that say where."""

import re
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError
from factorloom.labels import MISSING_WORDS, tidy_text

DecimalMark = Literal[",", "."] | None
# What a value is. BELOW is under a detection limit, and MISWRITTEN has a wrong mark or sign.
MISSING, NUMBER, BELOW, MISWRITTEN, WORDS = range(5)

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_COMMAS_GROUP = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_POINTS_GROUP = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"
_SPACES_GROUP = r"(\d)[ '\x{2019}\x{a0}\x{202f}](\d{3})"
_COMMA_DECIMAL = r"(?i)^[+-]?[\d.]*,\d+(e[+-]?\d+)?$"
# As accountants write negative numbers. In a laboratory, brackets may as well mark an estimate.
_ODD_SIGN = r"^\(\d[\d.,]*\)$|^\d[\d.,]*-$"
_LIMIT_WORD = (
    r"(?:(?:[<≤]=?|below)\s*(?:l?lo[dq]|[lm]?[dq]l|(?:detection )?limit)|bl(?:l?o)?q|blod|b[dq]l)"
)
# <LOD, BLQ, <0.05 or BLQ (<0.05). The one group is the number.
BELOW_LIMIT = (
    rf"(?i)^\s*(?:{_LIMIT_WORD}|(?:{_LIMIT_WORD}[\s(<=]*|[<≤]=?)\s*"
    r"([+-]?[\d., ]*\d(?:e[+-]?\d+)?)\)?)\s*$"
).replace(r"\s*", "[\\s\xa0]*")


def without_thousands_marks(ids: pa.Array) -> pa.Array:
    """Ids as they were before a spreadsheet showed 1503 as 1,503 or 1.503."""
    grouped = pc.match_substring_regex(ids, r"^[1-9]\d{0,2}([,. ]\d{3})+$")
    if not grouped.true_count:
        return ids
    return pc.if_else(grouped, pc.replace_substring_regex(ids, r"\D", ""), ids)


def find_decimal_mark(fields: pa.Array, delimiter: str) -> DecimalMark:
    """What these fields of a file show to mark decimals. The other mark then groups thousands."""
    fields = _tidy(fields)
    commas, grouped = _matches(fields, _COMMA_DECIMAL), _matches(fields, _COMMAS_GROUP)
    points = _matches(fields, f"{_NUMBER}|{_COMMAS_GROUP}") & _contains(fields, ".")
    surely_commas = (commas & ~grouped).any()
    if (points & ~_matches(fields, _POINTS_GROUP)).any() or (grouped & ~commas).any():
        return None if surely_commas else "."
    # A few commas among many points are rather lists, such as the answers 1,2.
    return "," if commas.sum() > points.sum() and (surely_commas or delimiter == ";") else None


def written_plainly(text: pa.Array, mark: DecimalMark) -> pa.Array:
    """Numbers with a decimal point, and no marks for thousands."""
    grouped = pc.match_substring_regex(text, _POINTS_GROUP if mark == "," else _COMMAS_GROUP)
    text = pc.if_else(grouped, pc.replace_substring(text, "." if mark == "," else ",", ""), text)
    return pc.replace_substring(text, ",", ".") if mark == "," else text


def read_numbers(values: pa.Array, mark: DecimalMark) -> tuple[np.ndarray, np.ndarray]:
    """Each value's number or NaN, and its kind. One below a limit gives that, or -inf if unstated.

    Unless the file's decimal `mark` is known, the values themselves must show what a comma means.
    """
    if (plain := _plain_numbers(values, mark)) is not None:
        return plain, (~np.isnan(plain)).view(np.uint8)
    text = values.cast(pa.large_string())
    if mark is None and _contains(text, ",").any():
        mark = find_decimal_mark(text.unique(), "")
    usual = _matches(text, rf"^-?\d+([{mark or '.'}]\d+)?$")
    numbers, kinds = np.full(len(text), np.nan), np.where(usual, NUMBER, WORDS).astype(np.uint8)
    numbers[usual] = pc.replace_substring(text.filter(usual), ",", ".").cast(pa.float64())
    # Only what is neither a usual number nor an id such as TP53 is looked at closely, and once.
    odd = ~usual & ~_matches(text, r"^[A-Za-z_]+\d")
    rest = text.filter(odd).fill_null("").dictionary_encode()
    parsed, codes = _read_written(rest.dictionary, mark), rest.indices.to_numpy()
    numbers[odd], kinds[odd] = parsed[0][codes], parsed[1][codes]
    return numbers, kinds


def parse_numbers(
    values: pa.Array, place: Callable[[int], str], mark: DecimalMark = None
) -> np.ndarray:
    """Floats, with NaN where one is missing. `place` words a position for an error."""
    numbers, kinds = read_numbers(values, mark)
    if kinds.max(initial=0) > NUMBER:
        at = int((kinds > NUMBER).argmax())
        raise InputError(f"{place(at)}: {fault(values[at].as_py(), kinds[at], mark)}")
    return numbers


def judge_numbers(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """For each value, whether it is written like a number, and whether it is there at all."""
    kinds = read_numbers(values, None)[1]
    return (kinds == NUMBER) | (kinds == MISWRITTEN), kinds != MISSING


def fault(value: object, kind: int, mark: DecimalMark) -> str:
    """Why a value was not read."""
    if re.match(_ODD_SIGN, str(value).strip()):
        return f"{value!r} may be negative. If so, write it with a minus in front."
    problem = {
        ",": "has a decimal point, but other numbers have decimal commas",
        ".": "has a decimal comma, but other numbers have decimal points",
        None: "could have a decimal comma or a thousands mark. Save it without",
    }
    mark = mark or (None if re.match(_COMMAS_GROUP, str(value).strip()) else ".")
    return f"{value!r} {problem[mark] if kind == MISWRITTEN else 'is not a number'}."


def _plain_numbers(values: pa.Array, mark: DecimalMark) -> np.ndarray | None:
    """Numbers as programs write them, R's NA included; None if any value is something else."""
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        if mark == "," and _contains(values, ".").any():
            return None
        values = pc.replace_substring(values, ",", ".") if mark == "," else values
        missing = pc.equal(values, "NA")
        values = pc.if_else(missing, None, values) if missing.true_count else values
    try:
        if values.type != pa.float32():  # which stays as it was stored
            values[:1000].cast(pa.float64(), safe=False)  # failing takes longer than succeeding
            values = values.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return values.to_numpy(zero_copy_only=False)


def _read_written(written: pa.Array, mark: DecimalMark) -> tuple[np.ndarray, np.ndarray]:
    text = _tidy(written)
    absent, below = np.asarray(text.is_null()), _matches(text, BELOW_LIMIT)
    text = pc.replace_substring_regex(text, BELOW_LIMIT, r"\1")
    text = pc.if_else(pc.equal(text, ""), "-inf", text)
    plain = written_plainly(text, mark) if mark else text
    is_read = _matches(plain, _NUMBER)
    if mark == ",":
        is_read = is_read & (~_contains(text, ".") | _matches(text, _POINTS_GROUP))
    alike = _matches(
        text, f"{_NUMBER}|{_COMMAS_GROUP}|{_POINTS_GROUP}|{_COMMA_DECIMAL}|{_ODD_SIGN}"
    )
    kinds = np.select(
        [absent, is_read & ~below, is_read, alike], [MISSING, NUMBER, BELOW, MISWRITTEN], WORDS
    )
    return np.asarray(pc.if_else(is_read, plain, None).cast(pa.float64())), kinds


def _tidy(text: pa.Array) -> pa.Array:
    text = pc.replace_substring(tidy_text(text), "\N{MINUS SIGN}", "-")
    for _ in range(2):  # neighbouring groups overlap
        text = pc.replace_substring_regex(text, _SPACES_GROUP, r"\1\2")
    missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS, text.type))
    return pc.if_else(missing, None, text)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _contains(text: pa.Array, mark: str) -> np.ndarray:
    return pc.match_substring(text, mark).fill_null(False).to_numpy(zero_copy_only=False)
