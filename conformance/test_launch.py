"""The user's own launch: the trainer's entry point, with the user's options, shrunk to a laptop."""

from __future__ import annotations

from functools import partial
from itertools import chain

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch import recipes
from trainconform.conformance.launch.diffusion import endings, groups, options, own_sampler, pairs, resume
from trainconform.conformance.launch.diffusion.gradient import ExpectedInLaunch, require_no_gradient, switched_on
from trainconform.conformance.launch.diffusion.on_policy import FirstForwards, require_whole_texts, text_lengths
from trainconform.conformance.launch.diffusion.rounds import rounds, stopped_early, within
from trainconform.conformance.launch.diffusion.scores import with_advantages
from trainconform.conformance.launch.diffusion.weights import furthest_weight
from trainconform.contract.cases.fields import plural
from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.policies import Declared, Launch
from trainconform.contract.recipe_launcher import RecipeSeen
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.trial import NotReached, Remark, Trial, Violation, flag, part
from trainconform.fixtures.probes.launch import LAUNCHES
from trainconform.reference.model import merged
from trainconform.reports.figures import Collectives, Timeline

Launched = Trial[LaunchCase, LaunchSeen]
WhollyOrInPart = Trial[LaunchCase, LaunchSeen | RecipeSeen]
_OF_NO_OPTION = {
    "weights": "the weights change outside the optimizer's steps",
    "timesteps": "the model is not given the scheduler's timesteps",
    "optimizer": "the optimizer is not the one that the launch asks for",
}
# A trainer that errs by more than this in its own dtype cannot be told from an honest one.
_LOOSEST_TOLERANCE = 0.5


@law("launch.runs", LAUNCHES, presupposes=["launch.same-collectives"])
def test_the_launch_runs_to_its_end(trial: WhollyOrInPart) -> None:
    """It runs to its end, over at least two rollouts and a wrap of the prompt set.

    The job dies, hours in, on its second rollout or at the end of its first epoch.

    Usually state from the first rollout is still there in the second, or a slice runs past the data's end.
    """
    endings.require_an_end(trial)


@law("launch.same-collectives", LAUNCHES)
def test_no_rank_waits_for_another(trial: WhollyOrInPart) -> None:
    """No rank waits for another, in start-up, training, weight sync or saving, nor on a NaN reward.

    The job hangs on every GPU until NCCL times out.

    Usually one rank skips a micro-batch or a step on a condition that only it sees.
    """
    seen = trial.answer
    if isinstance(seen, RecipeSeen):
        recipes.require_no_deadlock(seen)
        return
    for run in filter(None, (seen.exact, seen.native, seen.resumed, seen.all_equal)):
        if run.stuck:
            summary, line, timelines = run.stuck
            figures = [Collectives(timelines=list(map(Timeline.model_validate, timelines)))] if timelines else []
            expected = "every rank in the same collective"
            with within(seen, run, None, "ranks"):
                raise Violation(
                    f"deadlock at {summary}",
                    kind="deadlock",
                    expected=expected,
                    got="a job that hangs",
                    evidence=[len(rollout.updates) for rollout in run.rounds],
                    line=line,
                    figures=figures,
                )
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached


@law("launch.groups", LAUNCHES, presupposes=["launch.runs"])
def test_each_prompt_gets_its_group_with_distinct_noise(trial: Launched) -> None:
    """Each prompt gets its turn and its k samples, with distinct noise, in every rollout and on every rank.

    Samples with one noise are copies that teach nothing, and a prompt that is never drawn is never learned.

    Usually the seed leaves out the group, the rollout or the rank, or the data source does not move on.
    """
    seen = trial.answer
    for run, own in rounds(seen):
        with within(seen, run, own, "groups"):
            groups.require_whole_groups(seen, run, own)
        with within(seen, run, own, "groups"):
            (own_sampler if own.drawn else groups).require_distinct_noise(run, own)
        with within(seen, run, own, "groups"):
            if own.drawn:
                own_sampler.require_own_prompts(own)
        with within(seen, run, own, "prompts"):
            groups.require_turns(seen, run, own)


