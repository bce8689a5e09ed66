"""The tokens laws accept a right trainer that is built another way, and only under its own policy."""

import itertools

import pytest
import torch

from tests.broken import all_faults
from tests.forks import Fork, examine, with_outcome, write_fork
from tests.honest.adapter import Packed
from trainconform.adapters import Reference
from trainconform.fixtures.checkpoints.families.causal import FAMILY

LAWS = {"tokens.oracle", "tokens.micro-batch-size", "tokens.ranks", "tokens.masked"}
CHOICES = [
    *({"denominator": pool} for pool in ("step", "generation-batch", "micro-batch")),
    {"aggregation": "token-sum"},
    *(
        {"aggregation": aggregation, "empty_sequences": empty, "divisor": 7}
        for aggregation in ("sequence-mean", "constant-divisor")
        for empty in ("counted", "left-out")
    ),
]


def test_the_reference_holds_every_law():
    assert with_outcome(examine(Reference(), "tokens", effort="standard"), "passed") == LAWS


@pytest.mark.parametrize("choice", [*CHOICES, {"ragged": "refuse"}, {"masks": False}], ids=str)
def test_another_right_trainer_passes(choice):
    checks = examine(Packed(choice), "tokens", effort="standard")
    ruled_out = {"tokens.micro-batch-size", "tokens.ranks"} if "micro-batch" in choice.values() else set()
    ruled_out |= {"tokens.masked"} if "masks" in choice else set()
    assert with_outcome(checks, "not-applicable") == ruled_out
    assert with_outcome(checks, "passed") == LAWS - ruled_out


@pytest.mark.parametrize(("does", "declares"), list(itertools.permutations(CHOICES, 2)), ids=str)
def test_no_policy_passes_for_another(does, declares):
    assert with_outcome(examine(Packed(does, declares), "tokens.oracle", "tokens.masked"), "failed")


def test_a_declared_dependence_on_the_split_is_reported():
    (check,) = examine(Packed({"denominator": "micro-batch"}), "tokens.oracle").values()
    assert "is declared to depend on the split" in check.remark.summary


def test_blame_gives_each_sequence_its_weight(tmp_path):
    edits = all_faults()["a step is divided by the generation batch's tokens"].edits
    (check,) = examine(Fork(write_fork(tmp_path, *edits)), "tokens.oracle").values()
    # Two completions of one token each, in two steps.
    assert check.failure.blame == "sequence 0 weighs 0.50"


def test_the_model_is_causal_and_blind_to_padding_and_packing():
    model = FAMILY.shared(0, torch.float64, "cpu")
    alone = model(torch.tensor([[5, 6, 7]])).logits
    padded = model(torch.tensor([[9, 5, 6, 7, 9]]), torch.tensor([[0, 1, 1, 1, 0]])).logits[:, 1:4]
    packed = model(torch.tensor([[3, 4, 5, 6, 7, 8]]), None, torch.tensor([[0, 1, 0, 1, 2, 3]])).logits[:, 2:5]
    torch.testing.assert_close(padded, alone)
    torch.testing.assert_close(packed, alone)
    assert not torch.allclose(model(torch.tensor([[4, 6, 7]])).logits[0, 2], alone[0, 2])
