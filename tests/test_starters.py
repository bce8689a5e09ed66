"""Tests what the programs that start a trainer take from environment variables and files."""

import pytest

from trainconform.contract.errors import BrokenLaunch, NotSupported
from trainconform.fixtures.jobs.scripts.command import unresolved
from trainconform.fixtures.jobs.scripts.reading import read_launch

SUBMIT = "ray job submit --runtime-env env.yaml -- python train.py"


@pytest.fixture
def read(tmp_path):
    def reader(script, runtime_env=None):
        (tmp_path / "train.py").touch()
        (tmp_path / "run.sh").write_text(script)
        if runtime_env is not None:
            (tmp_path / "env.yaml").write_text(runtime_env)
        return read_launch(tmp_path / "run.sh", tmp_path, lambda entry: entry.endswith(("train.py", "pkg.train")))

    return reader


@pytest.mark.parametrize(
    ("script", "processes"),
    [
        ("export PET_NPROC_PER_NODE=8; torchrun train.py", 8),
        ("PET_NNODES=2 PET_NPROC_PER_NODE=3 python -m torch.distributed.run train.py", 6),
        ("PET_NNODES=2 PET_NPROC_PER_NODE=8 torchrun --nproc_per_node 3 train.py", 6),
        ("PET_NPROC_PER_NODE=8; torchrun train.py", 1),
        ("PET_NPROC_PER_NODE=$(nproc) torchrun train.py", 0),
        ("PET_NPROC_PER_NODE=gpu torchrun train.py", 0),
        ("PET_MODULE=1 PET_NPROC_PER_NODE=2 torchrun pkg.train", 2),
    ],
)
def test_torchrun_reads_a_variable_for_an_option_that_is_not_given(read, script, processes):
    assert read(script).processes == processes


def test_a_ray_job_gets_the_variables_of_its_runtime_env_file(read):
    env = read(f"export A=1 B=1; {SUBMIT}", "env_vars: {B: '2', C: '${D}/3'}").env
    assert (env["A"], env["B"], unresolved(env["C"])) == ("1", "2", ["$C"])


@pytest.mark.parametrize(
    ("script", "runtime_env", "trouble"),
    [
        (SUBMIT, None, NotSupported),
        (f"envsubst < template > env.yaml; {SUBMIT}", "env_vars: {}", NotSupported),
        ('ray job submit --runtime-env-json="$(make-env)" -- python train.py', None, NotSupported),
        (SUBMIT, "env_vars: {A: 1}", BrokenLaunch),
        (SUBMIT, "env_vars: {A", BrokenLaunch),
    ],
)
def test_a_runtime_env_that_is_unknown_or_that_ray_rejects_is_not_passed_over(read, script, runtime_env, trouble):
    with pytest.raises(trouble, match="runtime-env"):
        read(script, runtime_env)
