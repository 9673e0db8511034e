"""The warmup-stable-decay schedule against hand calculations."""

import pytest

from gptbert.train.optim import Schedule


@pytest.mark.parametrize(
    ("shape", "decay"), [("linear", {81: 1.91, 85: 1.55, 90: 1.1}), ("sqrt", {85: 1.1, 96: 2 - 1.8 * 0.8**0.5})]
)
def test_it_warms_up_stays_and_decays_to_the_floor(shape, decay):
    schedule, rates = Schedule("wsd", 2.0, 10, 100, 0.1, 80, shape), {0: 0.2, 9: 2, 80: 2, 100: 0.2, 500: 0.2} | decay
    assert {done: schedule(done) for done in rates} == pytest.approx(rates)


@pytest.mark.parametrize("shape", ["linear", "sqrt"])
@pytest.mark.parametrize("decay_from", [3, 7, 41])
def test_before_the_decay_it_gives_the_floats_of_a_constant_trunk(shape, decay_from):
    trunk, branch = Schedule("constant", 3e-4, 7.5, 45, 0.3), Schedule("wsd", 3e-4, 7.5, 60, 0.3, decay_from, shape)
    same = [done for done in range(61) if branch(done) == trunk(done)]
    assert same == list(range(max(7, decay_from) + 1))
