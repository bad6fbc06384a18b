"""A spreadsheet's number as its format shows it, with English separators and names.

A format has up to three sections for numbers (`positive;negative;zero`), each a run of placeholders and literal text.
"""

import operator
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from openpyxl.utils.datetime import WINDOWS_EPOCH

TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.', re.IGNORECASE)
CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
DATE_PART = re.compile(r"y+|m+|d+|h+|s+(\.0+)?|\[(h+|m+|s+)\]", re.IGNORECASE)
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
PADDING = {"0": "0", "#": "", "?": ""}  # what each placeholder shows where the number has no digit
SECONDS = {"h": 3600, "m": 60, "s": 1}
LONGEST_FORMAT = 255
EXCELS_DIGITS = Context(prec=15, rounding=ROUND_HALF_UP)
ALL_DIGITS = Context(prec=1000, rounding=ROUND_HALF_UP)

Tokens = list[str]


def as_shown(stored: str, number_format: str, epoch: datetime) -> str:
    """`stored` is the number as the file spells it, and `epoch` the day from which dates count."""
    if number_format in ("General", "@") and stored.isdecimal():
        return stored
    # In decimal, as 1.005 is a little less than that in binary and would round down.
    number = EXCELS_DIGITS.create_decimal(repr(float(stored)))
    if not number.is_finite():
        return ""
    tokens, needs_sign = _section_for(number, _sections(number_format))
    if any(DATE_PART.fullmatch(token) for token in tokens):
        try:
            return _date_or_time(number, tokens, epoch)
        except (ArithmeticError, ValueError):  # no date is that far away
            return _general(number)
    text = _unsigned(abs(number), tokens).strip()
    if not text:
        return _general(number)  # the format hides it, but it is still the cell's value
    rounds_to_zero = re.search("[1-9]", text) is None
    return f"-{text}" if needs_sign and not rounds_to_zero else text


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[Tokens]:
    sections: list[Tokens] = [[]]
    for token in TOKEN.findall(number_format[:LONGEST_FORMAT]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [tokens for tokens in sections[:3] if "@" not in tokens] or [["General"]]


def _section_for(number: Decimal, sections: list[Tokens]) -> tuple[Tokens, bool]:
    """Its section, and whether a minus sign goes before that. A section for negative numbers has its own."""
    if any(CONDITION.fullmatch(token) for token in sections[0]):
        for tokens in sections:
            if all(_holds(token, number) for token in tokens):
                return tokens, number < 0 and not {"-", "\\-", "(", "\\("} & set(tokens)
        return ["General"], number < 0
    if number < 0 and len(sections) > 1:
        return sections[1], False
    if number == 0 and len(sections) > 2:
        return sections[2], False
    return sections[0], number < 0


def _holds(token: str, number: Decimal) -> bool:
    condition = CONDITION.fullmatch(token)
    if condition is None:
        return True
    compare = COMPARISONS.get(condition[1], operator.ne)
    return compare(number, Decimal(condition[2]))


def _literal(token: str) -> str:
    if token.startswith('"'):
        return token[1:-1]
    if token.startswith("\\"):
        return token[1:]
    if token.startswith("[$"):  # a currency, then a locale
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour, a condition or alignment
        return ""
    return token


def _general(number: Decimal) -> str:
    number = number.normalize()
    return format(number, "f" if -20 < number.adjusted() < 21 else "E")


def _rounded(number: Decimal, decimals: int = 0) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), context=ALL_DIGITS)


def _unsigned(number: Decimal, tokens: Tokens) -> str:
    number = number.scaleb(2 * tokens.count("%"))
    if not any(token in PADDING for token in tokens):
        return "".join(_general(number) if token.lower() == "general" else _literal(token) for token in tokens)
    for place, token in enumerate(tokens):
        if token.lower() in ("e+", "e-"):
            return _scientific(number, tokens[:place], token, tokens[place + 1 :])
        if token == "/" and place > 0 and tokens[place - 1] in PADDING:
            return _fraction(number, tokens[:place], tokens[place + 1 :])
    return _fixed(number, tokens)


def _split_at_point(tokens: Tokens) -> tuple[Tokens, Tokens]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point:]


def _placeholders(tokens: Tokens) -> int:
    return sum(token in PADDING for token in tokens)


def _fixed(number: Decimal, tokens: Tokens) -> str:
    # A comma between placeholders groups thousands, and one after them divides by a thousand.
    grouped = False
    kept: Tokens = []
    for place, token in enumerate(tokens):
        if token != "," or not kept or kept[-1] not in PADDING:
            kept.append(token)
        elif _placeholders(tokens[place + 1 : place + 2]):
            grouped = True
        else:
            number = number.scaleb(-3)
    before, after = _split_at_point(kept)
    whole, _, decimals = format(_rounded(number, _placeholders(after)), "f").partition(".")
    return _whole_part(whole.lstrip("0"), before, grouped) + _decimal_part(decimals.rstrip("0"), after)


