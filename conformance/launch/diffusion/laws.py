"""The body of each launch law, for a diffusion job."""

from __future__ import annotations

from functools import partial
from itertools import chain, pairwise

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.declaring import MOVES_NOTHING, label, with_how_to_declare
from trainconform.conformance.launch.diffusion import (
    any_objective,
    course,
    groups,
    noised_gradient,
    options,
    own_sampler,
    pairs,
    replay,
    resume,
    saved_weights,
)
from trainconform.conformance.launch.diffusion.gradient import ExpectedInLaunch, require_no_gradient, switched_on
from trainconform.conformance.launch.diffusion.on_policy import FirstForwards, require_whole_texts, text_lengths
from trainconform.conformance.launch.diffusion.rounds import rounds, stopped_early, within
from trainconform.conformance.launch.diffusion.scores import with_advantages
from trainconform.conformance.launch.diffusion.weights import furthest_weight
from trainconform.conformance.launch.endings import deadlock
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.policies import Launch
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, flag, part
from trainconform.reference.model import merged

# The summaries for what `require_options` checks and no single option sets.
_OF_NO_OPTION = {
    "weights": "the weights change outside the optimizer's steps",
    "timesteps": "the model is not given the scheduler's timesteps",
    "optimizer": "the optimizer is not the one that the launch asks for",
}
# If the tolerance in the launch's own dtype is looser than this, a faulty trainer could pass, so the gradient in that
# dtype is reported as not judged.
_LOOSEST_TOLERANCE = 0.5


def require_no_deadlock(seen: LaunchSeen) -> None:
    for run in filter(None, (seen.exact, seen.native, seen.resumed, seen.all_equal, seen.long)):
        if run.stuck:
            with within(seen, run, None, "ranks"):
                raise deadlock(run.stuck, [len(rollout.updates) for rollout in run.rounds])
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached


def require_groups(seen: LaunchSeen) -> Remark | None:
    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "groups"):
            groups.require_whole_groups(seen, run, rollout)
        with within(seen, run, rollout, "groups"):
            (own_sampler if rollout.drawn else groups).require_distinct_noise(run, rollout)
        with within(seen, run, rollout, "groups"):
            if rollout.drawn:
                own_sampler.require_own_prompts(rollout)
                own_sampler.require_own_images(rollout)
        with within(seen, run, rollout, "prompts"):
            groups.require_turns(seen, run, rollout)
    if surplus := max((rollout.surplus for rollout in seen.exact.rounds), default=0):
        why = f"up to {surplus} beside a rollout are never trained on, and were taken for an evaluation"
        return Remark(0, "the groups that are trained on are whole", unjudged={"further samples": why})
    return None


def require_options(seen: LaunchSeen) -> Remark:

    def require(reached: options.Reached) -> None:
        if not reached.holds:
            summary = f"{seen.option(reached.setting)} does not reach {reached.place}"
            summary = _OF_NO_OPTION.get(reached.setting, summary)
            setting, _, expected, got, line, evidence = reached
            evidence = got if evidence is None else evidence
            flag(Violation(summary, kind=setting, expected=expected, got=got, evidence=evidence, line=line))

    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "groups"):
            for reached in own_sampler.reached(run, rollout) if rollout.drawn else options.sampler(run, rollout):
                require(reached)
        with within(seen, run, rollout, "steps"):
            for number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
                for reached in chain(
                    options.lora(run, step, update), options.optimizer(run, update), options.forwards(run, step)
                ):
                    with part(number):
                        require(reached)
    for rollout, number, reached in options.weights_off_course(seen.exact):
        with within(seen, seen.exact, rollout, "steps"), part(number):
            require(reached)
    with within(seen, seen.exact, None, "groups"):
        course.require_a_moving_window(seen)
    unjudged = {}
    if seen.native.recipe.reduce_precision and not seen.native.reduce_precisions:
        unjudged[seen.option("reduce_precision")] = "no call of FSDP2's fully_shard was seen"
    return Remark(0, "every option that was read arrived", unjudged=unjudged)


