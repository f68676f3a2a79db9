"""The report: its statistics, what it refuses to pool, and that labels stay text."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import run
from hypothesis import given
from hypothesis import strategies as st

from benchmark import formats, keep, plots, report, stats
from benchmark.collect import find_runs, read_training, sort_runs
from benchmark.games import ATARI_5, RANDOM_AND_HUMAN, SETS
from common.errors import Refused

PROTOCOL = {
    "sticky_actions": 0.0,
    "noop_max": 30,
    "fire_at_reset": True,
    "full_action_space": False,
    "terminal_on_life_loss": True,
    "frame_skip": 4,
    "max_episode_steps": 27_000,
    "eval_policy": "sampled",
}


def write_run(label, game, seed, returns, steps=1000, protocol=(), result=(), **config):
    path = Path("runs", f"run-{len(list(Path().glob('runs/run-*'))):03d}")
    path.mkdir(parents=True)
    shared = {"script": "a2c_atari", "env_id": game if "-v" in game else f"{game}NoFrameskip-v4", "seed": seed}
    settings = {"exp_name": label, "total_timesteps": steps, "learning_rate": 0.1, "format_version": 1}
    settings |= {"run_dir": str(path), "versions": {"torch": "2.13.0"}, "frame_stack": 4, "clip_rewards": True}
    (path / "config.json").write_text(json.dumps(shared | settings | config))
    games = [{"global_step": steps * i // 10, "wall_seconds": i, "charts/episodic_return": i} for i in range(1, 11)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in games))
    if returns is not None:
        ending = {"global_step": steps, "eval_returns": returns, "train_return_last100": 5.5}
        ending["protocol"] = PROTOCOL | dict(protocol)
        (path / "result.json").write_text(json.dumps(shared | ending | dict(result)))
    return path


def variants():
    runs, left_out = find_runs(Path("runs").resolve())
    return sort_runs(runs, {label for label, _ in left_out})[0]


def table(text):
    return list(csv.DictReader(text.splitlines()))


def raw(game, *percents):
    random, human = RANDOM_AND_HUMAN[game]
    return [random + (human - random) * percent / 100 for percent in percents]


def test_the_statistics_match_values_worked_out_on_paper():
    """Game means 15, 50 and 400. Of the twelve runs, the middle six are 20, 20, 30, 40, 60 and 80."""
    scores = {"Pong": (0, 10, 20, 30), "Breakout": (20, 40, 60, 80), "Alien": (-100, 100, 600, 1000)}
    found = stats.aggregates({game: raw(game, *percents) for game, percents in scores.items()})
    values = {name: estimate.value for name, estimate in found.items()}
    assert values == pytest.approx({"Median": 50, "Mean": 155, "IQM": 250 / 6})
    assert stats.normalise("Breakout", [1.7, 30.5, 59.3]) == pytest.approx([0, 100, 200])


def test_atari_5():
    """log10(1 + h) is 1, 0, 2, 3 and 0, so the sum is 0.3820 + 0.6216 + 0.3723."""
    percents = {"Qbert": 0, "BattleZone": 9, "DoubleDunk": -50, "NameThisGame": 99, "Phoenix": 999, "Pong": 7}
    found = stats.aggregates({game: raw(game, h - 1, h + 1) for game, h in percents.items()})
    assert found["Atari-5"].value == pytest.approx(10**1.3759 - 1)
    assert set(ATARI_5) < set(SETS["atari57"]) and len(SETS["atari57"]) == 57


def test_the_bootstrap_resamples_seeds_within_each_game():
    """Three games of 0 or 100: six draws, all of one kind with chance 1/64, which is under 2.5%; five, 6/64."""
    games = ("Pong", "Breakout", "Alien")
    assert stats.aggregates({g: raw(g, 0, 100) for g in games})["Mean"].interval == pytest.approx((100 / 6, 500 / 6))
    steady = stats.aggregates({game: raw(game, 50 * i, 50 * i) for i, game in enumerate(games)})
    assert steady["Mean"].interval == pytest.approx((50, 50))
    assert stats.aggregates({"Pong": [3.0]})["Mean"].interval is None


@given(st.lists(st.lists(st.floats(-1e3, 1e4), min_size=4, max_size=4), min_size=1, max_size=6))
def test_the_iqm_is_the_mean_of_the_middle_half(scores):
    ordered = sorted(score for game in scores for score in game)
    assert stats.iqm(np.array(scores)) == pytest.approx(np.mean(ordered[len(scores) : -len(scores)]), abs=1e-6)


def test_a_score_is_the_mean_over_seeds_of_each_runs_mean():
    write_run("a", "Pong", 1, [1, 3])
    write_run("a", "Pong", 2, [4, 8], device="cuda", track=True, result={"global_step": 1013})
    shown, text = report.score_tables(variants())
    assert shown.rows == [["Game", "a"], ["Pong", "4.00 ± 2.83 (2)"]]
    assert table(text) == [{"game": "Pong", "variant": "a", "mean": "4.0", "std": str(math.sqrt(8)), "seeds": "2"}]


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"learning_rate": 0.2}, "learning_rate=0.2"),
        ({"my_own_flag": 3}, "my_own_flag=3"),
        ({"protocol": {"sticky_actions": 0.25}}, "sticky_actions=0.25"),
        ({"protocol": {"eval_policy": "greedy"}}, "eval_policy=greedy"),
        ({"result": {"global_step": 503, "stop_at": 500}}, "steps=500"),
        ({"result": {"eval_returns": [1, 2]}}, "eval_games=2"),
    ],
)
@pytest.mark.parametrize("game", ["Pong", "Breakout"])
def test_runs_that_differ_are_never_pooled(difference, named, game):
    write_run("a", "Pong", 1, [1])
    write_run("a", game, 2, [2], **difference)
    first, second = sorted(variants(), key=lambda variant: variant.example.seed)
    assert (len(first.runs), len(second.runs), second.name) == (1, 1, f"a ({named})")


def test_a_run_from_before_a_switch_was_added_has_it_off():
    write_run("a", "Pong", 1, [1])
    write_run("a", "Pong", 2, [2], orthogonal_init=False)
    write_run("a", "Pong", 3, [3], orthogonal_init=True)
    assert [[run.seed for run in variant.runs] for variant in variants()] == [[1, 2], [3]]


def test_kept_runs_share_a_line_only_if_their_settings_are_equal(monkeypatch):
    drawn = {}
    monkeypatch.setattr(keep, "RESULTS", Path("results"))
    monkeypatch.setattr(plots, "draw", lambda curves, *_: drawn.update(curves))
    rates = {1: 0.1, 2: 0.1, 3: 0.2}
    keep.main("pong", [write_run("a", "Pong", seed, [0], preset="fast", learning_rate=rates[seed]) for seed in rates])
    lines = drawn["PongNoFrameskip-v4"]
    assert {name: len(seeds) for name, seeds in lines.items()} == {
        "a2c_atari, fast (learning_rate=0.1)": 2,
        "a2c_atari, fast (learning_rate=0.2)": 1,
    }
    assert lines["a2c_atari, fast (learning_rate=0.2)"][0][:, [0, 2]].tolist() == [[100 * i, i] for i in range(1, 11)]


def test_kept_runs_that_are_not_plotted_are_named(monkeypatch, capsys):
    monkeypatch.setattr(keep, "RESULTS", Path("results"))
    first = write_run("a", "Pong", 1, [0], preset="fast")
    again = shutil.copytree(first, Path("again"))
    unscored = write_run("a", "Pong", 2, [], preset="fast")
    keep.main("pong", [first, again, unscored])
    notes = capsys.readouterr().out
    assert f"{unscored.name} has no evaluation games" in notes
    assert "repeats the settings and seed" in notes and "again" in notes


def test_tasks_with_their_own_defaults_share_a_column():
    write_run("a", "Pong", 1, [1])
    write_run("a", "CartPole-v1", 1, [9], protocol={"frame_skip": 1})
    assert report.score_tables(variants())[0].rows == [["Game", "a"], ["CartPole-v1", "9.00 (1)"], ["Pong", "1.00 (1)"]]
    assert report.aggregate_tables(variants())[0].rows[1][:3] == ["a", "1", "1"]


def test_unfinished_missing_and_repeated_runs_are_named_and_not_averaged():
    for seed in (1, 2):
        write_run("whole", "Pong", seed, [seed])
    shutil.copytree(write_run("gaps", "Pong", 1, [10]), "runs/copy")
    unfinished, unscored = write_run("gaps", "Pong", 2, None), write_run("gaps", "Pong", 3, [])
    damaged = write_run("gaps", "Pong", 5, [1])
    (damaged / "result.json").write_text("{")
    cell = {"label": "gaps", "env_id": "PongNoFrameskip-v4", "seed": 4}
    Path("runs/grid.json").write_text(json.dumps({"gone": cell, unfinished.name: cell | {"seed": 2}}))
    report.main(Path("runs"), Path("out"))

    page = Path("out/scores.md").read_text()
    assert "| Pong | 10.0 (1) | 1.50 ± 0.71 (2) |" in page
    for note in (f"{unfinished} is unfinished, at step 1,000", f"{unscored} has no eval", f"{damaged} cannot be read"):
        assert note in page
    assert "seed 4 is missing" in page and "seed 2 is missing" not in page and "repeats the settings and seed" in page
    assert "gaps has no human-normalised scores" in page
    assert {row["variant"] for row in table(Path("out/aggregates.csv").read_text())} == {"whole"}
    assert "trained for 1,000 agent steps on Pong, with 2 seeds" in Path("out/method.md").read_text()


@pytest.mark.parametrize(
    ("steps", "protocol", "expected"),
    [
        (1_000_000, {"sticky_actions": 0.25, "terminal_on_life_loss": False}, {("9.00", "6.69"), ("9.00", "15.6")}),
        (1_000_000, {"sticky_actions": 0.25}, set()),
        (10_000_000, {"full_action_space": True}, set()),
        (999_000, {}, set()),
    ],
)
def test_published_scores_appear_only_where_the_protocol_matches(steps, protocol, expected):
    path = write_run("a", "Breakout", 1, [77], steps, protocol).resolve()
    rows = report.published_table(variants(), {path: read_training(path)}).rows[1:]
    assert {tuple(row[-2:]) for row in rows} == expected


def test_a_published_score_stands_beside_ours_of_the_same_kind():
    path = write_run("a", "Breakout", 1, [77], 10_000_000).resolve()
    rows = {row[2]: row[-2:] for row in report.published_table(variants(), {path: read_training(path)}).rows}
    assert (rows["SB3 Zoo A2C"], rows["PPO paper A2C"]) == (["77.0", "279.8"], ["5.50", "303.0"])


def test_curves_are_means_of_games_and_then_of_seeds():
    curve = read_training(write_run("a", "Pong", 1, [1]), points=2).curve
    assert curve.tolist() == [[300, 3, 3, 5], [800, 8, 8, 5]]
    points, scores = plots.band([curve, np.array([[400, 1, 0, 1], [900, 2, 10, 1]])], column=0)
    assert (points[[0, -1]].tolist(), scores[:, [0, -1]].tolist()) == ([400, 800], [[4, 8], [0, 8]])


LABELS = [r"=1+1 & 50% $x^2$ \input{a} #_~", "[λ] --n-step <b>|`é` 日", "_hidden $"]


def test_labels_stay_text():
    assert formats.latex_text("a_b & 5% --n") == r"a\_b \& 5\% -{}-n"
    assert formats.markdown_text("a|b <i> *c* _d_ e_f") == r"a\|b \<i\> \*c\* \_d\_ e_f"
    assert formats.as_csv([["=1", "@a", "-b", -1.5, 'c,"d"']]) == '\'=1,\'@a,\'-b,-1.5,"c,""d"""\r\n'


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_whatever_the_labels():
    for label in LABELS:
        for seed in (1, 2):
            write_run(label, "Breakout", seed, [seed], 10_000_000)
    write_run("short_of {one", "Pong", 1, None)
    report.main(Path("runs"), Path("out"))
    compiled = run(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex"], cwd="out")
    assert compiled.returncode == 0, compiled.stdout


def test_a_folder_without_runs_is_refused():
    write_run("a", "Pong", 1, None)
    with pytest.raises(Refused, match=r"no finished run.*unfinished"):
        report.main(Path("runs"))
    assert not Path("runs/report").exists()
