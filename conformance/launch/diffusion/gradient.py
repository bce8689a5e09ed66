"""Judges `launch.gradient` for a diffusion job: each optimizer step has the gradient that the oracle computes.

The oracle starts from the rewards and from the trainer's weights at that step, so a fault in the advantages, the loss,
the accumulation or the norm clipping shows here. `pair_gradient` computes GRPO's gradient, and `noised_gradient` judges
the other objectives that have an oracle.

A pass says nothing of an option that made no difference on the tiny model, so such options are reported as unjudged.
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
from trainconform.conformance.launch.diffusion.rounds import (
    finished_rollouts,
    locating_violations,
    skip_if_model_is_frozen,
)
from trainconform.contract.launches import LaunchSeen, Round, RunSeen, Update
from trainconform.contract.observation import MAIN_NETWORK, Step
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, is_blame_wanted, part

# If the tolerance in the launch's own dtype is looser than this, a faulty trainer could pass, so the gradient in that
# dtype is reported as not judged.
_LOOSEST_TOLERANCE = 0.5


class _Coverage:
    """Tracks which parts of the GRPO loss have mattered in some step, so that the rest can be reported as unjudged.

    A setting, or a formula that the user has declared, is idle until leaving it out would clearly change the gradient
    of a step.
    """

    def __init__(self, launch: LaunchSeen) -> None:
        self._launch = launch
        self._idle_settings = switched_on(launch.exact.recipe, GRPO_SETTINGS)
        self._idle_formulas = [formula for formula in launch.exact.declared.objective_file.of_pairs if formula.terms]
        self._trained_networks: set[str] = set()
        self._clipped_ends: set[str] = set()
        self._has_judged_scale = False
        self._has_judged_native_dtype = False

    def add(self, run: RunSeen, expected: ExpectedInLaunch) -> None:
        """Notes what one step could show. Options count only in the exact run, whose tolerance is tight."""
        self._trained_networks |= {forward.network for forward in expected.step.forwards}
        if run is not self._launch.exact:
            self._has_judged_native_dtype |= expected.compare(expected.step.gradients[0]).tolerance < _LOOSEST_TOLERANCE
            return
        gradient = expected.gradient
        # Norm clipping erases the gradient's scale, so only an unclipped step can show a wrong factor on the loss.
        self._has_judged_scale |= bool(gradient.exact.any()) and not gradient.is_clipped
        self._clipped_ends |= expected.clipped_ends()
        self._idle_formulas = [formula for formula in self._idle_formulas if not expected.is_moved_by_formula(formula)]
        self._idle_settings = [setting for setting in self._idle_settings if not expected.is_moved_by_setting(setting)]

    def unjudged(self) -> dict[str, str]:
        """Returns each thing that no step could show, with the reason."""
        launch = self._launch
        unjudged = dict.fromkeys(map(launch.option, self._idle_settings), MOVES_NOTHING)
        if not self._has_judged_native_dtype:
            why = "on the tiny model rounding drowns it, or a loss scaler skipped every step; fp32 was judged"
            unjudged[f"the gradient in {launch.native.recipe.precision}"] = why
        if self._clipped_ends and "clip_range" not in self._idle_settings:
            for end in {"lower", "upper"} - self._clipped_ends:
                unjudged[f"the {end} end of the clip range"] = "on the tiny model no pair is clipped there"
        if not self._has_judged_scale:
            unjudged["the scale of the loss"] = "the norm of every step was clipped"
        if launch.exact.recipe.second_guidance_scale is not None and self._trained_networks == {MAIN_NETWORK}:
            unjudged[launch.option("second_guidance_scale")] = "no step that was drawn belongs to the second network"
        return unjudged | dict.fromkeys(map(label, self._idle_formulas), MOVES_NOTHING)


def _require_no_gradient(step: Step, update: Update, step_number: int) -> None:
    """Requires that a step without forwards has no gradient, since any would be left over from an earlier step.

    A step whose forwards hold only unknown latents passes here, since `launch.trains-once` reports it.
    """
    if not step.forwards and any(gradient.any() for gradient in step.gradients):
        raise Violation(
            f"step {step_number} has a gradient, and no forward that it could come from",
            kind="stale-gradient",
            expected="no gradient",
            got="one that is not zero",
            line=update.line,
        )


def _explain(run: RunSeen, rollout: Round, step_number: int, violation: Violation) -> None:
    """Adds to a wrong gradient's violation its likely cause, the line that made the loss, and a picture of the step.

    The violation already has a blame that was fitted to the gradient. If the model was given a wrong input, that is the
    more direct explanation, and replaces it.
    """
    if not is_blame_wanted():
        return
    blame = FirstForwards(run, rollout, step_number).first_difference() or violation.blame
    violation.blame = with_how_to_declare(blame, run.declared.objective_file)
    violation.line = rollout.updates[step_number].loss_line
    violation.figures = [*violation.figures, picture_of_step(rollout, step_number)]


def _require_grpo_gradients(launch: LaunchSeen) -> Remark:
    remarks = []
    coverage = _Coverage(launch)
    # A wrong gradient is searched for the one of the step before, which a missing `zero_grad` would leave in it.
    previous_gradient = None
    for run, rollout in finished_rollouts(launch):
        observation = with_advantages(run, rollout)
        if rollout.number == 0:
            previous_gradient = None
        for step_number, (step, update) in enumerate(zip(observation.steps, rollout.updates, strict=True)):
            # A loss scaler backs off until fp16 no longer overflows, which takes more steps than are run here.
            if update.skipped and run.recipe.precision == "fp16":
                continue
            if not step.members:
                with locating_violations(launch, run, rollout, stage="steps"), part(step_number):
                    _require_no_gradient(step, update, step_number)
                continue
            expected = ExpectedInLaunch(observation, step_number, run, launch.flags, previous_gradient)
            explain = partial(_explain, run, rollout, step_number)
            with locating_violations(launch, run, rollout, stage="steps"), part(amend=explain):
                remarks.append(expected.require("the gradient is not the oracle's"))
            previous_gradient = step.gradients[0]
            coverage.add(run, expected)
    if not remarks:
        raise NotReached
    return closest(remarks)._replace(unjudged=coverage.unjudged())


def require_gradients(launch: LaunchSeen) -> Remark:
    """Compares each step's gradient with the oracle's, for whichever objective the job trains."""
    skip_if_model_is_frozen(launch, "the gradient")
    if launch.exact.recipe.is_grpo:
        return _require_grpo_gradients(launch)
    if noised_gradient.has_an_oracle(launch.exact):
        return noised_gradient.require_gradients(launch)
    raise NotCovered({"the gradient": f"there is no oracle for {launch.exact.recipe.algorithm}"})
