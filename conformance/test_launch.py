"""The user's own launch: the trainer's entry point, with the user's options, shrunk to a laptop."""

from __future__ import annotations

from trainconform.conformance.launch import recipes
from trainconform.conformance.launch.diffusion import endings as diffusion_endings
from trainconform.conformance.launch.diffusion import laws as diffusion
from trainconform.conformance.launch.endings import death
from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.launches import LaunchSeen
from trainconform.contract.policies import Declared, Launch
from trainconform.contract.recipe_launcher import RecipeSeen
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.trial import Remark, Trial
from trainconform.fixtures.probes.launch import LAUNCHES

Launched = Trial[LaunchCase, LaunchSeen]
WhollyOrInPart = Trial[LaunchCase, LaunchSeen | RecipeSeen]


@law("launch.runs", LAUNCHES, presupposes=["launch.same-collectives"])
def test_the_launch_runs_to_its_end(trial: WhollyOrInPart) -> None:
    """It runs to its end, over at least two rollouts and a wrap of the prompt set.

    The job dies, hours in, on its second rollout or at the end of its first epoch.

    Usually state from the first rollout is still there in the second, or a slice runs past the data's end.
    """
    if trial.raised:
        raise death("does-not-start", "the launch does not start", "a first rollout", trial.raised)
    if isinstance(seen := trial.answer, RecipeSeen):
        recipes.require_an_end(seen)
    else:
        diffusion_endings.require_an_end(seen)


@law("launch.same-collectives", LAUNCHES)
def test_no_rank_waits_for_another(trial: WhollyOrInPart) -> None:
    """No rank waits for another, in start-up, training, weight sync or saving, nor on a NaN reward.

    The job hangs on every GPU until NCCL times out.

    Usually one rank skips a micro-batch or a step on a condition that only it sees.
    """
    if isinstance(seen := trial.answer, RecipeSeen):
        recipes.require_no_deadlock(seen)
    else:
        diffusion.require_no_deadlock(seen)


@law("launch.groups", LAUNCHES, presupposes=["launch.runs"])
def test_each_prompt_gets_its_group_with_distinct_noise(trial: Launched) -> None:
    """Each prompt gets its turn and its k samples, with distinct noise, in every rollout and on every rank.

    Samples with one noise are copies that teach nothing, and a prompt that is never drawn is never learned.

    Usually the seed leaves out the group, the rollout or the rank, or the data source does not move on.
    """
    diffusion.require_groups(trial.answer)


@law("launch.options", LAUNCHES)
def test_the_options_reach_the_code(trial: Launched) -> Remark:
    """What the options say reaches the sampler, the LoRA layers, the optimizer and FSDP's dtypes.

    The job trains another recipe than the one in its script, and every comparison with it is void.

    Usually two arguments are swapped, or an option is parsed and then never read.
    """
    return diffusion.require_options(trial.answer)


@law("launch.trains-once", LAUNCHES, presupposes=["launch.runs", "launch.groups"])
def test_each_pair_is_trained_as_often_as_the_options_say(trial: WhollyOrInPart) -> None:
    """Each generated pair is trained as often as the options say, in as many steps. A drop is announced.

    Some samples are paid for and never learned from, and others count double.

    Usually every rank takes the same shard, or a step's indices leave out its offset.
    """
    if isinstance(seen := trial.answer, RecipeSeen):
        recipes.require_each_sequence_once(seen)
    else:
        diffusion.require_each_pair_once(seen)


@law("launch.on-policy", LAUNCHES, presupposes=["launch.options", "launch.weight-sync"])
def test_the_first_forward_gives_the_samplers_log_prob_back(trial: Launched) -> Remark:
    """The first forward on a new rollout gives the sampler's log-prob back.

    With a clip range of 1e-4, half of the pairs are clipped before any update, and the rest pull the wrong way.

    Usually the text is cut or padded another way than in the sampler, or the timestep is scaled.
    """
    return diffusion.require_first_ratios(trial.answer)


@law(
    "launch.gradient",
    LAUNCHES,
    presupposes=["launch.options", "launch.groups", "launch.on-policy", "launch.trains-once"],
)
def test_each_steps_gradient_is_the_oracles(trial: WhollyOrInPart) -> Remark:
    """Each step's gradient is the oracle's, from the rewards up, on the weights of that moment.

    The job optimises another objective than its recipe: in advantages, clipping, KL, loss scaling or norm clipping.

    Usually a term has the wrong sign or divisor, or a reward, an advantage or a gradient is not the one that was meant.
    """
    if isinstance(seen := trial.answer, RecipeSeen):
        return recipes.require_gradients(seen, trial.declared)
    return diffusion.require_gradients(seen)


@law("launch.weight-sync", LAUNCHES, presupposes=["launch.options"])
def test_the_engine_holds_the_trainers_weights(trial: Launched) -> None:
    """Before each rollout the engine holds the trainer's weights, LoRA merged.

    The engine goes on sampling from an old policy, and the reward stays flat with no error anywhere.

    Usually a name is not the engine's, the last bucket is never sent, or LoRA is merged without its scale.
    """
    diffusion.require_synced_weights(trial.answer)


def _cannot_resume(declared: Declared) -> str | None:
    return None if declared.policy(Launch).resumes else "the trainer is declared not to resume"


@law("launch.resume", LAUNCHES, unless=_cannot_resume, presupposes=["launch.runs"])
def test_a_resumed_launch_goes_on_as_if_it_had_not_stopped(trial: Launched) -> None:
    """Stopped, saved and resumed, it goes on with the same prompts, weights and gradient as if it had not stopped.

    Every pre-emption sends the job back to its first prompts, or throws away what the optimizer had learned.

    Usually the rollout's number, the data source's place or the optimizer's state is not saved, or not loaded.
    """
    diffusion.require_resuming(trial.answer)