def _require_the_diffusion_model(seen: LaunchSeen, what: str) -> None:
    if seen.exact.recipe.algorithm == ANOTHER_NETWORK:
        raise NotCovered({what: "the job keeps the diffusion model frozen, and trains a network of its own"})


def require_each_pair_once(seen: LaunchSeen) -> None:
    _require_the_diffusion_model(seen, "which samples are trained")
    has_counted_all = True
    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "steps"):
            pairs.require_step_count(seen, rollout)
        if not run.recipe.is_grpo:
            with within(seen, run, rollout, "ranks"):
                has_counted_all &= any_objective.require_equal_shares(run, rollout)
            continue
        with within(seen, run, rollout, "ranks"):
            pairs.require_none_too_often(seen, rollout)
            pairs.require_each_samples_share(run, rollout)
        with within(seen, run, rollout, "ranks"):
            pairs.require_all_in_equal_steps(seen, run, rollout)
    if not has_counted_all:
        raise NotCovered(dict([any_objective.STRANGE_ROWS]))


def require_rewards(seen: LaunchSeen) -> Remark:
    _require_the_diffusion_model(seen, "the direction of a sample's gradient")
    judged = 0
    for run, rollout in rounds(seen):
        if not rollout.number and rollout.seen.steps:
            with within(seen, run, rollout, "steps"):
                judged += any_objective.require_directions(run, rollout)
    if not judged:
        why = "no gradient of the first step points towards a group's best or worst sample, or away from it"
        raise NotCovered({"the direction of a sample's gradient": why})
    return Remark(0, f"{plural(judged, 'sample')} that are best or worst in their group move the right way")


def require_updates(seen: LaunchSeen) -> Remark:
    unjudged, recipe, was_due = {}, seen.exact.recipe, False
    for run, rollout in rounds(seen):
        # Under GRPO, launch.gradient holds the step against the oracle's.
        for number, step in enumerate(rollout.seen.steps) if run is seen.exact and not recipe.is_grpo else ():
            if step.forwards and not (comparison := replay.compare_with_the_passes(run, rollout, step)).holds:
                summary = f"the gradient of step {number} is not the sum of its backward passes, clipped as asked"
                cause = "it is cleared, clipped or changed between the passes, or is not reduced over the ranks"
                violation = comparison.violation(summary, cause, kind="other-sum", drift=DRIFTS["fp32"])
                violation.line = rollout.updates[number].line
                with within(seen, run, rollout, "steps"), part(number):
                    raise violation
        if run is seen.exact and recipe.algorithm == ANOTHER_NETWORK:
            with within(seen, run, rollout, "steps"):
                any_objective.require_one_gradient(rollout)
    with within(seen, seen.exact, None, "steps"):
        if not course.require_the_schedule(seen):
            unjudged[seen.option("learning_rate")] = "it follows a schedule whose formula the suite does not know"
    for run in filter(None, (seen.exact, seen.long)):
        with within(seen, run, None, "weight sync"):
            was_due |= course.require_averages(run)
    if recipe.ema_steps is not None:
        unjudged["the EMA's decay" if was_due else "the EMA"] = (
            "any average of the weights so far passes" if was_due else "no image was seen to be made on it"
        )
    return Remark(
        0, "each rate is its schedule's, and images are made on weights that it has trained", unjudged=unjudged
    )


def _require_fresh_weights(seen: LaunchSeen) -> None:
    """In fp32 stale weights are far beyond the tolerance of the other checks."""
    run = seen.native
    steps = [(rollout, step) for rollout in run.rounds if not rollout.has_nan_reward for step in rollout.seen.steps]
    for (_, earlier), (rollout, step) in pairwise(steps if run.recipe.precision != "fp32" else ()):
        with within(seen, run, rollout, "ranks"):
            replay.require_fresh_weights(run, rollout, step, earlier.weights)


def _require_own_outputs(seen: LaunchSeen) -> Remark:
    remarks, unjudged = [], dict[str, str]()
    for run, rollout in rounds(seen):
        unjudged |= [any_objective.STRANGE_ROWS] * any_objective.has_strange_rows(rollout)
        for number, step in enumerate(rollout.seen.steps):
            with within(seen, run, rollout, "ranks"), part(number):
                if comparison := any_objective.compare_outputs(run, rollout, step):
                    remarks.append(comparison.remark())
    if not remarks:
        raise NotCovered(unjudged) if unjudged else NotReached
    return closest(remarks)._replace(unjudged=unjudged)


