"""Stopping, killing and resuming, with real processes and signals."""

import os
import resource
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    A2C,
    A3C,
    ADQN,
    ASYNCHRONOUS,
    DQN,
    REPLAYING,
    alive,
    begun_before_the_oldest,
    checkpoints,
    column,
    command,
    each,
    load,
    main,
    read,
    rows,
    run,
    same,
    small,
    started,
    train,
    wait_for_step,
    wait_until,
)

from common import Run
from common.run.folder import FORMAT_VERSION

LONG = "--total-timesteps 1e7 --log-frequency 100"
HANG = (
    """--env-id probes:Faulty-v0 --env-kwargs '{"fault": "hang"}' --checkpoint-frequency 100 --total-timesteps 1000"""
)


def assert_no_stretch_repeats(folder):
    steps = column(folder, "global_step")
    assert steps == sorted(steps)
    logged = [row["global_step"] for row in rows(folder, "charts/SPS")]
    assert len(set(logged)) == len(logged)


@each()
def test_the_learner_is_restored_exactly(monkeypatch, script):
    """R2."""
    flags = f"--anneal-lr --log-frequency 20 {'--norm-rewards --noisy' if script is A2C else ''}"
    folder = train(script, f"{flags} --stop-at 300")
    assert read(folder)["global_step"] == 300
    saved, lines, start = load(checkpoints(folder)[-1]), rows(folder), Run.start

    def check(run, *arguments, **parts):
        start(run, *arguments, **parts)
        assert (run.step, run.seconds) == (300, saved["wall_seconds"])
        assert same(torch.get_rng_state(), saved["random"])
        assert run.parts.keys() >= {"network", "optimizer"} | ({"target", "replay"} if script in REPLAYING else set())
        assert all(same(dict(part.state_dict()), dict(saved[name])) for name, part in run.parts.items())
        assert not (folder / "result.json").exists()

    monkeypatch.setattr(Run, "start", check)
    train(script, flags)
    assert read(folder)["global_step"] == 600
    assert rows(folder)[: len(lines)] == lines
    assert column(folder, "charts/learning_rate") == sorted(column(folder, "charts/learning_rate"), reverse=True)
    assert read(folder)["train_return_last100"] == pytest.approx(torch.tensor(begun_before_the_oldest(folder)).mean())
    assert_no_stretch_repeats(folder)


@pytest.mark.parametrize(
    ("script", "extra"),
    [(A2C, "--noisy --norm-rewards"), (A2C, "--optimizer adam"), (ADQN, "--lstm"), (A3C, "--lstm")],
    ids=["a2c", "adam", "adqn", "a3c"],
)
def test_a_resume_between_two_episodes_changes_nothing(script, extra):
    """The environment has no randomness and its games fit the rollouts, so a resume has nothing to lose."""
    flags = f"--env-id probes:Doubling-v0 --num-steps 4 --total-timesteps 640 {extra}"
    train(script, f"{flags} --stop-at 320")
    assert same(load(train(script, flags) / "model.pt"), load(train(script, f"{flags} --run-dir whole") / "model.pt"))


@pytest.mark.parametrize("extra", ["", "--keep-positive 0.5 --temperature 1"])
def test_a_resume_of_dqn_is_an_unbroken_run_whose_environments_restart(monkeypatch, extra):
    """The unbroken run starts new episodes where the other is stopped, and saves and loads nothing."""
    flags = f"--env-id probes:Doubling-v0 --total-timesteps 640 --buffer-size 200 {extra}"
    shutil.move(train(DQN, f"{flags} --stop-at 320"), "moved")
    resumed = load(train(DQN, f"{flags} --run-dir moved") / "model.pt")
    assert load(checkpoints("moved")[-1])["optimizer"]["state"][0]["step"] == (640 - 64) / 4  # no second warm-up

    def add(replay, *step, real=DQN.Replay.add):
        real(replay, *step)
        if replay.steps == 320:  # between two episodes
            replay.start(step[-1])

    monkeypatch.setattr(DQN.Replay, "add", add)
    assert same(load(train(DQN, flags) / "model.pt"), resumed)


