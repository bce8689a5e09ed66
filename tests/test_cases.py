"""Tests that a case's description is complete, and that the crossed cases cover what the report says they do."""

from dataclasses import MISSING, fields, is_dataclass, replace
from itertools import combinations, product
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

from tests.honest.adapter import Honest
from trainconform.conformance import all_laws
from trainconform.contract.cases.diffusion import CombineCase, ConditioningCase, SdeCase, TextSpec
from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.cases.loops import RanksCase, SampleSpec, TrainCase
from trainconform.contract.cases.objective import ObjectiveCase
from trainconform.contract.cases.pairs import FlattenCase, ScheduleCase, ShardedScheduleCase, SigmasCase, SplitCase
from trainconform.contract.cases.samples import AdvantagesCase, PackingCase, PromptsCase
from trainconform.contract.cases.tokens import SequenceSpec, TokensCase
from trainconform.fixtures.observe.ranks import train_case
from trainconform.fixtures.probes.gradient import CROSSED
from trainconform.fixtures.probes.ranks import FSDP, LOCKSTEP
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Setup, SharedValues, modes
from trainconform.fixtures.sweeps.watcher import Watcher
from trainconform.policies import Gradient, Guidance, Schedule, Sigmas

EXAMPLES = [
    FlattenCase(2, ((0,), (1,)), differs="timesteps"),
    SigmasCase(2, "linear"),
    SplitCase(4, 2),
    ScheduleCase(2, 1, 1),
    ShardedScheduleCase(SplitCase(4, 2), 1, 1),
    ConditioningCase((TextSpec(2),)),
    CombineCase(2.0, None),
    SdeCase((1.0, 0.5, 0.0), (0,)),
    TrainCase((SampleSpec(TextSpec(2), (0, 1)),)),
    RanksCase(2, 4),
    PackingCase((2, 2), (0, 1), 2, 2, token_cap=4),
    PackingCase((2, 2), (0, 1), 2, 2, micro_batch_size=1),
    PromptsCase(4, 1, 2, 2),
    AdvantagesCase(((0.0, 1.0),)),
    TokensCase((SequenceSpec(3),) * 4, 1),
    ObjectiveCase(options=("gspo",)),
    LaunchCase("run.sh"),
]
# The report gives these once, for the whole run.
OF_THE_RUN = {"seed", "thorough"}
IN_PLACE_OF_NONE = {"filled": [(1.0, 0.5, 0.8)], "shards": [(1, 3)], "true_cfg_scale": [0.0, 2.0]}


def other_values(case, field):
    value, kind = getattr(case, field.name), get_type_hints(type(case))[field.name]
    if is_dataclass(value):
        return variants(value)
    if isinstance(value, tuple) and is_dataclass(value[0]):
        return [(first, *value[1:]) for first in variants(value[0])]
    if field.default is MISSING or field.name in OF_THE_RUN:
        return []
    if field.name == "options":
        return [(), ("cispo",)]
    if value is None:
        # Of a cap and a size, only one can be set.
        return [] if isinstance(case, PackingCase) else IN_PLACE_OF_NONE[field.name]
    if get_origin(kind) is Literal:
        return [other for other in get_args(kind) if other != value]
    return [not value if isinstance(value, bool) else value + (1 if isinstance(value, int) else 0.125)]


def variants(case):
    return [replace(case, **{field.name: value}) for field in fields(case) for value in other_values(case, field)]


def test_every_type_of_case_has_an_example():
    assert set(map(type, EXAMPLES)) == {probe.case_type for law in all_laws().values() for probe in law.probes}


@pytest.mark.parametrize("case", EXAMPLES, ids=lambda case: type(case).__name__)
def test_a_field_that_differs_from_its_default_shows(case):
    cases = [case, *variants(case)]
    assert len(set(map(str, cases))) == len(cases)


TWISTS = {
    "guidance": ["none", "split", "joint"],
    "true CFG": [False, True],
    "bf16": [False, True],
    "advantages": ["usual", "zero", "extreme"],
    "sigmas": ["linear", "shifted", "none"],
    "second rollout": [False, True],
}
SIZES = {"micro-batch": [2, 3, 4], "steps": [1, 2], "pairs a sample": [1, 2]}


def features_of(case):
    advantages = [abs(sample.advantage) for sample in case.samples]
    return {
        "guidance": "none" if case.scale <= 1 else "joint" if case.joint else "split",
        "true CFG": case.true_cfg_scale is not None,
        "bf16": case.bf16,
        "advantages": "zero" if 0 in advantages else "extreme" if max(advantages) > case.advantage_limit else "usual",
        "sigmas": case.stored_sigmas,
        "second rollout": case.second_rollout,
        "micro-batch": case.micro_batch_size,
        "steps": case.steps,
        "pairs a sample": len(case.samples[0].steps),
    }


def asked(probe, declared):
    """Returns the features of each chosen case that the trainer is really given."""
    examination = Examination(Honest(declared))
    host, options = examination.host, examination.options
    setup = Setup(host, options, probe, modes(host, probe.contract, options)[0], "cpu", SharedValues(), Watcher())
    cases = filter(setup.admits, probe.cases(setup).worked)
    return [features_of(case if probe is CROSSED else train_case(setup, case)) for case in cases]


@pytest.mark.parametrize(("probe", "features"), [(CROSSED, TWISTS | SIZES), (LOCKSTEP, TWISTS)], ids=["loop", "ranks"])
@pytest.mark.parametrize(
    ("declared", "narrowed"),
    [
        ([], {}),
        ([Gradient(unit="samples")], {}),
        ([Gradient(family="sd3"), Guidance(joint_order="none")], {"guidance": ["none", "split"]}),
        ([Guidance(guides_above="never")], {"guidance": ["none"], "true CFG": [False]}),
        (
            [Schedule(ragged="refuse"), Sigmas(absent="refuse")],
            {"micro-batch": [2, 4], "sigmas": ["linear", "shifted"]},
        ),
    ],
    ids=["defaults", "samples", "no joint batch", "no guidance", "refusals"],
)
def test_the_crossed_cases_hold_every_pair_of_features(probe, features, declared, narrowed):
    values = [[(name, value) for value in narrowed.get(name, all_values)] for name, all_values in features.items()]
    owed = {pair for two in combinations(values, 2) for pair in product(*two)}
    met = {pair for case in asked(probe, declared) for pair in combinations(case.items(), 2)}
    assert owed - met <= {(("guidance", "none"), ("true CFG", True))}


def test_every_feature_meets_real_ranks():
    met = {item for case in asked(FSDP, []) for item in case.items()}
    assert met >= {(name, value) for name, values in TWISTS.items() for value in values}