def _whole_part(digits: str, tokens: Tokens, grouped: bool) -> str:
    """Placeholders are filled from the right, and the leftmost takes all the digits that remain."""
    places = [place for place, token in enumerate(tokens) if token in PADDING]
    pieces = [_literal(token) for token in tokens]
    if not places:
        return "".join(pieces) + digits
    written = 0
    for place in reversed(places):
        taken = digits if place == places[0] else digits[-1:]
        digits = digits.removesuffix(taken)
        pieces[place] = ""
        for digit in reversed(taken or PADDING[tokens[place]]):
            comma = "," if grouped and written and written % 3 == 0 else ""
            pieces[place] = digit + comma + pieces[place]
            written += 1
    return "".join(pieces)


def _decimal_part(digits: str, tokens: Tokens) -> str:
    text = ""
    for token in tokens:
        if token in PADDING:
            text += digits[:1] or PADDING[token]
            digits = digits[1:]
        else:
            text += _literal(token)
    return text


def _scientific(number: Decimal, mantissa: Tokens, marker: str, exponent: Tokens) -> str:
    before, after = _split_at_point(mantissa)
    step = max(_placeholders(before), 1)  # ##0.0E+0 keeps to powers of a thousand
    power = number.adjusted() // step * step if number else 0
    if _rounded(number.scaleb(-power), _placeholders(after)) >= 10**step:
        power += step
    sign = "-" if power < 0 else marker[1].replace("-", "")
    return _fixed(number.scaleb(-power), mantissa) + marker[0] + sign + _fixed(Decimal(abs(power)), exponent)


def _fraction(number: Decimal, before: Tokens, after: Tokens) -> str:
    while before and before[-1] in PADDING:  # the numerator's
        before = before[:-1]
    below = ""
    while after and (after[0] in PADDING or after[0].isdecimal()):
        below += after[0]
        after = after[1:]
    if below.isdecimal() and int(below):
        denominator = int(below)
        numerator = int(_rounded(number * denominator))
    else:
        numerator, denominator = Fraction(number).limit_denominator(10 ** len(below) - 1 or 1).as_integer_ratio()
    ending = "".join(map(_literal, after))
    if not _placeholders(before):
        return "".join(map(_literal, before)) + f"{numerator}/{denominator}{ending}"
    whole, numerator = divmod(numerator, denominator)
    if numerator == 0:
        return _whole_part(str(whole), before, grouped=False).rstrip() + ending
    return f"{_fixed(Decimal(whole), before)}{numerator}/{denominator}{ending}"


def _date_or_time(days: Decimal, tokens: Tokens, epoch: datetime) -> str:
    codes = _date_codes(tokens)
    units = {code[0] for code in codes if code}
    decimals = max(code.count("0") for code in codes)
    seconds = _rounded(abs(days) * 86400, decimals)
    moment = epoch
    if units & {"y", "M", "d"}:
        moment = epoch + timedelta(seconds=int(seconds))
        if epoch == WINDOWS_EPOCH and days < 60:
            moment += timedelta(days=1)  # Excel counts a 29 February 1900, which never was
    has_year = "y" in units or "e" in tokens  # `e` is the year of an era
    if has_year and units >= {"M", "d"}:
        # A whole date is shown in the order of the reader's country, so it is given in the one that is never in doubt.
        return str(moment).removesuffix(" 00:00:00")
    twelve_hours = any(token.lower() in ("am/pm", "a/p") for token in tokens)
    text = "-" if days < 0 else ""
    for token, code in zip(tokens, codes, strict=True):
        if token.lower() in ("am/pm", "a/p"):
            text += token.split("/")[seconds % 86400 >= 43200]
        elif not code:
            text += _literal(token)
        elif code[0] in "yMd":
            text += _date_part(code, moment)
        else:
            text += _time_part(code, seconds, twelve_hours)
    return text.strip()


def _date_codes(tokens: Tokens) -> list[str]:
    """Each token's code, or "" for text. `m` is minutes after hours or before seconds; months become `M`."""
    codes = [token.lower() if DATE_PART.fullmatch(token) else "" for token in tokens]
    for place, code in enumerate(codes):
        if code.startswith("m"):
            after_hours = "".join(codes[:place]).rstrip("]").endswith("h")
            before_seconds = "".join(codes[place + 1 :]).startswith("s")
            if len(code) > 2 or not (after_hours or before_seconds):
                codes[place] = code.upper()
    return codes


def _date_part(code: str, moment: datetime) -> str:
    if code[0] == "y":
        return moment.strftime("%Y" if len(code) > 2 else "%y")
    if len(code) <= 2:
        return str(moment.month if code[0] == "M" else moment.day).zfill(len(code))
    name = moment.strftime("%B" if code[0] == "M" else "%A")
    return name[:3] if len(code) == 3 else name


def _time_part(code: str, seconds: Decimal, twelve_hours: bool) -> str:
    letters, point, _ = code.strip("[]").partition(".")
    count = int(seconds // SECONDS[letters[0]])
    if not code.startswith("["):  # in brackets it is a duration, which does not wrap around
        count %= 24 if letters[0] == "h" else 60
        if letters[0] == "h" and twelve_hours:
            count = count % 12 or 12
    fraction = format(seconds, "f").partition(".")[2] if point else ""
    return str(count).zfill(len(letters)) + point + fraction
