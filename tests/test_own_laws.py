"""Tests the laws that users write themselves, which judge the record of a run."""

import pytest

from tests.commands import trainconform
from tests.forks import edited_example

LAW = "launch.own-laws"
LAWS = """
from trainconform.objective import law

@law
def every_step_of_every_sample_is_trained(training):
    '''No denoising step is left out.'''
    for step in training.steps:
        drawn = [sample for sample in training.samples if sample.rollout == step.rollout]
        assert len(step.rows) == 2 * len(drawn), f"step {step.number} has {len(step.rows)} rows"
        assert {row.sample for row in step.rows} == set(drawn)

@law
def the_rate_stays(training):
    assert len({rate for step in training.steps for rate in step.rates}) == 1
"""


def run(tmp_path, laws, *edits):
    folder = edited_example("toy_launch", tmp_path / "toy", *edits)
    (folder / "laws.py").write_text(laws)
    (folder / "trainconform.toml").write_text('adapter = "adapter.py:Toy"\nobjective = "laws.py"\n')
    return trainconform("run", f"--select={LAW}", "-n=1", cwd=folder)


def test_laws_that_hold_are_named(tmp_path):
    check = run(tmp_path, LAWS).checks[LAW]
    assert check["outcome"] == "passed" and check["remark"]["summary"].endswith("is_trained, the_rate_stays")


def test_a_broken_law_fails_at_its_line_in_its_own_words(tmp_path):
    fewer = "train.py", "in range(args.steps):", "in range(1, args.steps):"
    slower = "train.py", "    optimizer.step()", "    optimizer.step()\n    optimizer.param_groups[0]['lr'] /= 2"
    done = run(tmp_path, LAWS, fewer, slower)
    assert done.status == 1 and f"FAILED {LAW}: every_step_of_every_sample_is_trained is broken" in done.out, done
    for words in ("No denoising step is left out.", "step 0 has 8 rows", "laws.py:9", "also broken: the_rate_stays"):
        assert words in done.out


@pytest.mark.parametrize(
    ("body", "words"),
    [("training.stpes", "raises at laws.py:18: AttributeError"), ("return False", "returns a bool")],
)
def test_a_law_that_gives_no_answer_is_an_error(body, words, tmp_path):
    done = run(tmp_path, f"{LAWS}\n@law\ndef third(training):\n    {body}\n")
    assert done.status == 3 and f"the law third {words}" in done.checks[LAW]["message"], done
