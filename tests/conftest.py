import collections
import gc
import multiprocessing
import os
import signal
from multiprocessing import forkserver
from unittest import mock

from common import api, processes  # noqa: F401  # isort: skip

import pytest

TESTS = os.path.dirname(__file__)
OF_SCRIPTS = {"docs", "graphs", "gpu_path", "maths", "packaging", "peers", "stored", "values"}  # the rest test common/

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup with this one
os.environ["GOMP_SPINCOUNT"] = "0"  # the tests share their cores
for name in ("WANDB_API_KEY", "WANDB_SWEEP_ID", "WANDB_RUN_ID", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)


def pytest_configure(config):
    if config.pluginmanager.hasplugin("hypothesispytest"):  # `python -m benchmark.gpu` runs its tests without
        from hypothesis import HealthCheck, settings

        quiet = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
        settings.register_profile("seeded", derandomize=True, max_examples=40, **quiet)
        settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the repeats that do not fit in CI")


def pytest_collection_modifyitems(config, items):
    """A test of common/ that could take any script gets a third of them, and the next such test the next third."""
    if config.getoption("thorough"):
        return
    tests = collections.defaultdict(list)
    for item in items:
        given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if item.path.stem.removeprefix("test_") not in OF_SCRIPTS and (script := given.pop("script", None)):
            others = item.callspec.id.replace(script.__name__, "")
            tests[item.path, item.originalname, others].append(item)
    dropped = {item for item in items if item.get_closest_marker("thorough")}
    for turn, group in enumerate(tests.values()):
        dropped.update(item for i, item in enumerate(group) if (i - turn) % min(3, len(group)))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def fork_server():
    multiprocessing.set_forkserver_preload(["a3c_async", "adqn_async", "gymnasium.envs.classic_control"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.path.dirname(TESTS)):  # it skips in silence what it cannot import
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@pytest.fixture(autouse=True)
def quick_children(request, monkeypatch, fork_server):
    """Where processes are not the subject, those of a run inside pytest come from a server that has loaded torch."""
    if request.module.__name__ not in ("test_workers", "test_tracking", "test_endings"):
        monkeypatch.setattr(processes, "CONTEXT", fork_server)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, and the processes that it starts can find the probe environments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", TESTS)
