"""The laws of the `launch` contract, which run the user's own job, with its options, shrunk to fit a laptop.

The other contracts call single functions of a trainer, and cannot see a fault in how a job wires them together, such as
an option that is never read. These laws judge the recordings of whole runs.

Most have one body for language jobs, whose recording is a `JobSeen`, and one for diffusion jobs, whose recording is a
`LaunchSeen`. The bodies are in `launch/language/` and `launch/diffusion/`.
"""

from __future__ import annotations

from trainconform.conformance.launch import comparisons, diffusion, language, own_laws
from trainconform.conformance.launch.endings import death
from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.language_job import JobSeen
from trainconform.contract.launches import LaunchSeen
from trainconform.contract.policies import Declared, Launch
from trainconform.contract.training import Training
from trainconform.fixtures.comparisons.outcome import Compared
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial

LanguageLaunched = Trial[LaunchCase, JobSeen]
Launched = Trial[LaunchCase, LaunchSeen | JobSeen]


@law("launch.runs", LAUNCHES, presupposes=["launch.same-collectives"])
def test_the_launch_runs_to_its_end(trial: Launched) -> None:
    """It runs to its end, over at least two rollouts and a wrap of the prompt set.

    The job dies, hours in, on a later rollout, at the end of an epoch, or on rewards that it has not met before.

    Usually state from an earlier rollout is still there, a slice runs past the data's end, or a filter empties a batch.
    """
    if trial.raised:
        raise death("does-not-start", "the launch does not start", "a first rollout", trial.raised)
    if isinstance(seen := trial.answer, JobSeen):
        language.endings.require_an_end(seen)
    else:
        diffusion.endings.require_an_end(seen)


@law("launch.same-collectives", LAUNCHES)
def test_no_rank_waits_for_another(trial: Launched) -> None:
    """No rank waits for another, in start-up, training, weight sync or saving, nor on a NaN reward.

    The job hangs on every GPU until NCCL times out.

    Usually one rank skips a micro-batch or a step on a condition that only it sees.
    """
    if isinstance(seen := trial.answer, JobSeen):
        language.endings.require_no_deadlock(seen)
    else:
        diffusion.endings.require_no_deadlock(seen)


@law("launch.prompt", LAUNCHES, presupposes=["launch.runs"])
def test_each_request_is_its_conversations_template(trial: LanguageLaunched) -> Remark:
    """A request is the chat template of its conversation, with its images. A next turn extends the tokens of the last.

    The model learns on prompts that it never meets when it is served.

    Usually the generation prompt or an option of the template is left out, or special tokens are added twice.
    """
    return language.prompts.require_prompts(trial.answer)


@law("launch.groups", LAUNCHES, presupposes=["launch.runs", "launch.prompt"])
def test_each_prompt_gets_its_group_with_distinct_noise(trial: Launched) -> Remark | None:
    """Each prompt gets its turn and its k samples, with distinct noise, in every rollout and on every rank.

    Samples with one noise are copies that teach nothing, and a prompt that is never drawn is never learned.

    Usually the seed leaves out the group, the rollout or the rank, or the data source does not move on.
    """
    if isinstance(seen := trial.answer, JobSeen):
        language.groups.require_groups(seen)
        return None
    return diffusion.groups.require_groups(seen)


@law("launch.options", LAUNCHES)
def test_the_options_reach_the_code(trial: Launched) -> Remark:
    """What the options say reaches the sampler, the LoRA layers, the optimizer and FSDP's dtypes.

    The job trains another recipe than the one in its script, and every comparison with it is void.

    Usually two arguments are swapped, or an option is parsed and then never read.
    """
    if isinstance(seen := trial.answer, JobSeen):
        return language.options.require_options(seen)
    return diffusion.options.require_options(seen)


@law("launch.trains-once", LAUNCHES, presupposes=["launch.runs", "launch.groups"])
def test_each_pair_is_trained_as_often_as_the_options_say(trial: Launched) -> None:
    """Each generated pair or sample is trained as often as the options say, in as many steps. A drop is announced.

    Some samples are paid for and never learned from, and others count double.

    Usually every rank takes the same shard, or a step's indices leave out its offset.
    """
    if isinstance(seen := trial.answer, JobSeen):
        language.trains_once.require_each_sample_once(seen)
    else:
        diffusion.trains_once.require_each_sample_once(seen)


@law("launch.rewards", LAUNCHES, presupposes=["launch.runs", "launch.prompt", "launch.groups"])
def test_each_reward_reaches_its_own_sample(trial: Launched) -> Remark:
    """Each reward is computed with its own prompt's columns. A group's best sample is pushed up, and its worst down.

    The model is rewarded for another sample's answer, and learns noise or the opposite of the task.

    Usually rows are reordered, repeated or gathered in one list and not in another, or a group is cut the wrong way.
    """
    if isinstance(seen := trial.answer, JobSeen):
        return language.rewards.require_rewards(seen)
    return diffusion.rewards.require_rewards(seen)


@law("launch.same-tokens", LAUNCHES, presupposes=["launch.prompt", "launch.trains-once", "launch.rewards"])
def test_the_gradient_falls_on_the_sampled_tokens(trial: LanguageLaunched) -> Remark:
    """The gradient falls on sampled tokens only, and on all of them, the end token included, unless that is declared.

    The model never learns to stop, or learns to write its prompt, its padding or a tool's output.

    Usually a mask is off by one or made from the pad id, or a completion is decoded and encoded again.
    """
    return language.tokens.require_same_tokens(trial.answer)


