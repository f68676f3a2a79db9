"""The grid, with real runs, processes and signals. benchmark/slurm-check.sh does the same on Slurm."""

import csv
import json
import shlex
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import A2C, DQN, ROOT, alive, checkpoints, column, main, read, run, started, wait_for_step, wait_until
from made_up_runs import records

import cli
from benchmark.games import SETS, atari_game
from benchmark.grid import earlier, plan, queues
from benchmark.grid import main as grid
from benchmark.report.folders import last_step
from common import machine
from common.errors import UsageError

GRID = [sys.executable, "-m", "benchmark.grid"]
QUICK = "--no-cuda --hidden-size 16 --eval-episodes 2 --log-frequency 100"
SHORT = f"{QUICK} --total-timesteps 800"
ODD = "n=3; $(touch oops) & 'x'"


@pytest.fixture(autouse=True)
def importable(monkeypatch, own_folder):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(autouse=True)
def described_once(monkeypatch):
    """Within a test, the same script says the same of the same flags, and need not be started again."""
    answers, describe = {}, plan.describe

    def remembering(label, line, env_id):
        key = Path(line[0]).read_text(), *line, env_id
        return answers.get(key) or answers.setdefault(key, describe(label, line, env_id))

    monkeypatch.setattr(plan, "describe", remembering)


def cartpole(line, *seeds, **options):
    with mock.patch("benchmark.report.drawing.save"):  # figures are slow, and the first test has them
        return grid.main([("a", line)], ["CartPole-v1"], seeds, Path("grid"), Path("out"), **options)


def test_a_grid_that_is_stopped_goes_on_and_writes_its_report(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    shutil.copytree(ROOT / "common", "my paper/common")
    shutil.copy(DQN.__file__, "my paper/edited.py")
    mine = f"'my paper/edited.py' {QUICK} --total-timesteps 2000 --buffer-size 999 --learning-starts 99"
    words = [*GRID, "--variant", ODD, mine, "--variant", "a2c", f"a2c_atari {QUICK} --total-timesteps 16000"]
    words += ["--games", "CartPole-v1", "--seeds", "1", "2", "--runs", "grid"]
    first = Path("grid", plan.folder_name(ODD), "CartPole-v1/seed-1")

    with started(words) as process:
        wait_for_step(first, 200)
        family = process.children(recursive=True)
        for member in (process, *family):  # as a terminal does
            member.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, "")
    assert "the same command goes on" in output and not alive(family)
    assert checkpoints(first) and not (first / "result.json").exists()

    again = run(words)
    assert again.returncode == 0, again.stderr
    assert "Resuming" in (first / "output.log").read_text()
    assert column(first, "global_step") == sorted(column(first, "global_step"))
    scores = {row["variant"]: row for row in csv.DictReader(Path("grid/report/scores.csv").read_text().splitlines())}
    returns = [sum(read(first.with_name(f"seed-{seed}"))["eval_returns"]) / 2 for seed in (1, 2)]
    assert (float(scores[ODD]["mean"]), scores["a2c"]["seeds"]) == (sum(returns) / 2, "2")
    assert "Left out" not in Path("grid/report/scores.md").read_text() and not Path("oops").exists()
    assert all(Path("grid/report", name).stat().st_size for name in ("curves-time.pdf", "curves-steps.png"))
    assert len(list(Path("grid").glob("*/*/seed-*/finished.txt"))) == 4


def test_a_failed_run_is_listed_and_stops_no_other(capsys):
    good = f"a2c_atari {SHORT}"
    variants = [("bad", f"{good} --learning-rate 1e30 --max-grad-norm inf"), ("good", good)]
    assert grid.main(variants, ["CartPole-v1"], (1,), Path("grid")) == 1
    output, errors = capsys.readouterr()
    assert "Failed: bad, CartPole-v1, seed 1: exit status 1; error: training diverged" in errors
    assert "seed-1 is unfinished" in output and read("grid/good/CartPole-v1/seed-1")["global_step"] == 800