def test_without_its_buffer_a_run_warms_up_again():
    folder = train(DQN, "--no-checkpoint-replay --stop-at 300")
    assert not list(folder.glob("checkpoints/*.zst"))
    assert load(checkpoints(train(DQN))[-1])["optimizer"]["state"][0]["step"] == (600 - 2 * 64) / 4


@pytest.mark.parametrize(
    ("script", "number"),
    [(DQN, signal.SIGTERM), (A2C, signal.SIGUSR1), (ADQN, signal.SIGINT), (A3C, signal.SIGTERM), (A3C, signal.SIGUSR2)],
    ids=lambda value: getattr(value, "__name__", None) or value.name,
)
def test_a_signal_to_the_whole_job_saves_and_prints_how_to_resume(script, number):
    """R4."""
    workers = "--num-workers 2" if script in ASYNCHRONOUS else ""
    with started(command(script, f"{LONG} {workers} --exp-name 'a b' --run-dir None")) as process:
        wait_until(lambda: list(Path().glob("runs/*/config.json")))
        (folder,) = Path("runs").iterdir()
        wait_for_step(folder, 300)
        os.killpg(process.pid, number)
        output, errors = process.communicate(timeout=20)
    assert (process.returncode, errors) == (128 + number, "")
    (step,) = (load(path)["global_step"] for path in checkpoints(folder))
    assert step >= rows(folder)[-1]["global_step"]
    assert not (folder / "result.json").exists()

    resumed = run([*shlex.split(output.splitlines()[-1]), "--stop-at", str(step + 200)])
    assert f"Resuming {folder} at step {step:,}" in resumed.stdout
    assert read(folder)["global_step"] >= step + 200
    assert_no_stretch_repeats(folder)


def test_a_signal_during_the_final_evaluation_loses_no_training():
    flags = "--env-id probes:Constant-v0 --max-episode-steps 1e6"
    with started(command(A2C, f"{flags} --eval-episodes 1")) as process:
        wait_until(Path("run/model.pt").exists)
        process.terminate()
        assert process.wait(10) == 143
    weights = load("run/model.pt")
    assert same(load(train(A2C, flags) / "model.pt"), weights)
    assert read("run")["global_step"] == 600


@each(DQN, A3C)
def test_a_second_ctrl_c_quits_at_once(script):
    with started(command(script, HANG)) as process:
        wait_until(Path("hanging").exists)
        children = process.children()

        def interrupt():
            os.killpg(process.pid, signal.SIGINT)
            return process.poll() is not None

        wait_until(interrupt, seconds=5)
    assert process.returncode == 130
    assert load(checkpoints("run")[-1])["global_step"] == 600
    wait_until(lambda: not alive(children), seconds=10)


def test_a_kill_in_the_middle_of_a_save_leaves_the_checkpoint_before():
    """R3. The draft of the third checkpoint is a pipe that is never emptied, so the save is caught halfway."""
    folder = train(DQN, "--checkpoint-frequency 100 --stop-at 200 --hidden-size 256")
    draft = folder / "checkpoints" / "step-000000000300.pt.tmp"
    os.mkfifo(draft)
    with (
        started(command(DQN, "--checkpoint-frequency 100 --hidden-size 256 --log-frequency 20")) as process,
        draft.open("rb") as pipe,
    ):
        half = pipe.read(4096)
        process.kill()
    draft.unlink()
    draft.write_bytes(half)
    assert rows(folder)[-1]["global_step"] == 300
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 30')

    train(DQN, "--checkpoint-frequency 250 --hidden-size 256 --log-frequency 20")
    assert_no_stretch_repeats(folder)
    assert not draft.exists()


