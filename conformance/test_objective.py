"""The laws of the `objective` contract, which judge a language model's gradients from the rewards up.

The trainer is given completions with rewards, and must itself compute the advantages, the old log-probs and the loss.
Most laws make the same comparison with the oracle's gradient, each on cases that switch on one option, such as a KL
term. The id of a failing law thus names the option at fault.
"""

from dataclasses import replace
from functools import partial
from itertools import product

from trainconform.conformance.judging.actor_critic import require_actor, require_critic
from trainconform.conformance.judging.batch import GenerationBatch
from trainconform.conformance.judging.sequences import require_steps
from trainconform.contract.cases.objective import ObjectiveCase
from trainconform.contract.formulas import POLICY
from trainconform.contract.observation import Update
from trainconform.contract.policies import Objective
from trainconform.fixtures.probes import objective as probes
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial, Violation, holds, part, relevant

Training = Trial[ObjectiveCase, Update]
_BASIC_LAWS = ["objective.on-policy", "objective.clipping"]
_SINGLE_OPTION_LAWS = ("masked", "kl", "entropy", "corrections", "estimators", "rows", "second-batch", "layouts")


def _batch(trial: Training) -> GenerationBatch:
    """Returns the oracle's advantages and other fixed values for the batch, under the user's formulas that apply.

    A declared policy term replaces PPO's, and declared advantages replace GRPO's. The trainer's other surrogates and
    estimators may or may not share the changed code, so they pass either with the declared formula or without it.
    """
    objective_file = trial.declared.objective_file
    update = trial.answer
    policy_term = objective_file.of_tokens.terms.get(POLICY) if update.recipe.surrogate != "ppo" else None
    advantages = objective_file.of_tokens.advantages if update.recipe.estimator != "grpo" else None
    if policy_term or advantages:
        for left_out in dict.fromkeys(product([policy_term, None], [advantages, None])):
            batch = GenerationBatch(update, replace(trial.declared, objective_file=objective_file.without(*left_out)))
            if holds(partial(require_actor, batch, "")):
                return batch
    return GenerationBatch(
        update, replace(trial.declared, objective_file=objective_file.without(policy_term, advantages))
    )


def _require_actor(trial: Training, summary: str) -> Remark:
    return require_actor(_batch(trial), summary)


@law("objective.steps", probes.CLIPPING)
def test_each_sequence_is_trained_once_in_each_pass(trial: Training) -> None:
    """Each pass over a batch has the asked number of optimizer steps, and trains every sequence in one of them.

    A lost pass wastes the rollouts, and a repeated step goes further off policy than the clip was tuned for.

    Usually the number of passes does not reach the loop, or a step's size counts prompts where it should sequences.
    """
    require_steps(trial.answer.actor)


@law("objective.on-policy", probes.ON_POLICY, presupposes=["objective.steps", "tokens.oracle"])
def test_one_step_from_the_rewards_is_the_policy_gradient(trial: Training) -> Remark:
    """One step on a batch has the policy gradient of its group-relative advantages, however it is split.

    Samples are reinforced by another one's reward, or with a weight that depends on their length or their rank.

    Usually a rank takes the wrong slice of the gathered advantages, or the loss has a wrong divisor.
    """
    relevant(trial.case.steps == 1)
    return _require_actor(trial, "on policy the gradient is not the oracle's")


@law("objective.clipping", probes.CLIPPING, presupposes=["objective.on-policy", "objective.steps", "tokens.oracle"])
def test_the_policy_term_is_the_oracles_off_policy(trial: Training) -> Remark:
    """Off policy too, each step has the gradient of PPO, GSPO or CISPO, however it is split.

    A wrong clip lets the policy run away, or stops it from learning rare tokens. The first step shows neither.

    Usually the bounds are swapped, or the old log-probs have other weights or another temperature than the new.
    """
    return _require_actor(trial, "the gradient of the policy term is not the oracle's")


@law("objective.masked", probes.MASKED, presupposes=_BASIC_LAWS)
def test_masked_tokens_are_not_trained_on(trial: Training) -> Remark:
    """A tool's tokens and truncated completions are in neither the loss nor its count of tokens.

    The model learns to write a tool's output, or the gradient shrinks as more answers are truncated.

    Usually the mask is left to the advantages, or the tokens are counted before it is applied.
    """
    relevant(not all(all(sample.mask) for sample in trial.answer.actor.samples))
    return _require_actor(trial, "with masked tokens the gradient is not the oracle's")


@law("objective.kl", probes.KL, presupposes=_BASIC_LAWS)
def test_the_kl_term_is_the_oracles(trial: Training) -> Remark:
    """The KL term is the asked estimator against the reference model, aggregated as the policy term is.

    The pull towards the reference changes with the micro-batch size, or pushes away from it.

    Usually the term is averaged within its micro-batch, or the two log-probs are swapped.
    """
    relevant(trial.case.recipe.kl_beta)
    return _require_actor(trial, "with a KL term the gradient is not the oracle's")


@law("objective.entropy", probes.ENTROPY, presupposes=_BASIC_LAWS)
def test_the_entropy_bonus_is_the_oracles(trial: Training) -> Remark:
    """The entropy bonus is subtracted, has a gradient, and is aggregated as declared.

    A bonus that is lost or turned round lets the policy collapse, with its coefficient set.

    Usually the entropy is computed without a gradient, for the logs, or is averaged within its micro-batch.
    """
    relevant(trial.case.recipe.entropy_bonus)
    remark = _require_actor(trial, "with an entropy bonus the gradient is not the oracle's")
    if trial.policy(Objective).entropy == "micro-batch-mean":
        return remark._replace(summary=f"lawful, but the bonus is declared to depend on the split; {remark.summary}")
    return remark


