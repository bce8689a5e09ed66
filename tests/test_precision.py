"""Tests runs in which the user's process or the trainer has turned TF32 on."""

import pytest
import torch

from tests.forks import Edit, Fork, examine, write_fork
from trainconform.adapters import Reference
from trainconform.fixtures.hosting.numerics import steady_numerics
from trainconform.reference import sde


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_process_with_tf32_on_gets_a_verdict_and_keeps_its_setting():
    with steady_numerics("cpu"):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert examine(Reference(), "sde.log-prob")["sde.log-prob"].outcome == "passed"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_the_oracle_does_not_inherit_a_trainers_tf32(tmp_path, monkeypatch):
    seen, transition = set(), sde.transition

    def watched(*args):
        seen.add(torch.get_float32_matmul_precision())
        return transition(*args)

    monkeypatch.setattr(sde, "transition", watched)
    first_line = "    indices = torch.tensor("
    write_fork(tmp_path, Edit("sde", first_line, f"    torch.set_float32_matmul_precision('high')\n{first_line}"))
    assert examine(Fork(tmp_path), "sde.log-prob")["sde.log-prob"].outcome == "passed"
    assert seen == {"highest"}
