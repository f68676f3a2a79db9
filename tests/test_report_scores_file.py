"""--scores: a file as people save it gives the clean file's scores, or a message that names the cause."""

from pathlib import Path

import pytest

from benchmark.report.scores_file import read_variants
from benchmark.report.variants import Variant
from common.errors import UsageError

HEADER = "algorithm,game,seed,score\n"
CLEAN = HEADER + "PPO é,Pong,1,-20.5\nPPO é,MsPacman,2,1234.5\n"
SEMICOLONS = CLEAN.replace(",", ";")


def read(content, ours=()):
    Path("scores.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return {variant.name: variant.scores for variant in read_variants([Path("scores.csv")], list(ours))}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(HEADER, " Algorithm,GAME ,Seed,Score\n,,,\n\n"),
        "Our baselines; March\n\nsep=,\n" + CLEAN,
        SEMICOLONS.replace(".", ","),
        SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
        SEMICOLONS.replace(".", ",").replace("1234", "1\xa0234"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace("1234.5", '"1234,5"').replace("-20.5", '"-20,5"'),
        CLEAN.replace("-20.5", "\N{MINUS SIGN}2.05E+01").replace(",1,", ",1.0,"),
        CLEAN.replace("é", "e\u0301", 1),
        CLEAN.replace("Pong", "pong").replace("MsPacman", "ms_pacman"),
        CLEAN.replace("Pong", "PongNoFrameskip-v4").replace("MsPacman", "ALE/MsPacman-v5"),
        CLEAN.replace("Pong", "Pong-v5").replace("MsPacman", "Ms. Pac-Man"),
        ",score,seed,note,game,algorithm\n0,-20.5,1,x,Pong,PPO é\n1,1234.5,2,,MsPacman,PPO é",
    ],
)
def test_these_forms_give_the_clean_files_scores(content):
    assert read(content) == {"PPO é": {"Pong": {1: -20.5}, "MsPacman": {2: 1234.5}}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no row that names the columns"),
        (CLEAN.replace("seed", "run"), "no row that names the columns algorithm, game, seed, score"),
        (HEADER, "no rows below its header"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.replace("score\n", "score,Score\n"), "two columns named score"),
        (CLEAN.replace(".", ","), "line 2 has more cells than the header"),
        (CLEAN.replace("score\n", "score,\n").replace(".", ","), "line 2 has more cells than the header"),
        (HEADER + 'a,Pong,1,"1,234"', "could be 1234 or 1.234"),
        (HEADER.replace(",", ";") + "a;Pong;1;1.234", "could be 1.234 or 1234"),
        (SEMICOLONS.replace("1234.5", "1234,5"), "line 3.*another decimal mark"),
        (CLEAN.replace("1234.5", "NaN"), "line 3: the score 'NaN' is not a number"),
        (CLEAN.replace("1234.5", "1e999"), "not a number"),
        (CLEAN.replace("1234.5", "12 ± 3"), "not a number"),
        (CLEAN.replace("1234.5", ""), "line 3 has no score"),
        (CLEAN + "Total,,,1214", "line 4 has no game or seed"),
        (CLEAN.replace("Pong", "Pnog"), "did you mean Pong"),
        (CLEAN.replace("Pong", "PnogNoFrameskip-v4"), "did you mean Pong"),
        (CLEAN.replace(",1,", ",mean,"), "'mean' is not a whole number"),
        (CLEAN + "PPO é,pong,1,3", "second score for Pong, seed 1"),
        (CLEAN.replace("PPO", "ppo", 1), "use one spelling"),
        (CLEAN.replace("PPO", "PPO\0"), "control character"),
        (CLEAN.replace("PPO é", "ours"), "also a label of the runs"),
    ],
)
def test_these_forms_are_refused_with_their_cause(content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content, [Variant("ours")])


def test_other_tasks_keep_their_ids():
    ours = Variant("ours", games={"CartPole-v1": []})
    found = read(HEADER + "a,cartpole-v1,1,366.928\na,MinAtar/Breakout-v1,1,7", [ours])
    assert found == {"a": {"CartPole-v1": {1: 366.928}, "MinAtar/Breakout-v1": {1: 7}}}
