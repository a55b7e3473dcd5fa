"""The engine against an exhaustive search over nodes and rank orders, timed by the reference model."""

from statistics import mean

import pytest

from tests.support.exact import judge


@pytest.mark.parametrize(
    "seed", [282, 402, 634], ids=["off its first rails", "on whole islands", "two on one node"]
)
def test_the_best_placement_is_found_where_it_is_unlike_the_first_choice(seed):
    assert judge(seed).network_gap < 0.005


@pytest.mark.parametrize(
    ("cases", "min_feasible"), [(140, 90), pytest.param(770, 500, marks=pytest.mark.slow)]
)
def test_small_placements_are_found_whenever_they_exist_and_cost_nearly_the_least(cases, min_feasible):
    verdicts = [judge(seed) for seed in range(cases)]
    assert [seed for seed, each in enumerate(verdicts) if each.found != each.exists] == []
    gaps = [each.gap for each in verdicts if each.exists]
    assert len(verdicts) > len(gaps) >= min_feasible
    assert min(gaps) > -1e-9, "the exhaustive search missed what the engine found"
    assert mean(gaps) <= 0.02
    assert max(gaps) <= 0.10
    # Time inside the workers is the same on every placement, and must not hide a poor choice.
    network_gaps = [each.network_gap for each in verdicts if each.exists]
    assert mean(network_gaps) <= 0.02
    assert max(network_gaps) <= 0.10
