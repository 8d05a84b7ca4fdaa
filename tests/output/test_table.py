"""How columns share a width."""

import pytest

from accmon.output.table import fit_columns

LEAST, SPARE = {"a": 4, "b": 4, "c": 4}, {"a": 0, "b": 1, "c": 2}


@pytest.mark.parametrize(("room", "kept"), [(14, "abc"), (13, "ab"), (9, "ab"), (8, "a"), (1, "a")])
def test_the_most_spare_column_goes_first_and_one_that_is_not_spare_never(room, kept):
    assert fit_columns(room, 1, LEAST, SPARE) == dict.fromkeys(kept, 4)


def test_wishes_share_what_is_left_in_their_order_and_bring_no_dropped_column_back():
    assert fit_columns(13, 1, LEAST, SPARE, [("c", 2), ("b", 7), ("a", 9)]) == {"a": 5, "b": 7}


def test_a_whole_wish_that_does_not_fit_leaves_the_room_to_a_later_one():
    wishes = [("wide", 6), ("none", 0), ("narrow", 5)]
    assert fit_columns(10, 1, {"a": 4}, {}, wishes, in_part=False) == {"a": 4, "narrow": 5}
