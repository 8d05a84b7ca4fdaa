"""The price of energy, as people type it, and what an amount of energy costs."""

import re
import unicodedata

from msgspec import Struct

from accmon.errors import UsageError
from accmon.formatting.text import DASH

_JOULES_PER_KWH = 3.6e6
_TYPED = re.compile(
    r"(?P<before>[^\d.,\s]*(?:(?<=[^\W\d]{2})\.)?)\s*(?P<number>[\d.,]*\d)\s*(?P<after>[^\d\s/]*?)"
    r"(?:\s*(?:/|per)\s*kWh)?",
    re.IGNORECASE,
)
_HUNDREDTHS = ("¢", "c", "ct", "cts", "cent", "cents", "p", "rp", "öre", "øre", "gr")
_NOT_CURRENCIES = ("k", "kw", "kwh", "wh", "mwh")


class Price(Struct, frozen=True):
    per_kwh: float
    # The currency as it was typed, ready to stand before or after an amount.
    before: str = ""
    after: str = ""

    def cost(self, joules: float | None) -> float | None:
        return None if joules is None else round(joules / _JOULES_PER_KWH * self.per_kwh, 6)

    def cost_text(self, joules: float | None, estimated: bool = False) -> str:
        if (cost := self.cost(joules)) is None:
            return DASH
        if 0 < cost < 0.005:
            return f"<{self.before}0.01{self.after}"
        return f"{'~' if estimated else ''}{self.before}{cost:.2f}{self.after}"

    def __str__(self) -> str:
        digits = ".2f" if round(self.per_kwh, 2) == self.per_kwh else "g"
        return f"{self.before}{self.per_kwh:{digits}}{self.after}/kWh"


def parse_price(text: str) -> Price:
    match = _TYPED.fullmatch(text.strip())
    if problem := _problem(text.strip(), match):
        raise UsageError(f"--price {text!r} {problem}")
    assert match
    before, number, after = match.group("before", "number", "after")
    spaced = f"{before} " if before.rstrip(".").isalpha() else before
    return Price(float(number.replace(",", ".")), spaced, after and f" {after}")


def _problem(text: str, match: re.Match[str] | None) -> str | None:
    if re.search(r"sh[.,]\d+$", text):
        return "looks as if the shell replaced $0; put the price in single quotes"
    if re.match(r"\D*[-−]\D?\d", text):
        return "is negative"
    if not match or (match["before"] and match["after"]) or len(match["number"]) > 16:
        return "is not a price for a kWh, such as 0.25, 0,25 or €0.25"
    number, currency = match["number"], match["before"] or match["after"]
    if match["after"].lower().rstrip(".") in _HUNDREDTHS or currency == "¢":
        return "is in hundredths; give it in the whole currency, as 0.25 for 25 cents"
    if currency and not _is_currency(currency):
        return f"has {currency!r}, which is not a currency's sign or code"
    if len(re.findall("[.,]", number)) > 1:
        return "has more than one separator; leave out the one for thousands"
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
        return f"can be read in two ways; write {re.sub('[.,]', '', number)} or {number}0"
    return None


def _is_currency(text: str) -> bool:
    """Such as €, R$, zł, kr. or CHF."""
    letters = "".join(each for each in text.rstrip(".") if unicodedata.category(each) != "Sc")
    if letters.lower() in _NOT_CURRENCIES:
        return False
    return len(text) <= 5 and (not letters or letters.isalpha())
