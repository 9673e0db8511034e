"""The benchmarks' referee. No speed is judged here."""

import os
from functools import partial
from unittest import mock

import pytest

from benchmarks.sides import Disagreement, Inputs, Row, compare


def side(name, outcome, inputs, turns):
    while True:
        with (inputs.scratch / "order").open("a") as file:
            file.write(name)
        turns.end(1, outcome)


def test_sides_take_turns_and_are_not_timed_unless_they_agree(tmp_path):
    def run(outcome):
        sides = {"ours": partial(side, "o", 1), "eager": partial(side, "e", outcome)}
        with mock.patch.dict(os.environ):
            return compare(Row(work="", target=1, sides=sides, turns=2), Inputs(tmp_path, "", tmp_path, False))

    assert [len(each["speeds"]) for each in run(1).values()] == [2, 2]
    with pytest.raises(Disagreement):
        run(2)
    assert (tmp_path / "order").read_text() == "oeoeoe" + "oe"