def test_a_full_disk_in_the_middle_of_a_save_leaves_the_checkpoint_before():
    """R3. A limit on file size fails a write halfway, as a full disk does."""
    flags = "--checkpoint-frequency 100 --keep-checkpoints 1 --hidden-size 256"
    (before,) = checkpoints(train(DQN, f"{flags} --stop-at 200"))
    Path("run/result.json").unlink()  # as if a signal had stopped it
    done = run(command(DQN, flags), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot write run/checkpoints/step-000000000300.pt")
    assert list(Path("run/checkpoints").glob("step-*")) == [before]
    assert read(train(DQN, flags))["global_step"] == 600


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["step-*", "frames-*"])
@pytest.mark.parametrize(
    "damage", [flip_a_byte, lambda path: os.truncate(path, path.stat().st_size - 2), lambda path: os.truncate(path, 0)]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(capsys, pattern, damage):
    flags = "--checkpoint-frequency 100 --log-frequency 20 --hidden-size 256"
    folder = train(DQN, f"{flags} --stop-at 300")
    damage(max(folder.glob(f"checkpoints/{pattern}")))
    train(DQN, flags)
    output = capsys.readouterr().out
    assert "step-000000000300.pt is damaged" in output and "Resuming run at step 200" in output
    assert [load(path)["global_step"] for path in checkpoints(folder)] == [200, 300, 400, 500, 600]
    assert_no_stretch_repeats(folder)


def test_a_checkpoint_never_runs_code_and_a_run_never_restarts_in_silence(capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    (path,) = checkpoints(train(A2C, "--stop-at 300"))
    torch.save(load(path) | {"network": Trap()}, path)
    lines = rows("run")
    assert main(A2C, small(A2C)) == 2
    assert "no checkpoint in run/checkpoints is whole" in capsys.readouterr().err
    assert main(A2C, small(A2C, f"--load-model {path} --run-dir other")) == 2
    assert os.listdir() == ["run"]
    assert rows("run") == lines


def test_a_run_whose_checkpoints_were_deleted_is_not_overwritten(capsys):
    shutil.rmtree(train(A2C, "--stop-at 300") / "checkpoints")
    assert main(A2C, small(A2C)) == 2
    assert "lost its checkpoints" in capsys.readouterr().err
    assert read("run")["global_step"] == rows("run")[-1]["global_step"] == 300


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each(DQN, A2C)
def test_a_run_moves_between_a_gpu_and_a_cpu(script):
    flags = "--env-id BreakoutNoFrameskip-v4 --max-episode-steps 30 --eval-episodes 1"
    for device, step in (("--cuda", 200), ("--cuda", 300), ("--no-cuda", 400), ("--cuda", 600)):
        assert read(train(script, f"{flags} {device} --stop-at {step}"))["global_step"] == step
    assert main(script, ["--eval-only", "--run-dir", "run", "--no-cuda"]) == 0


def test_a_later_format_is_refused(capsys):
    (path,) = checkpoints(train(A2C, "--stop-at 300"))
    torch.save(load(path) | {"format_version": FORMAT_VERSION + 1}, path)
    assert main(A2C, small(A2C)) == 2
    assert f"has format {FORMAT_VERSION + 1}" in capsys.readouterr().err


@each()
def test_a_finished_run_exits_at_once_and_a_changed_one_is_refused(capsys, script):
    folder = train(script)
    files = {path: path.stat().st_mtime_ns for path in folder.rglob("*.*") if path.name != ".lock"}
    train(script, "--log-frequency 3 --keep-checkpoints 1 --device cpu")
    assert "is finished" in capsys.readouterr().out
    assert main(script, small(script, "--gamma 0.5 --total-timesteps 900")) == 2
    assert "--total-timesteps was 600, not 900; --gamma was 0.99, not 0.5" in capsys.readouterr().err
    assert all(path.stat().st_mtime_ns == time for path, time in files.items())


def test_a_folder_in_use_is_refused(capsys):
    with started(command(A2C, LONG)) as process:
        wait_for_step("run", 100)
        assert main(A2C, small(A2C, LONG)) == 2
        assert "in use by another process" in capsys.readouterr().err
        assert process.poll() is None
