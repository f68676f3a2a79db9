"""The report's statistics, against values worked out on paper and against rliable's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_runs import raw, variants, write_scores

from benchmark.games import ATARI_5, SETS
from benchmark.report import stats, tables
from benchmark.report.comparison import Comparison

# (games, seeds), in percent. The values that they are held to below came from rliable 1.2.0.
X = np.array([[(7 * g * g + 13 * s * s + 29 * g * s) % 47 * 4.0 - 10 for s in range(5)] for g in range(6)])
Y = np.array([[(11 * g * g + 5 * s * s + 17 * g * s) % 47 * 4.0 - 10 for s in range(4)] for g in range(6)])


def aggregates(percents):
    return stats.aggregates({game: stats.normalise(game, raw(game, *values)) for game, values in percents.items()})


def test_the_aggregates_match_values_worked_out_on_paper():
    """Game means 15, 50 and 400. The middle six runs are 20, 20, 30, 40, 60 and 80. Nine fall short by 740 in all."""
    found = aggregates({"Pong": (0, 10, 20, 30), "Breakout": (20, 40, 60, 80), "Alien": (-100, 100, 600, 1000)})
    values = {name: estimate.value for name, estimate in found.items()}
    assert values == pytest.approx({"Median": 50, "Mean": 155, "IQM": 250 / 6, "Optimality gap": 740 / 12})
    assert stats.normalise("Breakout", [1.7, 30.5, 59.3]) == pytest.approx([0, 100, 200])


def test_the_aggregates_and_their_intervals_are_rliables():
    found = stats.aggregates(dict(zip("abcdef", X, strict=True))).values()
    assert [estimate.value for estimate in found] == pytest.approx([51.6, 51, 54.53333333, 50.6])
    intervals = [(35.2, 67.2), (31.25, 69.75), (39.47, 69.6), (38.07, 63.4)]  # from its 20,000 resamples
    assert np.array([estimate.interval for estimate in found]) == pytest.approx(np.array(intervals), abs=1)


def test_the_profile_and_its_band_are_rliables():
    found = stats.profile(X, np.array([0, 50, 101, 150]))
    assert [30 * estimate.value for estimate in found] == pytest.approx([26, 16, 5, 1])
    bands = np.array([(23, 29), (11, 21), (2, 8), (0, 3)])
    assert 30 * np.array([estimate.interval for estimate in found]) == pytest.approx(bands, abs=1.01)


def test_the_probability_of_improvement_is_rliables():
    found = stats.improvement(list(zip(X, Y, strict=True)))
    assert found.value == pytest.approx(0.42916666666)
    assert found.interval == pytest.approx((0.2667, 0.5875), abs=0.015)


def test_the_second_variant_improves_on_the_first_with_probability_three_quarters():
    """P1. Pong: 7 wins and a tie in 9 pairs. Qbert: 6 wins."""
    write_scores("a", {"Pong": (1.5, 2.5, 3.5), "Qbert": (400, 500, 600)})
    write_scores("b", {"Pong": (2.5, 4.5, 5.5), "Qbert": (300, 700, 800), "Alien": (1, 2, 3)})
    _, forwards, backwards = tables.improvement_records(Comparison(variants()))
    assert (forwards[:4], backwards[:4]) == (("b", "a", 2, 0.75), ("a", "b", 2, 0.25))
    assert backwards[4:] == pytest.approx((1 - forwards[5], 1 - forwards[4]))


def test_a_lower_cost_is_an_improvement():
    write_scores("a", {"Queue-v0": (5, 6)}, reward_scale=-1.0)
    write_scores("b", {"Queue-v0": (1, 2)}, reward_scale=-1.0)
    assert Comparison(variants()).improvements[0].estimate.value == 1
    assert [type(cell).__name__ for cell in tables.scores(variants()).rows[1][1:]] == ["str", "Bold"]


def test_atari_5():
    """log10(1 + h) is 2, 0, 2, 3 and 0, so the sum is 0.7640 + 0.6216 + 0.3723."""
    percents = {"Qbert": 0, "BattleZone": 99, "DoubleDunk": -50, "NameThisGame": 99, "Phoenix": 999, "Pong": 7}
    found = aggregates({game: (h - 1, h + 1) for game, h in percents.items()})
    assert found["Atari-5"].value == pytest.approx(10**1.7579 - 1)
    assert set(ATARI_5) < set(SETS["atari57"]) and len(SETS["atari57"]) == 57


def test_atari_5_is_withheld_below_the_agents_that_it_was_fitted_to():
    """P5."""
    write_scores("short", {game: raw(game, 20) for game in ATARI_5})
    write_scores("long", {game: raw(game, 200) for game in ATARI_5})
    comparison = Comparison(variants())
    assert [name for name, found in comparison.aggregates.items() if "Atari-5" in found] == ["long"]
    assert comparison.notes == ["short has no Atari-5 estimate, which holds only for a median above 40%"]


def test_the_bootstrap_resamples_seeds_within_each_game():
    """Three games of 0 or 100: six draws, all of one kind with chance 1/64, which is under 2.5%; five, 6/64."""
    games = ("Pong", "Breakout", "Alien")
    assert aggregates(dict.fromkeys(games, (0, 100)))["Mean"].interval == pytest.approx((100 / 6, 500 / 6))
    steady = aggregates({game: (50 * i, 50 * i) for i, game in enumerate(games)})
    assert steady["Mean"].interval == pytest.approx((50, 50))
    assert aggregates({"Pong": [3.0]})["Mean"].interval is None
    assert stats.improvement([(np.array([1.0]), np.array([0.0, 2.0]))]) == (0.5, None)


@given(st.lists(st.lists(st.floats(-1e3, 1e4), min_size=4, max_size=4), min_size=1, max_size=6))
def test_the_iqm_is_the_mean_of_the_middle_half(scores):
    ordered = sorted(score for game in scores for score in game)
    assert stats.iqm(np.array(scores)) == pytest.approx(np.mean(ordered[len(scores) : -len(scores)]), abs=1e-6)
