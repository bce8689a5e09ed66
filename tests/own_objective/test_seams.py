"""The contracts on a trainer's functions follow the declared formulas, on forks of the reference trainer."""

from tests.commands import trainconform
from tests.forks import Fork, edit_fork, examine, with_outcome, write_fork
from tests.own_objective import BY_TIMESTEP, MEDIAN, declared
from trainconform.adapters import Reference

PPO = "    losses = -torch.minimum(advantage * ratio, advantage * clipped)\n"
WEIGHTED = ("loop", PPO, f"{PPO}    losses = losses * torch.stack([pair.timestep for pair in batch]) / 500\n")
TO_THE_MEDIAN = (
    "advantages",
    "    return torch.where(known, centred /",
    "    centred = values - torch.stack([values[group == label].nanquantile(0.5) for label in group])\n"
    "    return torch.where(known, centred /",
)
CAPPED = """
@term("policy")
def capped(pair: ScoredPair):
    limit = pair.options.advantage_limit
    return -pair.advantage.clamp(-limit, limit) * pair.ratio.clamp(max=1.1)
"""
ANCHOR = """
@term("anchor")
def anchor(pair: ScoredPair):
    return 0.3 * pair.log_ratio.square()
"""
DOUBLED = """
@weight("policy", "KL", "entropy")
def doubled(tokens: ScoredTokens):
    return 2
"""


class WithoutLaunches(Reference):
    contracts = ("advantages",)


def test_a_declared_baseline_and_weight_hold_and_undeclared_they_fail(tmp_path):
    fork, laws = Fork(write_fork(tmp_path, WEIGHTED, TO_THE_MEDIAN)), ("advantages", "gradient.oracle", "gradient.bf16")
    assert {"advantages.oracle", "gradient.oracle"} <= with_outcome(examine(fork, *laws), "failed")
    checks = examine(fork, *laws, "objective.estimators", objective=declared(tmp_path, BY_TIMESTEP, MEDIAN))
    assert with_outcome(checks, "passed") == checks.keys(), [check.message for check in checks.values()]
    assert not any(check.remark and "lacks" in check.remark.summary for check in checks.values())


def test_a_declared_edge_on_which_a_case_lies_may_fall_either_way_and_an_added_term_is_judged(tmp_path):
    capped = "    losses = -advantage * ratio.clamp(max=1.1) + 0.3 * ratio.log().square()\n"
    write_fork(tmp_path, ("loop", PPO, capped))
    objective = declared(tmp_path, CAPPED, ANCHOR)
    checks = examine(Fork(tmp_path), "gradient.oracle", "gradient.bf16", objective=objective)
    assert with_outcome(checks, "passed") == checks.keys(), [check.failure for check in checks.values()]
    edit_fork(tmp_path, ("loop", "+ 0.3 *", "- 0.3 *"))
    assert examine(Fork(tmp_path), "gradient.oracle", objective=objective)["gradient.oracle"].outcome == "failed"


def test_a_declared_weight_holds_in_the_loops_of_a_language_model(tmp_path):
    edits = [
        ("tokens", "return -torch.minimum", "return -2 * torch.minimum"),
        ("objective", "loss_of(batch) * batch.is_local", "2 * loss_of(batch) * batch.is_local"),
    ]
    laws = "tokens.oracle", "objective.kl", "objective.entropy"
    checks = examine(Fork(write_fork(tmp_path, *edits)), *laws, objective=declared(tmp_path, DOUBLED))
    assert with_outcome(checks, "passed") == checks.keys(), [check.message for check in checks.values()]


def test_a_seam_without_the_change_is_excused_only_beside_launches_and_the_report_says_so(tmp_path):
    law, objective = "advantages.oracle", declared(tmp_path, MEDIAN)
    check = examine(Reference(), law, objective=objective)[law]
    assert check.outcome == "passed" and "lacks the change that objective.py declares" in check.remark.summary
    assert examine(WithoutLaunches(), law, objective=objective)[law].outcome == "failed"


def test_laws_that_a_formula_makes_meaningless_say_so(tmp_path):
    raw = ("advantages", "torch.where(known, centred / (std + _EPS), 0.0)", "(values - values.nanmean() / 2)")
    formula = "@advantages\ndef raw(rewards, rollout): return rewards - rollout.mean() / 2\n"
    checks = examine(Fork(write_fork(tmp_path, raw)), "advantages", objective=declared(tmp_path, formula))
    assert checks["advantages.oracle"].outcome == "passed"
    assert with_outcome(checks, "not-applicable") == {"advantages.isolation", "advantages.constant-group"}
    assert checks["advantages.isolation"].message == "`raw` of objective.py takes the whole rollout"


def test_a_formula_that_neither_a_seam_nor_a_launch_is_held_to_is_not_covered(tmp_path):
    declared(tmp_path, MEDIAN)
    (tmp_path / "trainconform.toml").write_text('adapter = "reference"\nobjective = "objective.py"')
    done = trainconform("run", "--select=advantages.oracle", "--effort=quick", "-n=1", cwd=tmp_path)
    assert done.ids("not-covered") == {"advantages.oracle"} and "no launch was held to it" in done.out, done
