"""A launch may change its working folder as it likes, and nothing outside scratch."""

import os
import shutil
import sqlite3
import traceback
from pathlib import Path

import pytest
import torch

from tests import commands
from tests.forks import edited_example
from tests.test_launches import launched
from trainconform import Adapter
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.jobs import guard
from trainconform.fixtures.jobs.guard.mirror import mirror

BARRED = 2


def contents(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@pytest.fixture
def guarded(tmp_path):
    """Runs a statement in a fork, since a guard is never taken down. The checkout has been trained in before."""
    checkout, home = tmp_path / "checkout", tmp_path / "scratch/home"
    for folder in (checkout / "out/step-1", checkout / "empty", home.parent):
        folder.mkdir(parents=True)
    for file in ("reward.txt", "out/step-1/weights"):
        (checkout / file).write_text("old")
    (checkout / "data").symlink_to(checkout / "out")
    mirror(checkout, home)

    def run(statement, on_a_gpu=False):
        before = contents(checkout)
        if not (pid := os.fork()):
            status = 1
            try:
                os.chdir(home)
                guard.install(Host(Adapter(checkout)), home.parent, on_a_gpu=on_a_gpu)
                names = {module.__name__: module for module in (os, shutil, sqlite3, torch, Path)}
                exec(statement, names | {"checkout": checkout, "outside": os.open(checkout, os.O_RDONLY)})
                status = 0
            except guard.Barred:
                status = BARRED
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert contents(checkout) == before
        return status

    return run


@pytest.mark.parametrize(
    "statement",
    [
        "os.unlink('reward.txt'); assert not os.path.lexists('reward.txt')",
        "os.unlink('out/step-1/weights'); assert os.listdir('out/step-1') == []",
        "os.rename('out', 'kept'); Path('kept/new').touch(); assert sorted(os.listdir('kept')) == ['new', 'step-1']",
        "Path('new').write_text('new'); os.replace('new', 'out/step-1/weights')",
        "shutil.rmtree('out'); assert not os.path.lexists('out')",
        "shutil.rmtree('data/step-1'); assert os.listdir('data') == []",
        "os.rmdir('empty')",
        "print('er', end='', file=open('reward.txt', 'a')); assert Path('reward.txt').read_text() == 'older'",
        "torch.save(1, 'out/step-1/weights'); assert torch.load('out/step-1/weights') == 1",
        "from safetensors.torch import save_file; save_file({'w': torch.ones(1)}, 'out/step-1/weights')",
        "os.makedirs('out/step-2'); os.chmod('reward.txt', 0o600); os.utime('out/step-1/weights')",
        "os.chdir('out'); Path('new').touch()",
        "os.link('reward.txt', 'second'); Path('second').write_text('new')",
        "os.symlink(checkout.parent, 'link'); os.unlink('link')",
        "os.makedirs('../saved/a'); Path('../saved/a/reward.txt').touch(); shutil.rmtree('../saved')",
        "here = os.open('.', os.O_RDONLY); os.chdir(checkout); os.mkdir('new', dir_fd=here)",
        "Path(os.devnull).write_text('')",
    ],
)
def test_the_working_folder_may_be_changed_and_the_checkout_stays_as_it_was(statement, guarded):
    assert guarded(statement) == 0


@pytest.mark.parametrize(
    "statement",
    [
        "(checkout / 'reward.txt').write_text('')",
        "Path('../../new').touch()",
        "os.unlink('reward.txt', dir_fd=outside)",
        "os.mkdir('new', dir_fd=outside)",
        "os.rmdir('empty', dir_fd=outside)",
        "os.open('new', os.O_CREAT | os.O_WRONLY, dir_fd=outside)",
        "os.rename('reward.txt', 'new', src_dir_fd=outside)",
        "os.rename('reward.txt', 'new', dst_dir_fd=outside)",
        "os.symlink('reward.txt', 'new', dir_fd=outside)",
        "os.chmod(outside, 0o700)",
        "os.utime(checkout / 'reward.txt')",
        "os.link(checkout / 'reward.txt', 'second')",
        "shutil.rmtree(checkout / 'out')",
        "os.symlink(checkout.parent, 'link'); Path('link/new').touch()",
        "os.symlink('../../checkout/reward.txt', 'link'); Path('link').write_text('')",
        "sqlite3.connect(checkout / 'runs.db')",
        "torch.save(1, checkout / 'new')",
        "from safetensors.torch import save_file; save_file({'w': torch.ones(1)}, checkout / 'new')",
    ],
)
def test_a_write_that_would_land_outside_scratch_is_barred(statement, guarded):
    assert guarded(statement) == BARRED


@pytest.mark.parametrize("asked", ["", ", multiprocessing_context='spawn'"], ids=["by default", "asked to spawn"])
def test_a_loaders_workers_have_the_stand_ins_and_the_guard_where_the_starter_is_spawned(asked, tmp_path):
    loader = f"""
import no_such_logger

def is_barred(batch):
    no_such_logger.log(batch)
    try:
        Path(__file__).with_name("written").touch()
    except PermissionError:
        return True

assert all(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=is_barred, timeout=60{asked}))
"""
    edits = [
        ("train.py", "args = parser.parse_args()\n", f"args = parser.parse_args()\n{loader}"),
        ("adapter.py", "    contracts =", '    stand_ins = ("no_such_logger",)\n    contracts ='),
    ]
    (launch,), _ = launched(edited_example("toy_launch", tmp_path / "toy", *edits), may_fork=False)
    assert launch.outcome == "passed", launch.reason


def test_a_checkout_that_has_been_trained_in_is_judged_and_left_as_it_was(tmp_path):
    unwanted = shutil.ignore_patterns(".git", "assets")
    used = shutil.copytree(commands.checkout_to_launch("DanceGRPO-15cc71d"), tmp_path / "used", ignore=unwanted)
    for name in ("images/flux_0_0.png", "hps_ckpt/HPS_v2.1_compressed.pt", "reward.txt"):
        (used / name).parent.mkdir(exist_ok=True)
        (used / name).write_text("from an earlier job")
    before, script = contents(used), "scripts/finetune/finetune_flux_grpo.sh"
    done = commands.trainconform("run", "--source", used, "--select", "launch", "--launch", script, cwd=tmp_path)
    assert "launch.gradient" in done.ids("passed") and contents(used) == before, done


@pytest.mark.parametrize(
    ("caller", "on_a_gpu", "status"),
    [("triton.runtime.build", True, 0), ("triton.runtime.build", False, BARRED), ("triton.testing", True, BARRED)],
)
def test_only_triton_may_start_a_program_and_only_on_a_gpu(caller, on_a_gpu, status, guarded):
    starts = "import subprocess; subprocess.check_call(['true'])"
    assert guarded(f"exec({starts!r}, {{'__name__': {caller!r}}})", on_a_gpu) == status
