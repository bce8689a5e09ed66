"""Tests that lawful policies pass in every contract, and that a wrong declaration gets the right one as advice."""

import pytest

from tests.forks import examine, with_outcome
from tests.honest.adapter import Honest
from trainconform import PromptsCase
from trainconform.conformance import all_laws
from trainconform.contract.cases.samples import AdvantagesCase
from trainconform.contract.policies import Launch, alternatives, choices
from trainconform.fixtures.probes.advantages import GROUPS
from trainconform.fixtures.probes.prompts import BATCHES
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.policies import Advantages, Gradient, Guidance, Prompts, Ranks, Schedule, Sde, Sigmas, Split

REACHED = (
    *("flatten", "sigmas", "split", "schedule.equal-counts", "conditioning.padding", "guidance", "sde", "gradient"),
    *("ranks.same-collectives", "ranks.gradient"),
)


def assert_all_hold(checks):
    assert with_outcome(checks, "passed")
    assert not {
        check.id: check.message for check in checks.values() if check.outcome not in ("passed", "not-applicable")
    }


@pytest.mark.parametrize(
    "declared",
    [
        [
            *(Sigmas(absent="refuse"), Guidance(guides_above="never"), Sde(inputs="fp32"), Gradient(order="any")),
            Split(layout="any", remainder="uneven"),
        ],
        [
            *(Sigmas(source="timesteps"), Gradient(unit="samples"), Schedule(ragged="refuse")),
            Split(remainder="pad", carries_schedule=False),
        ],
    ],
    ids=["shuffled, unguided and uneven", "samples, t/1000 and padded"],
)
def test_choices_that_reach_into_other_contracts_raise_no_alarm_there(declared):
    checks = examine(Honest([*declared, Ranks(count_guard=False)]), *REACHED)
    assert_all_hold(checks)
    assert {law for law in checks if law.startswith(("gradient", "ranks"))} <= with_outcome(checks, "passed")


@pytest.mark.parametrize(
    "policy",
    [
        *(Split(layout=layout, remainder=rest) for layout in ("strided", "any") for rest in ("uneven", "pad")),
        Prompts(span="batches", placement="scattered"),
        Prompts(span="batches", at_end="wrap"),
        Prompts(at_end="wrap", placement="scattered"),
        Advantages(eps_form="floor", std="population", std_scope="batch"),
        Advantages(eps_form="under-root", eps=1e-8),
    ],
    ids=lambda policy: "-".join(map(str, policy.model_dump(exclude_defaults=True).values())),
)
def test_choices_of_one_contract_combine(policy):
    assert_all_hold(examine(Honest([policy]), policy.contract))


def test_uneven_shards_need_equal_counts_unless_the_loop_is_judged_on_ranks():
    trainer = Honest([Split(remainder="uneven")])
    trainer.contracts = ("split", "schedule")
    assert with_outcome(examine(trainer, "schedule.equal-counts"), "failed")


@pytest.mark.parametrize(
    ("policy", "probe", "case", "law"),
    [
        (Advantages(eps_form="floor"), GROUPS, AdvantagesCase(((0.0, 1.2e-4),)), "advantages.oracle"),
        (Advantages(eps_form="under-root"), GROUPS, AdvantagesCase(((0.0, 1.2e-4),)), "advantages.oracle"),
        (Prompts(at_end="wrap"), BATCHES, PromptsCase(4, 1, 3, 1, epoch=1, seed=2), "prompts.repeats"),
    ],
    ids=["floor", "under-root", "4 prompts in batches of 3"],
)
def test_a_small_input_is_lawful_under_its_policy_alone(policy, probe, case, law):
    def broken(declared):
        trainer = Honest([policy])
        trainer.policies = [declared]
        all_laws()
        sweep = Examination(trainer).sweep(probe, "cpu", ("default", case))
        assert sweep.error is None
        return {law_result.law for law_result in sweep.law_results if law_result.finding}

    assert broken(policy) == set()
    assert law in broken(type(policy)())


@pytest.mark.parametrize(
    ("does", "law", "advice"),
    [
        (Sigmas(absent="refuse"), "sigmas.fallback", "sigmas.absent=refuse"),
        (Sigmas(absent="refuse"), "flatten.scheduler", "sigmas.absent=refuse"),
        (Sigmas(source="timesteps"), "sde.log-prob", "sigmas.source=timesteps"),
        (Split(layout="any"), "split.layout", "split.layout=any"),
        (Split(remainder="uneven"), "split.equal", "split.remainder=uneven"),
        (Split(remainder="pad"), "split.conserves", "split.remainder=pad"),
        (Guidance(guides_above="never"), "gradient.guidance", "guidance.guides_above=never"),
        (Gradient(order="any"), "gradient.steps", "gradient.order=any"),
        (Prompts(placement="scattered"), "prompts.one-rank", "prompts.placement=scattered"),
        (Prompts(span="batches"), "prompts.guards", "prompts.span=batches"),
        (Prompts(at_end="wrap"), "prompts.repeats", "prompts.at_end=wrap"),
        (Advantages(eps_form="floor"), "advantages.oracle", "advantages.eps_form=floor"),
        (Advantages(eps_form="under-root"), "advantages.oracle", "advantages.eps_form=under-root"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_undeclared_choice_fails_and_is_named(does, law, advice):
    trainer = Honest([does])
    trainer.policies = []
    check = examine(trainer, law)[law]
    assert (check.outcome, check.failure.would_hold) == ("failed", f"--set {advice}")


def test_an_sde_step_that_wants_fp32_is_told_so():
    check = examine(Honest([Sde(inputs="fp32")]), "sde.log-prob", overrides={"sde.inputs": "any"})["sde.log-prob"]
    assert check.outcome == "failed" and "sde.inputs=fp32" in check.message


def test_a_switch_with_a_third_value_is_listed_by_its_values_and_never_advised():
    assert choices("launch")["resumes"] == "true | false | weights"
    assert "resumes" not in dict(alternatives(Launch(resumes="weights")))
