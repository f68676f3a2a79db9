"""Whatever ends a run, the learner is saved and the cause is said."""

import contextlib
import fcntl
import json
import os
import pty
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from helpers import (
    A2C,
    A3C,
    ADQN,
    ASYNCHRONOUS,
    DQN,
    REPLAYING,
    alive,
    checkpoints,
    command,
    each,
    load,
    main,
    read,
    rows,
    run,
    small,
    started,
    train,
    wait_for_step,
    wait_until,
)

LONG = "--total-timesteps 1e7 --log-frequency 100"


def task(name, **kwargs):
    return f"--env-id user_tasks:{name}-v0 --env-kwargs '{json.dumps(kwargs)}'"


def breaks(script, fault, extra=""):
    """The flags of a run whose two environments go wrong at step 400."""
    updates = "--train-frequency 50" * (script in REPLAYING)
    return f"{task('Breaks', fault=fault)} --num-envs 2 --network small {updates} {extra}"


def saved_step(folder="run"):
    assert checkpoints(folder), "nothing was saved"
    return load(checkpoints(folder)[-1])["global_step"]


@contextlib.contextmanager
def writing_to(output, words):
    """A process whose output and errors both go to this file descriptor, which it alone holds."""
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True) as job:
        os.close(output)
        try:
            yield job
        finally:
            job.kill()


