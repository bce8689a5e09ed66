"""Tests that only silent harm fails a law, and that only the trainer's own warning counts as announcing it."""

import pytest
import torch

from tests.broken.samples import NO_DATA_GUARD, SLICED
from tests.forks import PACKAGE, Fork, examine, write_fork

NO_K_GUARD = ("prompts", "if repeats < 1:", "if False:")
NO_RANKS_GUARD = ("pairs", "if ranks < 1:", "if False:")
GUARD = "    ranks.agree(None if extra else "
# Each makes the trainer say `{}` where it drops something.
DROPS = {
    "split.announces-drop": ("pairs", 'logger.warning("dropping', '{}; ("dropping'),
    "packing.announces-drop": ("packing", 'logger.warning("step', 'import torch; {}; ("step'),
    "gradient.no-silent-drop": ("loop", GUARD, "    if extra: {}\n    ranks.agree("),
}


def check_of(law, folder, *edits):
    return examine(Fork(write_fork(folder, *edits)), law)[law]


@pytest.mark.parametrize(
    ("law", "edits", "outcome", "words"),
    [
        ("prompts.guards", [NO_DATA_GUARD, SLICED], "failed", "accepted fewer prompts"),
        ("prompts.guards", [NO_DATA_GUARD], "warned", "crashed on fewer prompts"),
        ("prompts.guards", [("prompts", "repeats < 1:", "not repeats:"), SLICED], "warned", "accepted k below 1"),
        ("prompts.guards", [NO_K_GUARD], "warned", "k below 1"),
        ("prompts.guards", [NO_K_GUARD, ("prompts", "if batch_size % repeats:", "if False:")], "failed", "not divide"),
        ("split.guards", [NO_RANKS_GUARD], "warned", "ranks"),
        ("split.guards", [NO_RANKS_GUARD, ("pairs", "if share == 0:", "if False:")], "failed", "fewer pairs"),
    ],
)
def test_a_crash_or_nonsense_warns_and_hides_no_silent_harm(law, edits, outcome, words, tmp_path):
    check = check_of(law, tmp_path, *edits)
    assert check.outcome == outcome and words in check.failure.summary


@pytest.mark.parametrize(
    ("law", "edit"),
    [
        ("prompts.guards", ("prompts", "if repeats < 1:", "while repeats < 1:\n            pass\n        if False:")),
        ("split.guards", ("pairs", "if ranks < 1:", "while ranks < 1:\n        pass\n    if False:")),
    ],
)
def test_a_hang_on_nonsense_warns_with_its_line(law, edit, tmp_path):
    check = check_of(law, tmp_path, edit)
    assert check.outcome == "warned" and check.failure.got.startswith(f"a hang at {PACKAGE}/{edit[0]}.py:")


def test_torch_warns_each_time_that_it_copies_a_tensor():
    """Or the test below would prove nothing."""
    for _ in range(2):
        with pytest.warns(UserWarning):
            torch.tensor(torch.ones(1))


@pytest.mark.parametrize("law", DROPS)
@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("torch.tensor(torch.ones(1))", "failed"),
        ("import warnings; warnings.warn('dropped')", "passed"),
        ("from warnings import warn as say; say('dropped')", "passed"),
    ],
)
def test_a_drop_is_announced_by_the_trainers_warning_and_not_by_torchs(law, statement, outcome, tmp_path):
    module, old, new = DROPS[law]
    assert check_of(law, tmp_path, (module, old, new.format(statement))).outcome == outcome
