"""Tests against false alarms: a correct trainer passes under the policies that it follows, and under no others."""

from typing import get_args

import pytest
import torch

from tests.forks import OF_LANGUAGE_JOBS, ONLY_ON_REQUEST, examine, with_outcome
from tests.honest import data
from tests.honest.adapter import Honest
from tests.honest.model import Habits
from trainconform import policies
from trainconform.adapters import Reference
from trainconform.contract.policies import CONTRACTS

# These only narrow which cases are tried, or how the harness reads a loader.
NOT_BEHAVIOUR = {"mode", "context_parallel", "virtual_pipeline", "reports_step_size", "skips_stale_tags"}
OTHER_VALUES = [
    (contract, name, value)
    for contract in Honest.contracts
    for name, field in CONTRACTS[contract].model_fields.items()
    for value in get_args(field.annotation)[1:]
    if name not in NOT_BEHAVIOUR
]
IN_THE_LOOP = {"guidance": ["gradient.guidance"], "sde": ["gradient.bf16"]}


def problems(checks):
    return {check.id: check.message for check in checks.values() if check.outcome not in ("passed", "not-applicable")}


def test_the_reference_holds_every_law_but_those_of_language_jobs():
    checks = examine(Reference())
    assert with_outcome(checks, "passed") == set(checks) - OF_LANGUAGE_JOBS - ONLY_ON_REQUEST
    assert with_outcome(checks, "not-applicable") == OF_LANGUAGE_JOBS | ONLY_ON_REQUEST
    assert all(check.cases for check in checks.values() if check.outcome == "passed")


def test_a_trainer_written_another_way_and_with_other_policies_passes():
    checks = examine(Honest(), *Honest.contracts)
    # It has no guard, so with uneven shards one rank refuses alone.
    assert set(problems(checks)) == {"ranks.refuse-together"}
    assert with_outcome(checks, "not-applicable") == {
        *(
            "conditioning.expand",
            "conditioning.same-forward",
            "sde.on-policy",
            "sde.sampling",
            "packing.announces-drop",
        ),
        *("prompts.one-rank", "advantages.isolation", "advantages.labels", "ranks.count-guard"),
    }


@pytest.mark.parametrize(("contract", "name", "value"), OTHER_VALUES)
def test_the_oracle_follows_each_policy(contract, name, value):
    trainer = Honest([CONTRACTS[contract](**{name: value})])
    assert not problems(examine(trainer, contract, *IN_THE_LOOP.get(contract, [])))


@pytest.mark.parametrize(
    "declared",
    [
        {"batching": "static", "ragged": "refuse", "leftover": "short-step"},
        {"batching": "static", "planner": "per-rank"},
        {"planner": "per-rank", "packer": "unspecified", "cap": "hard"},
        {"packer": "unspecified", "cap": "unenforced"},
        {"context_parallel": False, "virtual_pipeline": False, "reports_step_size": False},
    ],
    ids=str,
)
def test_packing_policies_combine(declared):
    assert not problems(examine(Honest([policies.Packing(**declared)]), "packing"))


@pytest.mark.parametrize(
    ("policy", "value", "law"),
    [
        ("flatten.no_selection", "all-steps", "flatten.complete"),
        ("split.layout", "strided", "split.layout"),
        ("split.remainder", "refuse", "split.guards"),
        ("schedule.ragged", "refuse", "schedule.sizes"),
        ("guidance.rescale", "always", "guidance.formula"),
        ("guidance.rescale", "never", "guidance.formula"),
        ("guidance.joint_order", "neg-pos", "guidance.joint-order"),
        ("guidance.guides_above", 0, "gradient.guidance"),
        ("sde.kernel", "dance", "sde.log-prob"),
        ("sde.kernel", "cps", "sde.log-prob"),
        ("sde.constant", "out", "sde.log-prob"),
        ("packing.unreachable", "refuse", "packing.minimal-drop"),
        ("packing.leftover", "short-step", "packing.reachable"),
        ("packing.cap", "hard", "packing.cap"),
        ("packing.static.ragged", "refuse", "packing.reachable"),
        ("prompts.min_repeats", 2, "prompts.guards"),
        ("advantages.std", "population", "advantages.oracle"),
        ("advantages.std_scope", "batch", "advantages.oracle"),
        ("advantages.eps", 1e-6, "advantages.oracle"),
    ],
)
def test_a_wrong_declaration_fails_and_is_told_the_right_one(policy, value, law):
    check = examine(Reference(), law, overrides={policy: value})[law]
    contract, *_, name = policy.split(".")
    assert check.outcome == "failed"
    assert check.failure.would_hold.endswith(f".{name}={CONTRACTS[contract].model_fields[name].default}")


def test_ranks_that_pack_without_agreeing_fail():
    class Alone(Honest):
        def pack_rank(self, case, lengths):
            return data.pack_rank(case, lengths, self.chosen["packing"], agree=False)

    check = examine(Alone([policies.Packing(planner="per-rank")]), "packing.equal-counts")["packing.equal-counts"]
    assert check.outcome == "failed"
    assert check.failure.case.startswith("4 samples")


def test_sigmas_divided_out_in_fp32_hold_on_fine_schedules():
    trainer = Honest([policies.Sigmas(source="timesteps")], Habits(sde_dtype=torch.float32))
    assert examine(trainer, "sde.log-prob", effort="thorough", seed=41)["sde.log-prob"].outcome == "passed"