def require_first_ratios(seen: LaunchSeen) -> Remark:
    _require_the_diffusion_model(seen, "the forwards that are trained")
    _require_fresh_weights(seen)
    if not seen.exact.recipe.is_grpo:
        return _require_own_outputs(seen)
    remarks, unseen = [], set()
    for run, rollout in rounds(seen):
        if not (rollout.seen.steps and rollout.seen.steps[0].members):
            continue
        first = FirstForwards(run, rollout)
        remarks.append(first.comparison.remark())
        with within(seen, run, rollout, "ranks"):
            if not first.comparison.holds:
                flag(first.violation(DRIFTS[run.recipe.precision]))
            require_whole_texts(text_lengths(run, rollout))
            if rollout.drawn and not own_sampler.require_stored_log_probs(run, rollout):
                unseen.add(run.recipe.precision)
    require_whole_texts([seen.long_text] if seen.long_text else [])
    if not remarks:
        raise NotReached
    why = "no ratio was seen of a forward that repeats the sampler's"
    return closest(remarks)._replace(
        unjudged={f"the stored log-probs in {precision}": why for precision in sorted(unseen)}
    )


def _explain(run: RunSeen, rollout: Round, number: int, violation: Violation) -> None:
    blame = FirstForwards(run, rollout, number).first_difference() or violation.blame
    violation.blame = with_how_to_declare(blame, run.declared.objective_file)
    violation.line = rollout.updates[number].line
    violation.figures = [*violation.figures, pairs.picture(rollout, number)]


def require_gradients(seen: LaunchSeen) -> Remark:
    _require_the_diffusion_model(seen, "the gradient")
    if not seen.exact.recipe.is_grpo:
        if noised_gradient.has_an_oracle(seen.exact):
            return noised_gradient.require_gradients(seen)
        raise NotCovered({"the gradient": f"there is no oracle for {seen.exact.recipe.algorithm}"})
    remarks, before = [], None
    unjudged = dict.fromkeys(switched_on(seen.exact.recipe), MOVES_NOTHING)
    idle = [formula for formula in seen.exact.declared.objective_file.of_pairs if formula.terms]
    native_gradient = f"the gradient in {seen.native.recipe.precision}"
    unjudged[native_gradient] = (
        "on the tiny model rounding drowns it, or a loss scaler skipped every step; fp32 was judged"
    )
    scale_shows, networks, clipped_ends = False, set(), set()
    for run, rollout in rounds(seen):
        observation, before = with_advantages(run, rollout), before if rollout.number else None
        for number, (step, update) in enumerate(zip(observation.steps, rollout.updates, strict=True)):
            # A loss scaler backs off until fp16 no longer overflows, which takes more steps than are run here.
            if update.skipped and run.recipe.precision == "fp16":
                continue
            if not step.members:
                with within(seen, run, rollout, "steps"), part(number):
                    require_no_gradient(step, update, number)
                continue
            expected = ExpectedInLaunch(observation, number, run, seen.flags, before)
            with within(seen, run, rollout, "steps"), part(amend=partial(_explain, run, rollout, number)):
                remarks.append(expected.require("the gradient is not the oracle's"))
            before = step.gradients[0]
            networks |= {forward.network for forward in step.forwards}
            if run is seen.exact:
                scale_shows |= bool(expected.exact.any()) and not expected.is_clipped_by_norm
                clipped_ends |= expected.clipped_ends
                idle = [formula for formula in idle if not expected.differs_from(expected.without_formula(formula))]
                unjudged = {
                    setting: why
                    for setting, why in unjudged.items()
                    if setting == native_gradient or not expected.is_moved_by(setting)
                }
            elif expected.compare(before).tolerance < _LOOSEST_TOLERANCE:
                unjudged.pop(native_gradient, None)
    if not remarks:
        raise NotReached
    if clipped_ends and "clip_range" not in unjudged:
        for end in {"lower", "upper"} - clipped_ends:
            unjudged[f"the {end} end of the clip range"] = "on the tiny model no pair is clipped there"
    if not scale_shows:
        unjudged["the scale of the loss"] = "the norm of every step was clipped"
    if seen.exact.recipe.second_guidance_scale is not None and networks == {MAIN_NETWORK}:
        unjudged["second_guidance_scale"] = "no step that was drawn belongs to the second network"
    by_option = {seen.option(setting): why for setting, why in unjudged.items()}
    return closest(remarks)._replace(unjudged=by_option | dict.fromkeys(map(label, idle), MOVES_NOTHING))


