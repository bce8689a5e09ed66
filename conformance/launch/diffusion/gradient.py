"""Judges `launch.gradient` for a diffusion job: each step's gradient is the oracle's, from the rewards up.

A pass says nothing of an option that made no difference on the tiny model, so such options are reported as not judged.
"""

from __future__ import annotations

from functools import partial

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.launch.declaring import MOVES_NOTHING, label, with_how_to_declare
from trainconform.conformance.launch.diffusion import noised_gradient
from trainconform.conformance.launch.diffusion.advantages import with_advantages
from trainconform.conformance.launch.diffusion.clipped_gradient import switched_on
from trainconform.conformance.launch.diffusion.first_forwards import FirstForwards
from trainconform.conformance.launch.diffusion.pair_gradient import GRPO_SETTINGS, ExpectedInLaunch
from trainconform.conformance.launch.diffusion.pairs import picture_of_step
from trainconform.conformance.launch.diffusion.rounds import rounds, skip_if_model_is_frozen, within
from trainconform.contract.launches import LaunchSeen, Round, RunSeen, Update
from trainconform.contract.observation import MAIN_NETWORK, Step
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, is_blame_wanted, part

# If the tolerance in the launch's own dtype is looser than this, a faulty trainer could pass, so the gradient in that
# dtype is reported as not judged.
_LOOSEST_TOLERANCE = 0.5


class _Coverage:
    """Keeps track of what the GRPO steps so far could have shown to be wrong."""

    def __init__(self, seen: LaunchSeen) -> None:
        self._seen = seen
        self._idle_settings = switched_on(seen.exact.recipe, GRPO_SETTINGS)
        self._idle_formulas = [formula for formula in seen.exact.declared.objective_file.of_pairs if formula.terms]
        self._networks: set[str] = set()
        self._clipped_ends: set[str] = set()
        self._has_judged_scale = False
        self._has_judged_native_dtype = False

    def add(self, run: RunSeen, expected: ExpectedInLaunch) -> None:
        self._networks |= {forward.network for forward in expected.step.forwards}
        if run is not self._seen.exact:
            self._has_judged_native_dtype |= expected.compare(expected.step.gradients[0]).tolerance < _LOOSEST_TOLERANCE
            return
        gradient = expected.gradient
        self._has_judged_scale |= bool(gradient.exact.any()) and not gradient.is_clipped
        self._clipped_ends |= expected.clipped_ends()
        self._idle_formulas = [formula for formula in self._idle_formulas if not expected.is_moved_by_formula(formula)]
        self._idle_settings = [setting for setting in self._idle_settings if not expected.is_moved_by_setting(setting)]

    def unjudged(self) -> dict[str, str]:
        """Returns each thing that no step could show, with the reason."""
        seen = self._seen
        unjudged = dict.fromkeys(map(seen.option, self._idle_settings), MOVES_NOTHING)
        if not self._has_judged_native_dtype:
            why = "on the tiny model rounding drowns it, or a loss scaler skipped every step; fp32 was judged"
            unjudged[f"the gradient in {seen.native.recipe.precision}"] = why
        if self._clipped_ends and "clip_range" not in self._idle_settings:
            for end in {"lower", "upper"} - self._clipped_ends:
                unjudged[f"the {end} end of the clip range"] = "on the tiny model no pair is clipped there"
        if not self._has_judged_scale:
            unjudged["the scale of the loss"] = "the norm of every step was clipped"
        if seen.exact.recipe.second_guidance_scale is not None and self._networks == {MAIN_NETWORK}:
            unjudged[seen.option("second_guidance_scale")] = "no step that was drawn belongs to the second network"
        return unjudged | dict.fromkeys(map(label, self._idle_formulas), MOVES_NOTHING)


def _require_no_gradient(step: Step, update: Update, number: int) -> None:
    """Requires that a step without forwards has no gradient. Forwards on unknown latents fail `launch.trains-once`."""
    if not step.forwards and any(gradient.any() for gradient in step.gradients):
        raise Violation(
            f"step {number} has a gradient, and no forward that it could come from",
            kind="stale-gradient",
            expected="no gradient",
            got="one that is not zero",
            line=update.line,
        )


def _explain(run: RunSeen, rollout: Round, number: int, violation: Violation) -> None:
    """Adds a line and a picture. A wrong input to the model explains more than a fit does, and replaces its blame."""
    if not is_blame_wanted():
        return
    blame = FirstForwards(run, rollout, number).first_difference() or violation.blame
    violation.blame = with_how_to_declare(blame, run.declared.objective_file)
    violation.line = rollout.updates[number].loss_line
    violation.figures = [*violation.figures, picture_of_step(rollout, number)]


def _require_grpo_gradients(seen: LaunchSeen) -> Remark:
    remarks = []
    coverage = _Coverage(seen)
    previous_gradient = None
    for run, rollout in rounds(seen):
        observation = with_advantages(run, rollout)
        if rollout.number == 0:
            previous_gradient = None
        for number, (step, update) in enumerate(zip(observation.steps, rollout.updates, strict=True)):
            # A loss scaler backs off until fp16 no longer overflows, which takes more steps than are run here.
            if update.skipped and run.recipe.precision == "fp16":
                continue
            if not step.members:
                with within(seen, run, rollout, "steps"), part(number):
                    _require_no_gradient(step, update, number)
                continue
            expected = ExpectedInLaunch(observation, number, run, seen.flags, previous_gradient)
            with within(seen, run, rollout, "steps"), part(amend=partial(_explain, run, rollout, number)):
                remarks.append(expected.require("the gradient is not the oracle's"))
            previous_gradient = step.gradients[0]
            coverage.add(run, expected)
    if not remarks:
        raise NotReached
    return closest(remarks)._replace(unjudged=coverage.unjudged())


def require_gradients(seen: LaunchSeen) -> Remark:
    skip_if_model_is_frozen(seen, "the gradient")
    if seen.exact.recipe.is_grpo:
        return _require_grpo_gradients(seen)
    if noised_gradient.has_an_oracle(seen.exact):
        return noised_gradient.require_gradients(seen)
    raise NotCovered({"the gradient": f"there is no oracle for {seen.exact.recipe.algorithm}"})