def test_a_mended_script_never_gets_the_old_codes_table():
    """W1."""
    cli.copy(Path(A2C.__file__), Path("paper"))
    script, first = Path("paper/a2c_atari.py"), Path("grid/a/CartPole-v1/seed-1")
    assert cartpole(f"{script} {SHORT}", 1) == 0
    script.write_text(script.read_text() + "\n# A comment is no other code.\n")
    assert cartpole(f"{script} {SHORT}", 1, dry_run=True) == 0
    (old,) = (row["code"] for row in records("seeds.csv"))

    script.write_text(script.read_text().replace("\ndef train(", "\nMENDED = True\n\n\ndef train("))
    with pytest.raises(UsageError, match=f"had the code {old}.*--stale rerun.*--stale keep"):
        cartpole(f"{script} {SHORT}", 2)
    assert not first.with_name("seed-2").exists()

    assert cartpole(f"{script} {SHORT}", 1, 2, stale="keep") == 0
    (new,) = {row["code"] for row in records("seeds.csv")} - {old}
    assert {row["variant"] for row in records("scores.csv")} == {f"a (code={old})", f"a (code={new})"}
    assert cartpole(f"{script} {SHORT}", 1, 2, stale="keep", pool_code=True) == 0
    assert [(row["variant"], row["seeds"]) for row in records("scores.csv")] == [("a", "2")]

    before, untouched = read(first), (first.with_name("seed-2") / "result.json").stat().st_mtime_ns
    assert cartpole(f"{script} {SHORT}", 1, 2, stale="rerun") == 0
    assert [(row["algorithm"], row["code"]) for row in records("seeds.csv")] == [("a", new)] * 2
    assert [read(path) for path in Path("grid/.stale").glob("*/a/*/seed-*")] == [before]
    assert (first.with_name("seed-2") / "result.json").stat().st_mtime_ns == untouched


def test_a_finished_grid_refuses_other_training_and_takes_other_evaluation(capsys):
    line, first = f"a2c_atari {SHORT}", Path("grid/a/CartPole-v1/seed-1")
    assert cartpole(line, 1) == 0
    assert cartpole(line, 1, dry_run=True) == 0 and "1 runs, of which 1 are finished" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"--gamma was 0.99, not 0.5.*another label"):  # L6
        cartpole(f"{line} --gamma 0.5", 2, 1)
    with pytest.raises(UsageError, match="--stop-at"):  # W2
        cartpole(f"{line} --stop-at 80", 2)
    assert not first.with_name("seed-2").exists()

    assert cartpole(f"{line} --eval-greedy --eval-episodes 5", 1) == 0  # W11
    assert [(row["episodes"], row["steps"]) for row in records("seeds.csv")] == [("5", "800")]
    assert "5 evaluation episodes of its final network (policy: greedy)" in Path("out/method.md").read_text()


def test_runs_from_before_code_was_recorded_are_stale():
    cell = plan.Cell("a", "PongNoFrameskip-v4", 1, ["s"], {"code_hash": "abc"}, Path("grid"))
    cell.folder.mkdir(parents=True)
    (cell.folder / "config.json").write_text('{"env_id": "PongNoFrameskip-v4", "git_commit": "1d7667b00"}')
    with pytest.raises(UsageError, match="had the code commit 1d7667b, and it is now abc"):
        earlier.check([cell], Path("grid"), None)
    assert earlier.check([cell], Path("grid"), "rerun") == [cell.folder]


def test_a_closed_output_loses_no_run_and_a_hang_up_saves_the_rest():
    words = [*GRID, "--variant", "short", f"a2c_atari {SHORT}", "--variant", "long", f"a2c_atari {QUICK}"]
    with started([*words, "--games", "CartPole-v1", "--seeds", "1", "--runs", "grid", "--parallel", "1"]) as process:
        process.stdout.close()
        wait_until(lambda: process.poll() is not None or last_step(Path("grid/long/CartPole-v1/seed-1")) >= 200)
        family = process.children(recursive=True)
        for member in (process, *family):  # as when ssh drops
            member.send_signal(signal.SIGHUP)
        assert (process.wait(60), process.stderr.read(), alive(family)) == (129, "", [])
    assert Path("grid/short/CartPole-v1/seed-1/finished.txt").exists()
    assert checkpoints("grid/long/CartPole-v1/seed-1")


@pytest.mark.parametrize("command", ["grid", "report"])
def test_ctrl_c_while_a_command_starts_gives_no_traceback(command):
    with started([sys.executable, "-X", "importtime", "-m", f"benchmark.{command}", "--help"]) as process:
        next(line for line in process.stderr if "numpy" in line)
        process.send_signal(signal.SIGINT)
        assert ("Traceback" in process.stderr.read(), process.wait()) == (False, 130)


@pytest.mark.thorough
def test_runs_save_and_stop_when_the_grid_is_killed():
    words = [*GRID, "--variant", "a", f"a2c_atari {QUICK}", "--games", "CartPole-v1", "--seeds", "1", "--runs", "grid"]
    with started(words) as process:
        wait_for_step("grid/a/CartPole-v1/seed-1", 200)
        family = process.children(recursive=True)
        second = run(words)
        assert (second.returncode, "in use" in second.stderr) == (2, True)
        process.kill()
        process.wait()
        wait_until(lambda: not alive(family), 20)
    assert checkpoints("grid/a/CartPole-v1/seed-1")


