"""Loss normalisation in language-model trainers."""

from trainconform.contract.cases.tokens import TokensCase
from trainconform.contract.policies import Tokens
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.probe import Setup
from trainconform.fixtures.engine.trial import Remark, Trial, relevant
from trainconform.fixtures.models.completions import judge, require_whole_steps
from trainconform.fixtures.probes.tokens import MASKED, RANKS, SPLITS, Runs
from trainconform.reference.tokens import depends_on_split

Training = Trial[TokensCase, Runs]


def _declared_dependent(setup: Setup) -> str | None:
    return (
        f"the mode {setup.mode} is declared to depend on the split" if depends_on_split(setup.policy(Tokens)) else None
    )


def _no_masks(setup: Setup) -> str | None:
    return None if setup.policy(Tokens).masks else "the trainer masks no tokens"


def _equals_unsplit(trial: Training, summary: str) -> Remark:
    asked, unsplit = trial.answer
    require_whole_steps(trial.case, asked)
    # Which sequences share a step may change with the split. That is no fault, and `tokens.oracle` judges it.
    relevant(unsplit is not None and [step.members for step in asked] == [step.members for step in unsplit])
    return judge(trial.setup, trial.case, asked, summary, against=unsplit)


@law("tokens.oracle", SPLITS, RANKS)
def test_the_token_gradient_is_the_oracles(trial: Training) -> Remark:
    """On a tiny causal model and ragged lengths, each step's gradient is that of the declared aggregation.

    A wrong factor changes what gradient clipping does, and wrong weights favour long or short answers.

    Usually the tokens of a whole generation batch are counted where a step trains on a part of it.
    """
    remark = judge(trial.setup, trial.case, trial.answer.asked, "the gradient is not the oracle's")
    if dependence := _declared_dependent(trial.setup):
        return Remark(1 + remark.weight, f"lawful, but {dependence}; {remark.summary}", remark.figures)
    return remark


@law("tokens.micro-batch-size", SPLITS, unless=_declared_dependent)
def test_the_token_gradient_does_not_depend_on_the_micro_batch_size(trial: Training) -> Remark:
    """The gradient depends on neither the micro-batch size nor the number of accumulation steps.

    Tokens in a micro-batch of short answers weigh more, and tuning for memory changes what is learned.

    Usually each micro-batch is divided by its own token count.
    """
    relevant(trial.case.micro_batch_size < trial.case.step_size)
    return _equals_unsplit(trial, "the gradient differs from that of the whole step in one micro-batch")


@law("tokens.ranks", RANKS, unless=_declared_dependent)
def test_the_token_gradient_does_not_depend_on_the_ranks(trial: Training) -> Remark:
    """The gradient does not depend on the number of ranks.

    A recipe tuned on one node trains another objective on two.

    Usually each rank counts only its own tokens, or the mean over ranks is not undone.
    """
    relevant(trial.case.ranks > 1)
    return _equals_unsplit(trial, "the gradient differs from that of the same batch on one rank")


@law("tokens.masked", MASKED, unless=_no_masks)
def test_masked_tokens_count_nowhere(trial: Training) -> Remark:
    """The denominator counts what the numerator sums: masked tokens are in neither.

    The gradient shrinks as more answers are truncated, or the model is trained on a tool's output.

    Usually the tokens are counted before the mask is applied.
    """
    relevant(trial.case.is_masked)
    return judge(trial.setup, trial.case, trial.answer.asked, "with masked tokens the gradient is not the oracle's")
