"""The tiers behind the graphs keep true means and peaks, also once they are stored."""

import random

import pytest

from accmon.accounts.history import History
from tests.snapshots import START

KEY = "utilization", "GPU-0"


@pytest.mark.parametrize("seed", range(3))
def test_means_are_true_in_every_window_however_often_they_are_drawn_and_once_stored(seed):
    chance, history, restored = random.Random(seed), History(), History()
    values = [chance.choice([0, 0, chance.randrange(101)]) for _ in range(3600)]
    for second, value in enumerate(values):
        history.add(START + second, 1, [(KEY, value)])
        if chance.random() < 0.02 * seed:
            history.columns(KEY, START + second, 86400, 10)
    restored.absorb(history.traces(1))
    for step, window in (15, 3600), (180, 86400):
        means, peaks = history.columns(KEY, START + 3599, window, window // step)
        groups = [values[at : at + step] for at in range(0, 3600, step)]
        assert [cell - 1 for cell in peaks if cell] == list(map(max, groups))
        expected = [sum(each) / step for each in groups]
        assert [cell - 1 for cell in means if cell] == pytest.approx(expected, abs=1)
        assert restored.columns(KEY, START + 3599, window, window // step) == (means, peaks)


@pytest.mark.parametrize("interval", [7, 590, 3593])
def test_a_days_means_are_true_however_slow_the_ticks(interval):
    chance, history, seconds = random.Random(interval), History(), []
    while len(seconds) < 18000:
        seconds += [chance.randrange(101)] * interval
        history.add(START + len(seconds) - 1, interval, [(KEY, seconds[-1])])
    means = history.columns(KEY, START + 17999, 86400, 480).means
    expected = [sum(seconds[at : at + 180]) / 180 for at in range(0, 18000, 180)]
    assert [cell - 1 for cell in means if cell] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("later_seconds", [10, 700])
def test_stored_graphs_are_the_same_whether_or_not_they_are_drawn_before_more_is_added(
    later_seconds,
):
    chance, stored, drawn, undrawn = random.Random(1), History(), History(), History()
    for second in range(1000):
        stored.add(START + second, 1, [(KEY, chance.randrange(101))])
    for history in drawn, undrawn:
        history.absorb(stored.traces(1) + stored.traces(0))
    drawn.columns(KEY, START + 999, 3600, 10)
    for second in range(1000, end := 1000 + later_seconds):
        values = [(KEY, chance.randrange(101))]
        drawn.add(START + second, 1, values)
        undrawn.add(START + second, 1, values)
    for window in 600, 3600, 86400:
        expected = drawn.columns(KEY, START + end, window, 240)
        assert any(expected.means)
        assert undrawn.columns(KEY, START + end, window, 240) == expected
