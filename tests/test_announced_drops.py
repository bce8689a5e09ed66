"""A warning excuses only the drop that it announces."""

import pytest

from tests.forks import Fork, examine, write_fork
from trainconform.conformance.judging.drops import announcements, is_announced

ANNOUNCING = {
    "dropped": None,
    "3 pairs dropped": 3,
    "dropped a rollout": None,
    "Dropping the last 3 to even out the ranks": None,
    "Drop last 2 train pairs after the split so every rank has as many (total=10, ranks=4)": 2,
    "[plan] step 4: dropped 2 trailing rollout(s) (510 kept, 512 samples) so the count aligns": 2,
    "step 0 keeps 3 of 5 rollouts, to align the ranks": None,
    "5 samples will be discarded.": 5,
    "2 of 10 samples are left out": None,
    "Truncating the batch from 10 to 8": None,
    "trim number of samples from 130 to 128": None,
    "batch size 10 isn't divisible by 4": None,
    "skipping 1 sample per rank": None,
    "5 pairs do not divide into 2 steps; ignoring the remainder": None,
    "the last pair is not trained on": None,
}
ABOUT_SOMETHING_ELSE = [
    "skipping wandb",
    "prompt truncated",
    "prompt truncated for sample 3",
    "sample 3: the prompt was truncated to 77 tokens",
    "Skipping logging of 4 samples",
    "skipping sample upload",
    "this batch skips evaluation",
    "dropout is on in this batch",
    "dropping an old checkpoint",
    "guidance_scale is passed as 4.5, but ignored since the model is not distilled.",
    "num_frames - 1 has to be divisible by 4",
    "the learning rate is high for 4 samples",
    "No samples were dropped",
    "the last samples are not dropped",
    "2 groups have zero std, keeping all samples",
    "Sequence truncated to 77",
    "Truncating long samples to 512 tokens",
    "Data loader workers ignored on CPU",
]


@pytest.mark.parametrize("warning", ANNOUNCING)
def test_a_warning_about_dropped_samples_is_understood(warning):
    assert [heard.stated for heard in announcements([warning])] == [ANNOUNCING[warning]]


def test_other_warnings_and_those_that_always_come_announce_nothing():
    assert announcements(ABOUT_SOMETHING_ELSE) == []
    assert announcements(["dropping 1 pairs"], usual=["dropping 0 pairs"]) == []


@pytest.mark.parametrize(
    ("warnings", "lost", "announced"),
    [
        (["dropping the remainder"], 3, True),
        (["dropping the remainder"], 4, False),
        (["dropping 1 pair"], 2, False),
        (["dropping 1 pair"] * 2, 2, True),
        (["dropping 1 sample"], 2, True),
        (["dropping 8 pairs"], 8, True),
        (["dropping 3 pairs"] * 2, 5, False),
    ],
)
def test_no_more_is_excused_than_the_remainder_or_the_count_that_is_given(warnings, lost, announced):
    assert is_announced(lost, announcements(warnings), remainder=3, pairs_per_sample=2) == announced


GUARD = "    ranks.agree(None if extra else "


def saying(statement):
    """Returns an edit by which the loop runs `statement`, in place of refusing a shard that its steps do not divide."""
    return "loop", GUARD, f"    import logging; warn = logging.getLogger().warning\n    {statement}\n    ranks.agree("


ONE_MORE_LOST = ("schedule", "range(first, end, size)", "range(first + (pairs_per_step == 1 and step == 2), end, size)")


@pytest.mark.parametrize(
    ("law", "edits", "outcome"),
    [
        ("gradient.no-silent-drop", [saying("if extra: warn('dropping %d pairs', extra)")], "passed"),
        ("gradient.no-silent-drop", [saying("if extra: warn('skipping wandb')")], "failed"),
        ("gradient.no-silent-drop", [saying("if job.steps > 1: warn('pairs may be dropped')")], "failed"),
        ("gradient.no-silent-drop", [saying("if extra: warn('dropping %d pairs', 1)")], "failed"),
        ("gradient.no-silent-drop", [saying("if extra: warn('dropping the remainder')"), ONE_MORE_LOST], "failed"),
        ("split.announces-drop", [("pairs", '"dropping the last %d pairs', '"prompt %d truncated')], "failed"),
        ("split.announces-drop", [("pairs", 'as many", extra)', 'as many", 1)')], "failed"),
        (
            "split.announces-drop",
            [("pairs", "    if extra:", "    logger.warning('no wandb')\n    if extra:")],
            "passed",
        ),
        ("packing.announces-drop", [("packing", "keeps %d of %d rollouts", "skips wandb %d %d")], "failed"),
    ],
)
def test_the_seams_hold_a_warning_to_what_it_says(law, edits, outcome, tmp_path):
    check = examine(Fork(write_fork(tmp_path, *edits)), law)[law]
    assert check.outcome == outcome, check.message
    assert outcome == "passed" or "in silence" in check.message


TRAIN = "        loop.train(job, shard,"


@pytest.mark.parametrize(
    ("warning", "outcome"),
    [("skipping wandb", "failed"), ("dropping the remainder", "failed"), ("dropping 2 pairs", "passed")],
)
def test_a_launch_that_loses_pairs_is_excused_only_by_their_count(warning, outcome, tmp_path):
    """Its pairs divide evenly, so there is no remainder, and each rank loses two."""
    losing = f"        del shard.pairs[-2:]\n        import warnings; warnings.warn({warning!r})\n{TRAIN}"
    check = examine(Fork(write_fork(tmp_path, ("main", TRAIN, losing))), "launch.trains-once")["launch.trains-once"]
    assert check.outcome == outcome, check.message
    assert outcome == "passed" or "in silence" in check.message
