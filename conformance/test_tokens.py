"""The laws of the `tokens` contract, which judge what a language-model trainer divides its token losses by.

Sequences differ in length, so a mean within each micro-batch or rank weighs tokens otherwise than a mean over the whole
step. The laws run the trainer's loop on a tiny model, with given advantages and under many splits, and compare its
gradient with the oracle's. `test_objective.py` judges the rest of the loss.
"""

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.sequences import ExpectedOfSequences, require_steps
from trainconform.contract.cases.tokens import TokensCase
from trainconform.contract.policies import Declared, Tokens
from trainconform.fixtures.probes.tokens import MASKED, RANKS, SPLITS, Runs
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial, relevant
from trainconform.reference.token_weights import depends_on_split

Training = Trial[TokensCase, Runs]


def _declared_dependent(declared: Declared) -> str | None:
    if depends_on_split(declared.policy(Tokens)):
        return f"the mode {declared.mode} is declared to depend on the split"
    return None


def _no_masks(declared: Declared) -> str | None:
    return None if declared.policy(Tokens).masks else "the trainer masks no tokens"


def _expected_steps(trial: Training) -> list[ExpectedOfSequences]:
    seen = trial.answer.asked
    require_steps(seen)
    return [ExpectedOfSequences(seen, number, trial.declared) for number in range(len(seen.steps))]


def _equals_unsplit(trial: Training, summary: str) -> Remark:
    """Requires that each step has the gradient of the same step on one rank, in one micro-batch."""
    asked, unsplit = trial.answer
    steps = _expected_steps(trial)
    # Which sequences share a step may change with the split. That is no fault, and `tokens.oracle` judges it.
    relevant(unsplit and [step.members for step in asked.steps] == [step.members for step in unsplit.steps])
    return closest(expected.require(summary, same_as=unsplit) for expected in steps)


@law("tokens.oracle", SPLITS, RANKS)
def test_the_token_gradient_is_the_oracles(trial: Training) -> Remark:
    """On a tiny causal model and ragged lengths, each step's gradient is that of the declared aggregation.

    A wrong factor changes what gradient clipping does, and wrong weights favour long or short answers.

    Usually the tokens of a whole generation batch are counted where a step trains on a part of it.
    """
    remark = closest(expected.require("the gradient is not the oracle's") for expected in _expected_steps(trial))
    if dependence := _declared_dependent(trial.declared):
        return Remark(1 + remark.weight, f"lawful, but {dependence}; {remark.summary}", remark.figures)
    return remark


@law("tokens.micro-batch-size", SPLITS, unless=_declared_dependent, narrows="tokens.oracle")
def test_the_token_gradient_does_not_depend_on_the_micro_batch_size(trial: Training) -> Remark:
    """The gradient depends on neither the micro-batch size nor the number of accumulation steps.

    Tokens in a micro-batch of short answers weigh more, and tuning for memory changes what is learned.

    Usually each micro-batch is divided by its own token count.
    """
    relevant(trial.case.micro_batch_size < trial.case.step_size)
    return _equals_unsplit(trial, "the gradient differs from that of the whole step in one micro-batch")


@law("tokens.ranks", RANKS, unless=_declared_dependent, narrows="tokens.oracle")
def test_the_token_gradient_does_not_depend_on_the_ranks(trial: Training) -> Remark:
    """The gradient does not depend on the number of ranks.

    A recipe tuned on one node trains another objective on two.

    Usually each rank counts only its own tokens, or the mean over ranks is not undone.
    """
    relevant(trial.case.ranks > 1)
    return _equals_unsplit(trial, "the gradient differs from that of the same batch on one rank")


@law("tokens.masked", MASKED, unless=_no_masks, presupposes=["tokens.oracle"])
def test_masked_tokens_count_nowhere(trial: Training) -> Remark:
    """The denominator counts what the numerator sums: masked tokens are in neither.

    The gradient shrinks as more answers are truncated, or the model is trained on a tool's output.

    Usually the tokens are counted before the mask is applied.
    """
    relevant(trial.case.is_masked)
    summary = "with masked tokens the gradient is not the oracle's"
    return closest(expected.require(summary) for expected in _expected_steps(trial))