def require_synced_weights(seen: LaunchSeen) -> None:
    resumed = [(seen.resumed, rollout) for rollout in seen.resumed.rounds[:1] if rollout.served] if seen.resumed else []
    for run, rollout in chain(rounds(seen, with_nan_reward=True), resumed):
        if not rollout.seen.steps:
            continue
        trainers = merged(
            {name: tensor.double() for name, tensor in rollout.seen.weights.tensors.items()}, run.recipe.lora_scale
        )
        for served in {id(served.weights): served for served in rollout.served}.values():
            if wrong := furthest_weight(served.weights.tensors, trainers, run.recipe.precision):
                is_untouched = served.weights.tensors[wrong.name].equal(run.checkpoint.tensors[wrong.name])
                blame = "it is still the checkpoint's" if is_untouched else ""
                if served.ignored:
                    weights = plural(len(served.ignored), "weight")
                    blame = f"the engine dropped {weights} that it was sent, such as {served.ignored[0]}"
                with within(seen, run, rollout, "weight sync"):
                    raise Violation(
                        f"the engine {served.engine} samples on other weights",
                        kind="other-weights",
                        expected="the trainer's weights, LoRA merged",
                        got=str(wrong),
                        evidence=wrong.evidence,
                        blame=blame,
                        line=served.line,
                    )
        if rollout.drawn:
            with within(seen, run, rollout, "weight sync"):
                own_sampler.require_the_trainers_weights(run, rollout)


def require_resuming(seen: LaunchSeen) -> Remark | None:
    _require_the_diffusion_model(seen, "resuming")
    run = seen.resumed
    if run is None or run.stuck or stopped_early(seen.exact):
        raise NotReached
    loads_only_weights = run.declared.policy(Launch).resumes == "weights"
    if run.raised or not (run.rounds and (run.rounds[0].updates or not loads_only_weights)):
        with within(seen, run, None, "steps"):
            got, line = run.raised or "no rollout", run.raised.line if run.raised else None
            summary = "the launch does not go on from its checkpoint"
            flag(Violation(summary, kind="does-not-resume", expected="the last rollout", got=got, line=line))
        return None
    rollout, unstopped = run.rounds[0], seen.exact.rounds[seen.exact.recipe.rollouts - 1]
    if loads_only_weights:
        with within(seen, run, rollout, "steps"):
            saved_weights.require_saved_weights(run, seen.long or seen.exact)
        return Remark(0, "it goes on from the weights that it saved, which are all that it is declared to load")
    with within(seen, run, rollout, "prompts"):
        resume.require_same_draws(rollout, unstopped)
    with within(seen, run, rollout, "steps"):
        if len(run.rounds) > 1 or len(rollout.updates) != len(unstopped.updates):
            got = "more rollouts" if len(run.rounds) > 1 else plural(len(rollout.updates), "step")
            summary, counts = "it has lost count of its rollouts or steps", (len(run.rounds), len(rollout.updates))
            expected = f"one rollout of {len(unstopped.updates)} steps"
            flag(Violation(summary, kind="lost-count", expected=expected, got=got, evidence=counts))
        if resume.has_the_same_noise(rollout, unstopped):
            resume.require_same_steps(rollout, unstopped)
        elif not resume.require_the_same_course(seen.exact, rollout):
            why = "the resumed job draws other noise, and only AdamW with one group of parameters can then be followed"
            return Remark(0, "it goes on from its weights", unjudged={"the optimizer's state after a resume": why})
    return None