@law(
    "launch.on-policy", LAUNCHES, presupposes=["launch.options", "launch.weight-sync", "launch.prompt", "launch.update"]
)
def test_the_first_forward_gives_the_samplers_log_prob_back(trial: Launched) -> Remark:
    """A trained row's outputs are those of its sample alone, so the first forward gives the sampler's log-prob back.

    Samples are clipped before any update, and the rest pull towards a model that never drew them.

    Usually a text is cut, padded or masked another way than in the sampler, or a timestep is scaled.
    """
    if isinstance(seen := trial.answer, JobSeen):
        return language.on_policy.require_on_policy(seen)
    return diffusion.on_policy.require_on_policy(seen)


@law("launch.reference", LAUNCHES, presupposes=["launch.on-policy", "launch.same-tokens", "launch.update"])
def test_the_reference_stays_the_first_model(trial: LanguageLaunched) -> Remark:
    """What the KL term is measured against stays the model that the job began with, unless an option moves it.

    The KL term holds nothing back, or pulls the model towards one that it never was.

    Usually the reference shares its weights or its adapter with the policy, or lacks the adapter that it began with.
    """
    return language.reference.require_the_reference(trial.answer)


@law("launch.update", LAUNCHES, presupposes=["launch.runs"])
def test_a_step_takes_the_sum_of_its_backward_passes(trial: Launched) -> Remark:
    """A step takes the sum of its backward passes, alike on all ranks and clipped as asked, at its schedule's rate.

    Some micro-batches count twice or not at all, the ranks drift apart, or the rate runs out early.

    Usually the gradient is cleared or clipped in the wrong place, or the schedule steps with each micro-batch.
    """
    if isinstance(seen := trial.answer, JobSeen):
        return language.update.require_updates(seen)
    return diffusion.update.require_updates(seen)


@law(
    "launch.gradient",
    LAUNCHES,
    presupposes=[
        "launch.options",
        "launch.groups",
        "launch.on-policy",
        "launch.trains-once",
        "launch.same-tokens",
        "launch.rewards",
        "launch.reference",
        "launch.update",
    ],
)
def test_each_steps_gradient_is_the_oracles(trial: Launched) -> Remark:
    """Each step's gradient is the oracle's, from the rewards up, on the weights of that moment.

    The job optimises another objective than its recipe: in advantages, clipping, KL, loss scaling or norm clipping.

    Usually a term has the wrong sign or divisor, or a reward, an advantage or a gradient is not the one that was meant.
    """
    if isinstance(seen := trial.answer, JobSeen):
        return language.gradient.require_gradients(seen)
    return diffusion.gradient.require_gradients(seen)


@law("launch.weight-sync", LAUNCHES, presupposes=["launch.options", "launch.prompt", "launch.update"])
def test_the_engine_holds_the_trainers_weights(trial: Launched) -> None:
    """Before each rollout the sampler holds the trainer's weights, LoRA merged.

    The engine goes on sampling from an old policy, and the reward stays flat with no error anywhere.

    Usually a name is not the engine's, the last bucket is never sent, or LoRA is merged without its scale.
    """
    if isinstance(seen := trial.answer, JobSeen):
        language.weight_sync.require_synced_weights(seen)
    else:
        diffusion.weight_sync.require_synced_weights(seen)


def _cannot_resume(declared: Declared) -> str | None:
    return None if declared.policy(Launch).resumes else "the trainer is declared not to resume"


@law(
    "launch.resume",
    LAUNCHES,
    unless=_cannot_resume,
    presupposes=["launch.runs", "launch.update", "launch.reference", "launch.layout"],
)
def test_a_resumed_launch_goes_on_as_if_it_had_not_stopped(trial: Launched) -> Remark | None:
    """Stopped, saved and resumed, it goes on with the same prompts, weights and gradient as if it had not stopped.

    Every pre-emption sends the job back to its first prompts, or throws away what the optimizer had learned.

    Usually the rollout's number, the data source's place or the optimizer's state is not saved, or not loaded.
    """
    if isinstance(seen := trial.answer, JobSeen):
        return language.resume.require_resuming(seen)
    return diffusion.resume.require_resuming(seen)


@law(
    "launch.layout",
    LAUNCHES,
    presupposes=["launch.runs", "launch.trains-once", "launch.on-policy", "launch.update", "launch.gradient"],
)
def test_the_step_does_not_depend_on_the_split(trial: Trial[LaunchCase, Compared]) -> Remark:
    """The same samples give the same optimizer step under another micro-batch size and another number of ranks.

    What is tuned on one machine trains otherwise on the next, and a sample weighs more or less by its neighbours.

    Usually a mean is taken in each micro-batch or on each rank, where it is due over the whole step.
    """
    return comparisons.require_the_same_steps(trial.answer)


@law("launch.unchanged", LAUNCHES, presupposes=["launch.runs"])
def test_the_job_trains_as_it_did(trial: Trial[LaunchCase, Compared]) -> Remark:
    """Under --against REF, the job has the same prompts, samples, trained rows, gradients and rates as at REF.

    A change that was merged as a refactoring alters training, and runs from before and after it cannot be compared.

    Usually a mask, a divisor or a default has moved along with the code.
    """
    return comparisons.require_the_same_training(trial.answer)


@law("launch.own-laws", LAUNCHES, presupposes=["launch.runs"])
def test_the_users_own_laws_hold(trial: Trial[LaunchCase, Training]) -> Remark:
    """Each function under `@law`, in the file that the settings name as `objective`, holds on the job's run in fp32.

    The job no longer does something that its authors rely on.

    Usually the law's own message says what.
    """
    return own_laws.require_own_laws(trial.declared.objective_file.laws, trial.answer)
