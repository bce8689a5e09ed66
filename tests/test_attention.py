"""The stand-in for flash-attn lets a token see what the real kernel would."""

import pytest
import torch

from trainconform.fixtures.jobs.stand_ins.attention import flash_attn_varlen_func


def seen(bounds, longest, **options):
    """Returns the positions that each token sees. With equal scores and one-hot values, those outputs exceed 0."""
    zeros, bounds = torch.zeros(4, 1, 4), torch.tensor(bounds)
    output = flash_attn_varlen_func(zeros, zeros, torch.eye(4)[:, None], bounds, bounds, longest, longest, **options)
    return [row.nonzero().flatten().tolist() for row in output[:, 0]]


def test_bounds_causality_and_the_window_decide_what_is_seen():
    assert seen([0, 1, 4], 3) == [[0], [1, 2, 3], [1, 2, 3], [1, 2, 3]]
    assert seen([0, 1, 4], 3, causal=True) == [[0], [1], [1, 2], [1, 2, 3]]
    assert seen([0, 4], 4, causal=True, window_size=(1, 1)) == [[0], [0, 1], [1, 2], [2, 3]]


def test_a_sequence_beyond_the_stated_length_is_refused():
    with pytest.raises(RuntimeError, match="max_seqlen"):
        seen([0, 1, 4], 2)
