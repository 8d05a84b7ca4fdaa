"""What --since, --until and --keep take."""

import time
from argparse import ArgumentTypeError
from datetime import datetime

import pytest

from accmon.cli import values


@pytest.fixture(autouse=True)
def wednesday_morning(monkeypatch):
    monkeypatch.setattr(time, "time", datetime(2026, 5, 13, 8, 30).timestamp)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("today", "13 00:00"),
        ("yesterday", "12 00:00"),
        (" Yesterday 22:00", "12 22:00"),
        ("monday", "11 00:00"),
        ("THU", "07 00:00"),
        ("wednesday", "13 00:00"),
        ("wednesday 9:00", "06 09:00"),
        ("22:00", "12 22:00"),
        ("7:15:00", "13 07:15"),
        ("90m", "13 07:00"),
        ("2026-05-02T16:30", "02 16:30"),
    ],
)
def test_a_day_or_a_time_of_day_is_the_last_one(text, meant):
    assert f"{datetime.fromtimestamp(values.moment(text)):%Y-%m-%d %H:%M}" == f"2026-05-{meant}"


@pytest.mark.parametrize("text", ["", "tomorrow", "24:00", "22:60", "mond", "22"])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(ArgumentTypeError, match="yesterday, monday or 22:00"):
        values.moment(text)


def test_a_year_is_a_length_of_time():
    assert values.duration("1y") == values.duration("365d")