def terminal():
    screen, output = pty.openpty()
    fcntl.ioctl(output, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    return screen, output


def read_until(descriptor, condition, seconds=60):
    text, deadline = "", time.monotonic() + seconds
    while not condition(text):
        assert time.monotonic() < deadline, text
        if select.select([descriptor], [], [], 0.05)[0]:
            text += os.read(descriptor, 4096).decode(errors="replace")
    return text


# Signals and lost output


@each(DQN, A3C)
def test_a_hang_up_saves_the_run(script):
    """L1."""
    with started(command(script, LONG)) as process:
        wait_for_step("run", 300)
        os.killpg(process.pid, signal.SIGHUP)
        output, errors = process.communicate(timeout=20)
    assert (process.returncode, errors) == (129, "")
    assert "SIGHUP" in output
    assert saved_step() >= rows("run")[-1]["global_step"]


@each(ADQN)
def test_under_nohup_a_hang_up_changes_nothing(script):
    """L1."""
    with started(["nohup", *command(script, LONG)], stdin=subprocess.DEVNULL) as process:
        wait_for_step("run", 300)
        os.killpg(process.pid, signal.SIGHUP)
        wait_for_step("run", rows("run")[-1]["global_step"] + 3000)
        assert not checkpoints("run")
        process.terminate()
        assert process.wait(20) == 143


def test_a_dropped_connection_saves_the_run():
    """L1, L2. The terminal goes first, and then comes the signal, once from the shell and once from the kernel."""
    screen, output = terminal()
    with writing_to(output, command(A2C, LONG)) as job:
        read_until(screen, lambda text: "%" in text)
        wait_for_step("run", 300)
        os.close(screen)
        for _ in range(2):
            os.killpg(job.pid, signal.SIGHUP)
            time.sleep(0.005)
        assert job.wait(20) in (129, -signal.SIGHUP)
    assert saved_step() >= rows("run")[-1]["global_step"]


@pytest.mark.parametrize(
    ("script", "connect"), [(DQN, os.pipe), (A2C, terminal), (ADQN, os.pipe)], ids=["dqn-pipe", "a2c-tty", "adqn-pipe"]
)
def test_a_run_finishes_though_nobody_reads_its_output(script, connect):
    """L2."""
    reader, output = connect()
    with writing_to(output, command(script, "--total-timesteps 2000 --eval-frequency 500 --eval-episodes 2")) as job:
        read_until(reader, lambda text: text.count("\n") >= 2)
        os.close(reader)
        assert not Path("run/result.json").exists()
        assert job.wait(60) == 0
    assert (read("run")["global_step"], len(read("run")["eval_returns"]), saved_step()) == (2000, 2, 2000)


@pytest.mark.parametrize("redirection", ["> /dev/full 2>&1", ">&- 2>&-"], ids=["full", "closed"])
def test_a_run_finishes_though_its_output_never_worked(redirection):
    """L2."""
    if "/dev/full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    assert run(["sh", "-c", f'exec "$@" {redirection}', "sh", *command(A2C, "--eval-episodes 2")]).returncode == 0
    assert read("run")["global_step"] == rows("run")[-1]["global_step"] == 600


def test_a_long_evaluation_shows_its_progress():
    """W12. No episode ends, so only the steps can move."""
    screen, output = terminal()
    flags = f"{task('Timed', length=10**9)} --max-episode-steps 1e8 --total-timesteps 20 --eval-episodes 2"
    with writing_to(output, command(A2C, flags)):
        read_until(screen, lambda _: checkpoints("run"))
        read_until(screen, lambda text: len({line for line in text.split("\r") if "valuat" in line}) >= 3, seconds=15)
    os.close(screen)


# Faults of the environment


def assert_saved_and_resumes(script, fault):
    assert 380 <= saved_step() <= 400
    assert not Path("run/result.json").exists()
    if script not in ASYNCHRONOUS:
        assert read(train(script, breaks(script, fault)))["global_step"] >= 600


def cases(*pairs):
    marked = [pytest.param(script, *rest, id=f"{script.__name__}-{rest[0]}") for script, *rest in pairs]
    return pytest.mark.parametrize(("script", "fault", "cause"), marked)


@cases(
    (DQN, "raise", "the simulator hung up"),
    (A2C, "raise", "the simulator hung up"),
    (ADQN, "raise", "the simulator hung up"),
    (DQN, "reset", "the simulator would not restart"),
    (DQN, "exit", "exit"),
    (A2C, "exit", "exit"),
    (A3C, "exit", "exit"),
    (ADQN, "die", "worker"),
    (A2C, "nan", "NaN"),
)
def test_a_simulator_that_fails_leaves_a_checkpoint_and_its_cause(capfd, script, fault, cause):
    """L3."""
    assert main(script, small(script, breaks(script, fault))) == 1
    assert cause.lower() in capfd.readouterr().err.lower()
    assert_saved_and_resumes(script, fault)


@cases(
    (DQN, "short", "(2,)"),
    (A2C, "short", "(2,)"),
    (ADQN, "short", "(2,)"),
    (DQN, "dark", "float"),
    (A2C, "dark", "float"),
    (A3C, "dark", "float"),
    (A2C, "single", "(1,)"),
    (A2C, "row", "(1, 36, 3)"),
    (A2C, "bright", "360"),
)
def test_an_observation_that_breaks_its_space_stops_the_run(capfd, script, fault, cause):
    """W10."""
    assert main(script, small(script, breaks(script, fault))) == 1
    error = capfd.readouterr().err
    assert "Breaks-v0" in error and cause in error
    assert_saved_and_resumes(script, fault)


def test_a_simulator_whose_process_dies_leaves_a_checkpoint(capfd):
    """L3."""
    assert main(A2C, small(A2C, breaks(A2C, "die", "--process-per-env"))) == 1
    assert "environment" in capfd.readouterr().err
    assert 380 <= saved_step() <= 400


@pytest.mark.parametrize("fault", ["exit", "dark"])
def test_a_fault_in_the_final_evaluation_gives_no_result_and_loses_no_training(fault):
    """L3, W10."""
    flags = breaks(A2C, fault, "--total-timesteps 100")
    assert main(A2C, small(A2C, f"{flags} --eval-episodes 250")) == 1
    assert saved_step() == 100
    assert not Path("run/result.json").exists()
    assert read(train(A2C, f"{flags} --eval-episodes 2"))["eval_returns"] == [10, 10]


def test_a_simulator_that_hangs_gives_way_to_a_signal():
    """L3. The runs wait side by side, since waiting is all that they do."""
    jobs = {"dqn": (DQN, ""), "a2c": (A2C, "--process-per-env"), "a3c": (A3C, "")}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, (script, extra) in jobs.items():
            Path(name).mkdir()
            processes[name] = stack.enter_context(started(command(script, breaks(script, "hang", extra)), cwd=name))
        wait_until(lambda: all(Path(name, "hanging").exists() for name in jobs), seconds=45)
        children = [child for process in processes.values() for child in process.children(recursive=True)]
        stack.callback(lambda: [child.kill() for child in alive(children)])
        for process in processes.values():
            process.terminate()
        wait_until(lambda: not alive(processes.values()), seconds=20)
        wait_until(lambda: not alive(children), seconds=10)
        for name, process in processes.items():
            assert "SIGTERM" in "".join(process.communicate()), name
            assert process.returncode == 143, name
            assert 380 <= saved_step(f"{name}/run") <= 400, name


# Files that went missing


@pytest.mark.parametrize(("script", "empty"), [(DQN, False), (A2C, True), (A3C, False)], ids=["dqn", "empty", "a3c"])
def test_a_run_without_its_checkpoints_loses_no_history(capsys, script, empty):
    """L4."""
    folder = train(script, "--stop-at 400 --checkpoint-frequency 100")
    history = (folder / "metrics.jsonl").read_bytes()
    shutil.rmtree(folder / "checkpoints")
    (folder / "result.json").unlink()
    (folder / "model.pt").unlink()
    if empty:
        (folder / "checkpoints").mkdir()
    capsys.readouterr()
    assert main(script, small(script, "--checkpoint-frequency 100")) in (0, 2)
    assert history in [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert "checkpoint" in "".join(capsys.readouterr())


def test_a_missing_piece_of_the_replay_names_the_flag_that_saves_the_run(capsys):
    """L5."""
    folder = train(DQN, "--stop-at 400 --checkpoint-frequency 100")
    min(folder.glob("checkpoints/frames-*.zst")).unlink()
    lines = rows(folder)
    assert main(DQN, small(DQN)) == 2
    assert "--no-checkpoint-replay" in capsys.readouterr().err
    assert read(folder)["global_step"] == 400

    assert read(train(DQN, "--no-checkpoint-replay"))["global_step"] == 600
    assert rows(folder)[: len(lines)] == lines
    assert load(checkpoints(folder)[-1])["optimizer"]["state"][0]["step"] == (600 - 2 * 64) / 4


# Videos, and folders that cannot be written


def test_a_task_that_renders_nothing_is_refused_before_training(capsys):
    """L10."""
    assert main(A2C, small(A2C, f"{task('Filmed', frames='none')} --capture-video --eval-episodes 2")) == 2
    assert "--capture-video" in capsys.readouterr().err
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("frames", ["none-later", "raise-later", "bytes"])
def test_a_video_that_fails_never_costs_the_result(capfd, frames):
    """L10. Good frames fail because a file stands where their folder should be."""
    flags = f"{task('Filmed', frames=frames)} --eval-episodes 2"
    train(A2C, f"{flags} --stop-at 200")
    if frames == "bytes":
        Path("run/videos").touch()
    capfd.readouterr()
    status = main(A2C, small(A2C, f"{flags} --capture-video"))
    assert "video" in "".join(capfd.readouterr())
    assert (read("run")["global_step"], read("run")["eval_returns"]) == (200 if status == 2 else 600, [5, 5])


def test_a_video_under_a_path_that_is_not_utf8_is_written_or_refused_at_the_start():
    """L10."""
    folder = Path(os.fsdecode(b"caf\xe9"))
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    words = [*command(A2C, f"{task('Filmed')} --capture-video --eval-episodes 1"), "--run-dir", str(folder)]
    done = run(words, errors="replace")
    assert "Traceback" not in done.stderr
    if done.returncode == 2:
        assert not checkpoints(folder)
    else:
        assert (done.returncode, read(folder)["eval_returns"]) == (0, [5])
        assert [path.stat().st_size > 0 for path in folder.glob("videos/*.webm")] == [True]


def test_evaluating_a_read_only_run_works_or_is_refused_at_the_start():
    """L10. Root can write anywhere, unless it gives that up."""
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("needs setpriv, or a user other than root")
    user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    folder = train(A2C, f"{task('Filmed')} --eval-episodes 1")
    folder.chmod(0o555)
    done = run([*user, sys.executable, A2C.__file__, "--eval-only", "--run-dir", "run", "--capture-video"])
    folder.chmod(0o755)
    assert not list(folder.glob("eval-*.json")), "the folder could be written"
    assert "Traceback" not in done.stderr
    assert (done.returncode, "mean 5" in done.stdout) in ((0, True), (2, False))


def test_output_that_cannot_hold_a_character_gets_its_code(monkeypatch):
    with open("output", "w", encoding="ascii") as output:
        monkeypatch.setattr(sys, "stdout", output)
        train(A2C, "--run-dir é")
    assert "Finished: \\xe9/result.json" in Path("output").read_text()
