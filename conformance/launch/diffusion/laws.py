"""The body of each launch law, for a diffusion job."""

from __future__ import annotations

from functools import partial
from itertools import chain

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.declaring import MOVES_NOTHING, label, with_how_to_declare
from trainconform.conformance.launch.diffusion import groups, options, own_sampler, pairs, resume
from trainconform.conformance.launch.diffusion.gradient import ExpectedInLaunch, require_no_gradient, switched_on
from trainconform.conformance.launch.diffusion.on_policy import FirstForwards, require_whole_texts, text_lengths
from trainconform.conformance.launch.diffusion.rounds import rounds, stopped_early, within
from trainconform.conformance.launch.diffusion.scores import with_advantages
from trainconform.conformance.launch.diffusion.weights import furthest_weight
from trainconform.conformance.launch.endings import deadlock
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.fixtures.engine.trial import NotReached, Remark, Violation, flag, part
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
    for run in filter(None, (seen.exact, seen.native, seen.resumed, seen.all_equal)):
        if run.stuck:
            with within(seen, run, None, "ranks"):
                raise deadlock(run.stuck, [len(rollout.updates) for rollout in run.rounds])
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached


def require_groups(seen: LaunchSeen) -> None:
    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "groups"):
            groups.require_whole_groups(seen, run, rollout)
        with within(seen, run, rollout, "groups"):
            (own_sampler if rollout.drawn else groups).require_distinct_noise(run, rollout)
        with within(seen, run, rollout, "groups"):
            if rollout.drawn:
                own_sampler.require_own_prompts(rollout)
        with within(seen, run, rollout, "prompts"):
            groups.require_turns(seen, run, rollout)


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
    unjudged = (
        {} if seen.exact.recipe.learning_rate_is_constant else {seen.option("learning_rate"): "it follows a schedule"}
    )
    if seen.native.recipe.reduce_precision and not seen.native.reduce_precisions:
        unjudged[seen.option("reduce_precision")] = "no call of FSDP2's fully_shard was seen"
    return Remark(0, "every option that was read arrived", unjudged=unjudged)


def require_each_pair_once(seen: LaunchSeen) -> None:
    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "steps"):
            pairs.require_step_count(seen, rollout)
        with within(seen, run, rollout, "ranks"):
            pairs.require_none_too_often(seen, rollout)
            pairs.require_each_samples_share(run, rollout)
        with within(seen, run, rollout, "ranks"):
            pairs.require_all_in_equal_steps(seen, run, rollout)


def require_first_ratios(seen: LaunchSeen) -> Remark:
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
    violation.blame = with_how_to_declare(blame, run.declared.own)
    violation.line = rollout.updates[number].line
    violation.figures = [*violation.figures, pairs.picture(rollout, number)]


def require_gradients(seen: LaunchSeen) -> Remark:
    remarks, before = [], None
    unjudged = dict.fromkeys(switched_on(seen.exact.recipe), MOVES_NOTHING)
    idle = [formula for formula in seen.exact.declared.own.of_pairs if formula.terms]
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
            expected = ExpectedInLaunch(observation, number, run.declared, seen.flags, before)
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
    resumed = [(seen.resumed, rollout) for rollout in seen.resumed.rounds[:1]] if seen.resumed else []
    for run, rollout in chain(rounds(seen, with_nan_reward=True), resumed):
        if not rollout.seen.steps:
            continue
        if rollout.drawn:
            with within(seen, run, rollout, "weight sync"):
                own_sampler.require_the_trainers_weights(run, rollout)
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


def require_resuming(seen: LaunchSeen) -> None:
    run = seen.resumed
    if run is None or run.stuck or stopped_early(seen.exact):
        raise NotReached
    unstopped = seen.exact.rounds[seen.exact.recipe.rollouts - 1]
    if run.raised or not run.rounds:
        with within(seen, run, None, "steps"):
            got, line = run.raised or "no rollout", run.raised.line if run.raised else None
            summary = "the launch does not go on from its checkpoint"
            flag(Violation(summary, kind="does-not-resume", expected="the last rollout", got=got, line=line))
        return
    rollout = run.rounds[0]
    with within(seen, run, rollout, "prompts"):
        resume.require_same_draws(rollout, unstopped)
    with within(seen, run, rollout, "steps"):
        if len(run.rounds) > 1 or len(rollout.updates) != len(unstopped.updates):
            got = "more rollouts" if len(run.rounds) > 1 else plural(len(rollout.updates), "step")
            summary, counts = "it has lost count of its rollouts or steps", (len(run.rounds), len(rollout.updates))
            expected = f"one rollout of {len(unstopped.updates)} steps"
            flag(Violation(summary, kind="lost-count", expected=expected, got=got, evidence=counts))
        resume.require_same_steps(rollout, unstopped)