def test_a_dry_run_prints_commands_and_needs_and_writes_nothing(capsys):
    assert grid.main([(ODD, "dqn_per_nstep.py --n-step 5")], ["atari5", "pong"], (7,), dry_run=True, sticky=True) == 0
    _, *lines, total = capsys.readouterr().out.splitlines()
    assert len(lines) == 6 and not list(Path().iterdir())
    words = shlex.split(lines[-1], comments=True)
    assert words[1:-1] == [DQN.__file__, "--n-step", "5", "--env-id=ALE/Pong-v5", "--seed=7", f"--exp-name={ODD}"]
    assert "About 8.1 GB of memory" in total


def test_runs_wait_for_memory_and_share_cores_and_gpus(monkeypatch):
    config = {"num_envs": 1, "weight_bytes": 0, "frame_bytes": 7000, "gpus": 2, "device": None}
    config["total_timesteps"] = 10**7
    sizes = (10**6, 10**6, 0)
    cells = [plan.Cell("a", "x", i, ["s"], config | {"buffer_size": size}, Path()) for i, size in enumerate(sizes)]
    monkeypatch.setattr(machine, "usable_cores", lambda: 7)
    monkeypatch.setattr(machine, "free_memory", lambda: 12e9)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    queue = queues.Local(cells, Path("logs"), None, None)
    monkeypatch.setattr(queue.executor, "submit", lambda job: job)
    queue.advance()
    assert [(cell.seed, *job.environment.values()) for cell, job in queue.running.values()] == [
        (0, "2", "0"),
        (2, "2", "1"),
    ]


@pytest.mark.parametrize(
    ("free", "flags", "gpus"),
    [
        ([24e9, 12e9], "", ["0", "0", "1"]),  # a buffer takes 7.1 GB, and the run 3 more
        ([24e9, 12e9], "--device cuda:1", ["0,1"]),
        ([80e9], "", ["0"] * 7),
        ([4e9], "", ["0"] * 3),  # the buffers stay on the host
        ([24e9], "--no-cuda", ["0"] * 10),
    ],
)
def test_runs_wait_for_room_on_a_gpu(monkeypatch, capsys, free, flags, gpus):
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(free))
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda gpu: (free[gpu], None))
    monkeypatch.setattr(machine, "free_memory", lambda: 1e12)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(DQN, ["--dry-run", *flags.split()]) == 0
    config = json.loads(capsys.readouterr().out)
    queue = queues.Local([plan.Cell("a", "x", i, ["s"], config, Path()) for i in range(10)], Path("logs"), 1, 10)
    monkeypatch.setattr(queue.executor, "submit", lambda job: job)
    queue.advance()
    assert sorted(job.environment["CUDA_VISIBLE_DEVICES"] for _, job in queue.running.values()) == gpus


@pytest.mark.parametrize(
    ("variants", "options", "cause"),
    [
        ([("a", "a2c_atari")], {"games": ["Brekout"]}, "did you mean Breakout"),
        ([("a", "a2c_atari")], {"games": ["Pong", "ALE/Brekout-v5"]}, "did you mean Breakout"),
        ([("a", "a2c_atari")], {"games": ["Pendulum-v1"]}, "continuous actions"),
        ([("a", "a2c_atari --gamma 2")], {}, "--gamma must be"),
        ([("a", "a2c_atari --seed=3")], {}, "give --seeds"),
        ([("a", "a2c_atari --exp_name 'b")], {}, "No closing quotation"),
        ([("a", "ppo.py")], {}, "no script ppo.py"),
        ([("a", "a2c_atari"), ("A", "a3c_async")], {}, "label of its own"),
        ([], {}, "at least one"),
        ([("a", "a2c_atari")], {"seeds": (-1,)}, "--seeds"),
        ([("a", "a2c_atari")], {"parallel": 0}, "--parallel"),
        ([("a", "a2c_atari")], {"sbatch": ("partition=gpu",)}, "without --slurm"),
    ],
)
def test_bad_input_is_refused_before_any_run(variants, options, cause):
    with pytest.raises(UsageError, match=cause):
        grid.main(variants, **{"games": ["Pong"]} | options)
    assert not list(Path().iterdir())


def test_the_57_games_have_ids_that_the_scripts_take():
    ids = plan.env_ids(["atari57", "space_invaders,PONG"], sticky=False)
    assert list(map(atari_game, ids)) == SETS["atari57"]
    surround = ids[SETS["atari57"].index("Surround")]  # for which ale-py has no v4 id
    assert plan.describe("a", [DQN.__file__], surround)["protocol"]["sticky_actions"] == 0