@law("launch.options", LAUNCHES)
def test_the_options_reach_the_code(trial: Launched) -> Remark:
    """What the options say reaches the sampler, the LoRA layers, the optimizer and FSDP's dtypes.

    The job trains another recipe than the one in its script, and every comparison with it is void.

    Usually two arguments are swapped, or an option is parsed and then never read.
    """
    seen = trial.answer

    def require(reached: options.Reached) -> None:
        if not reached.holds:
            summary = f"{seen.option(reached.setting)} does not reach {reached.place}"
            summary = _OF_NO_OPTION.get(reached.setting, summary)
            setting, _, expected, got, line, evidence = reached
            evidence = got if evidence is None else evidence
            flag(Violation(summary, kind=setting, expected=expected, got=got, evidence=evidence, line=line))

    for run, own in rounds(seen):
        with within(seen, run, own, "groups"):
            for reached in own_sampler.reached(run, own) if own.drawn else options.sampler(run, own):
                require(reached)
        with within(seen, run, own, "steps"):
            for number, (step, update) in enumerate(zip(own.seen.steps, own.updates, strict=True)):
                for reached in chain(
                    options.lora(run, step, update), options.optimizer(run, update), options.forwards(run, step)
                ):
                    with part(number):
                        require(reached)
    for own, number, reached in options.weights_off_course(seen.exact):
        with within(seen, seen.exact, own, "steps"), part(number):
            require(reached)
    unjudged = (
        {} if seen.exact.recipe.learning_rate_is_constant else {seen.option("learning_rate"): "it follows a schedule"}
    )
    if seen.native.recipe.reduce_precision and not seen.native.reduce_precisions:
        unjudged[seen.option("reduce_precision")] = "no call of FSDP2's fully_shard was seen"
    return Remark(0, "every option that was read arrived", unjudged=unjudged)


@law("launch.trains-once", LAUNCHES, presupposes=["launch.runs", "launch.groups"])
def test_each_pair_is_trained_as_often_as_the_options_say(trial: WhollyOrInPart) -> None:
    """Each generated pair is trained as often as the options say, in as many steps. A drop is announced.

    Some samples are paid for and never learned from, and others count double.

    Usually every rank takes the same shard, or a step's indices leave out its offset.
    """
    seen = trial.answer
    if isinstance(seen, RecipeSeen):
        recipes.require_each_sequence_once(seen)
        return
    for run, own in rounds(seen):
        with within(seen, run, own, "steps"):
            pairs.require_step_count(seen, own)
        with within(seen, run, own, "ranks"):
            pairs.require_none_too_often(seen, own)
            pairs.require_each_samples_share(run, own)
        with within(seen, run, own, "ranks"):
            pairs.require_all_in_equal_steps(seen, run, own)


@law("launch.on-policy", LAUNCHES, presupposes=["launch.options", "launch.weight-sync"])
def test_the_first_forward_gives_the_samplers_log_prob_back(trial: Launched) -> Remark:
    """The first forward on a new rollout gives the sampler's log-prob back.

    With a clip range of 1e-4, half of the pairs are clipped before any update, and the rest pull the wrong way.

    Usually the text is cut or padded another way than in the sampler, or the timestep is scaled.
    """
    seen, remarks, unseen = trial.answer, [], set()
    for run, own in rounds(seen):
        if not (own.seen.steps and own.seen.steps[0].members):
            continue
        first = FirstForwards(run, own)
        remarks.append(first.comparison.remark())
        with within(seen, run, own, "ranks"):
            if not first.comparison.holds:
                flag(first.violation(DRIFTS[run.recipe.precision]))
            require_whole_texts(text_lengths(run, own))
            if own.drawn and not own_sampler.require_stored_log_probs(run, own):
                unseen.add(run.recipe.precision)
    require_whole_texts([seen.long_text] if seen.long_text else [])
    if not remarks:
        raise NotReached
    why = "no ratio was seen of a forward that repeats the sampler's"
    return closest(remarks)._replace(unjudged={f"the stored log-probs in {own}": why for own in sorted(unseen)})


def _explain(run: RunSeen, rollout: Round, number: int, violation: Violation) -> None:
    violation.blame = FirstForwards(run, rollout, number).first_difference() or violation.blame
    violation.line = rollout.updates[number].line
    violation.figures = [*violation.figures, pairs.picture(rollout, number)]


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
    seen, remarks, before = trial.answer, [], None
    if isinstance(seen, RecipeSeen):
        return recipes.require_gradients(seen, trial.declared)
    silent = dict.fromkeys(switched_on(seen.exact.recipe), "on the tiny model it does not move the gradient")
    narrow = f"the gradient in {seen.native.recipe.precision}"
    silent[narrow] = "on the tiny model rounding drowns it, or a loss scaler skipped every step; fp32 was judged"
    scale_shows, networks, clipped_ends = False, set(), set()
    for run, own in rounds(seen):
        observation, before = with_advantages(run, own), before if own.number else None
        for number, (step, update) in enumerate(zip(observation.steps, own.updates, strict=True)):
            # A loss scaler backs off until fp16 no longer overflows, which takes more steps than are run here.
            if update.skipped and run.recipe.precision == "fp16":
                continue
            if not step.members:
                with within(seen, run, own, "steps"), part(number):
                    require_no_gradient(step, update, number)
                continue
            expected = ExpectedInLaunch(observation, number, run.declared, seen.flags, before)
            with within(seen, run, own, "steps"), part(amend=partial(_explain, run, own, number)):
                remarks.append(expected.require("the gradient is not the oracle's"))
            before = step.gradients[0]
            networks |= {forward.network for forward in step.forwards}
            if run is seen.exact:
                scale_shows |= bool(expected.exact.any()) and not expected.is_clipped_by_norm
                clipped_ends |= expected.clipped_ends
                silent = {own: why for own, why in silent.items() if own == narrow or not expected.hears(own)}
            elif expected.compare(before).tolerance < _LOOSEST_TOLERANCE:
                silent.pop(narrow, None)
    if not remarks:
        raise NotReached
    if clipped_ends and "clip_range" not in silent:
        for end in {"lower", "upper"} - clipped_ends:
            silent[f"the {end} end of the clip range"] = "on the tiny model no pair is clipped there"
    if not scale_shows:
        silent["the scale of the loss"] = "the norm of every step was clipped"
    if seen.exact.recipe.second_guidance_scale is not None and networks == {MAIN_NETWORK}:
        silent["second_guidance_scale"] = "no step that was drawn belongs to the second network"
    return closest(remarks)._replace(unjudged={seen.option(setting): why for setting, why in silent.items()})


