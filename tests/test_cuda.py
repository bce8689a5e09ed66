"""Runs the model checks on a GPU. Select these tests with `pytest -m cuda`.

Each command starts Python anew, since a fork cannot use CUDA once an import has.
"""

import pytest

from tests.broken.diffusion import MEAN_OF_MEANS
from tests.commands import FORK, trainconform
from tests.forks import edited_example, write_fork
from trainconform.contract.lazy import torch

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def test_the_reference_holds(tmp_path):
    done = trainconform("run", "--device", "cuda", cwd=tmp_path, env={})
    assert done.report["verdict"] == "conformant", done
    assert done.checks["gradient.bf16"]["device"] == done.report["launches"][0]["device"] == "cuda"


def test_a_fault_is_caught(tmp_path):
    done = trainconform("run", *FORK, "--stage", "stage-c-cuda", cwd=write_fork(tmp_path, MEAN_OF_MEANS), env={})
    assert "gradient.micro-batch-size" in done.ids("failed")


@pytest.mark.parametrize(
    ("example", "needs", "option"),
    [("trl_script", "trl", "--launch=train.py"), ("toy_sampler", "peft", "--adapter=adapter.py:Toy")],
)
def test_a_whole_job_holds(example, needs, option, tmp_path):
    """TRL compiles Triton kernels there, and recomputes its activations under autocast."""
    pytest.importorskip(needs)
    done = trainconform(
        "run", "--device", "cuda", "--source", ".", option, cwd=edited_example(example, tmp_path / "job"), env={}
    )
    assert done.status == 0 and "launch.gradient" in done.ids("passed"), done