@law("objective.corrections", probes.CORRECTIONS, presupposes=_BASIC_LAWS)
def test_the_sampler_is_corrected_for(trial: Training) -> Remark:
    """Importance weights and masks follow the old log-probs less the sampler's, over the unmasked tokens alone.

    A wrong correction adds to the bias of a sampler whose numbers differ from the trainer's.

    Usually the ratio is upside down, or a tool's tokens count in a sequence's weight.
    """
    relevant(trial.case.recipe.correction != "none" or trial.case.recipe.old_log_probs == "sampled")
    return _require_actor(trial, "with a correction for the sampler the gradient is not the oracle's")


@law("objective.estimators", probes.ESTIMATORS, presupposes=_BASIC_LAWS)
def test_other_estimators_give_the_oracles_advantages(trial: Training) -> Remark:
    """RLOO, REINFORCE++, GAE and a KL reward give the oracle's gradient. Returns pass over masked tokens.

    The turns before a tool call get no reward, or the baseline favours some samples.

    Usually the return is reset or discounted on masked tokens, or each rank whitens its own share.
    """
    relevant(trial.case.recipe.estimator != "grpo" or trial.case.recipe.reward_kl_beta)
    return _require_actor(trial, "with this estimator the gradient is not the oracle's")


@law("objective.critic", probes.CRITIC, presupposes=["objective.estimators"])
def test_the_critics_gradient_is_the_oracles(trial: Training) -> Remark:
    """Under GAE the critic has the gradient of the clipped squared error from its returns, however it is split.

    A critic that learns other targets gives every later advantage a bias.

    Usually the returns are taken after whitening, the values are one token late, or micro-batches weigh alike.
    """
    relevant(trial.case.recipe.estimator == "gae")
    return require_critic(GenerationBatch(trial.answer, trial.declared), "the critic's gradient is not the oracle's")


@law("objective.rows", probes.ROWS, presupposes=_BASIC_LAWS)
def test_a_rollout_of_several_rows_counts_once(trial: Training) -> Remark:
    """A rollout of several rows counts once: in its group's baseline, in its step's size and in a mean over sequences.

    An agent is rewarded for splitting its episode, or its reward is measured against other prompts.

    Usually rewards are reshaped into groups by position, or the loss is divided by the number of rows.
    """
    relevant("several-rows" in trial.case.options)
    return _require_actor(trial, "with rollouts of several rows the gradient is not the oracle's")


@law("objective.second-batch", probes.SECOND_BATCH, presupposes=_BASIC_LAWS)
def test_nothing_of_one_batch_reaches_the_next(trial: Training) -> Remark:
    """A trainer's second batch is trained as its first: on its own completions, from the weights of that moment.

    The job trains on stale samples, or goes back to older weights before every batch.

    Usually a buffer is not filled again, or the weights that are put back after the reference's forward are old.
    """
    relevant("second-batch" in trial.case.options)
    return _require_actor(trial, "in a second batch the gradient is not the oracle's")


@law("objective.layouts", probes.LAYOUTS, presupposes=_BASIC_LAWS)
def test_the_gradient_is_the_same_in_every_layout(trial: Training) -> Remark:
    """Context parallelism, a token cap and dealing by length leave the gradient as it is.

    The job learns something else on the day that it moves to longer sequences or another cluster.

    Usually the loss is scaled by the wrong group's size, or log-probs come back in another order than their rows.
    """
    recipe = trial.case.recipe
    relevant(recipe.context_parallel > 1 or recipe.token_cap or recipe.balanced)
    return _require_actor(trial, "in this layout the gradient is not the oracle's")


@law(
    "objective.features",
    probes.CROSSED,
    presupposes=[*_BASIC_LAWS, *(f"objective.{name}" for name in _SINGLE_OPTION_LAWS)],
)
def test_options_that_are_right_alone_are_right_together(trial: Training) -> Remark:
    """The gradient is the oracle's with every pair of the options that the trainer offers.

    A recipe trains another objective than it states, though each of its options was tested.

    Usually one loss function does not apply the weights or the aggregation that the others do.
    """
    return _require_actor(trial, "with these options together the gradient is not the oracle's")


@law("objective.finite", probes.TROUBLE, presupposes=["objective.steps"])
def test_extreme_ratios_and_masked_ranks_stay_finite(trial: Training) -> None:
    """Extreme ratios and wholly masked rows and ranks give every step a finite gradient. An overflow of fp32 warns.

    One NaN destroys the weights, or costs the step, and a rank that leaves early hangs the job.

    Usually a count of 0 is divided by, or exp is taken before the clamp or the mask.
    """
    for seen in trial.answer.trained:
        owed = seen.recipe.steps * seen.recipe.passes
        finite = [bool(step.gradients[0].isfinite().all()) for step in seen.steps]
        if sum(finite) < max(owed, len(seen.steps)):
            with part(seen is trial.answer.actor):
                raise Violation(
                    "a gradient is not finite, or its step was skipped",
                    kind="not-finite",
                    expected=f"{owed} finite",
                    got=f"{sum(finite)} finite, of {len(seen.steps)}",
                    evidence=finite,
                    only_warns=trial.case.ratios == "overflowing",
                )