@law("launch.weight-sync", LAUNCHES, presupposes=["launch.options"])
def test_the_engine_holds_the_trainers_weights(trial: Launched) -> None:
    """Before each rollout the engine holds the trainer's weights, LoRA merged.

    The engine goes on sampling from an old policy, and the reward stays flat with no error anywhere.

    Usually a name is not the engine's, the last bucket is never sent, or LoRA is merged without its scale.
    """
    seen = trial.answer
    resumed = [(seen.resumed, own) for own in seen.resumed.rounds[:1]] if seen.resumed else []
    for run, own in chain(rounds(seen, with_nan_reward=True), resumed):
        if not own.seen.steps:
            continue
        if own.drawn:
            with within(seen, run, own, "weight sync"):
                own_sampler.require_the_trainers_weights(run, own)
        trainers = merged(
            {name: tensor.double() for name, tensor in own.seen.weights.tensors.items()}, run.recipe.lora_scale
        )
        for served in {id(served.weights): served for served in own.served}.values():
            if wrong := furthest_weight(served.weights.tensors, trainers, run.recipe.precision):
                is_untouched = served.weights.tensors[wrong.name].equal(run.checkpoint.tensors[wrong.name])
                blame = "it is still the checkpoint's" if is_untouched else ""
                if served.ignored:
                    weights = plural(len(served.ignored), "weight")
                    blame = f"the engine dropped {weights} that it was sent, such as {served.ignored[0]}"
                with within(seen, run, own, "weight sync"):
                    raise Violation(
                        f"the engine {served.engine} samples on other weights",
                        kind="other-weights",
                        expected="the trainer's weights, LoRA merged",
                        got=str(wrong),
                        evidence=wrong.evidence,
                        blame=blame,
                        line=served.line,
                    )


def _cannot_resume(declared: Declared) -> str | None:
    return None if declared.policy(Launch).resumes else "the trainer is declared not to resume"


@law("launch.resume", LAUNCHES, unless=_cannot_resume, presupposes=["launch.runs"])
def test_a_resumed_launch_goes_on_as_if_it_had_not_stopped(trial: Launched) -> None:
    """Stopped, saved and resumed, it goes on with the same prompts, weights and gradient as if it had not stopped.

    Every pre-emption sends the job back to its first prompts, or throws away what the optimizer had learned.

    Usually the rollout's number, the data source's place or the optimizer's state is not saved, or not loaded.
    """
    seen, run = trial.answer, trial.answer.resumed
    if run is None or run.stuck or stopped_early(seen.exact):
        raise NotReached
    unstopped = seen.exact.rounds[seen.exact.recipe.rollouts - 1]
    if run.raised or not run.rounds:
        with within(seen, run, None, "steps"):
            got, line = run.raised or "no rollout", run.raised.line if run.raised else None
            summary = "the launch does not go on from its checkpoint"
            flag(Violation(summary, kind="does-not-resume", expected="the last rollout", got=got, line=line))
        return
    own = run.rounds[0]
    with within(seen, run, own, "prompts"):
        resume.require_same_draws(own, unstopped)
    with within(seen, run, own, "steps"):
        if len(run.rounds) > 1 or len(own.updates) != len(unstopped.updates):
            got = "more rollouts" if len(run.rounds) > 1 else plural(len(own.updates), "step")
            summary, counts = "it has lost count of its rollouts or steps", (len(run.rounds), len(own.updates))
            expected = f"one rollout of {len(unstopped.updates)} steps"
            flag(Violation(summary, kind="lost-count", expected=expected, got=got, evidence=counts))
        resume.require_same_steps(own, unstopped)
