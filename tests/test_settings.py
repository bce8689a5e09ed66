"""Settings, known failures, scenarios and stages."""

import codecs

import pytest

from tests.commands import FAST, RELATIVE_INDICES, assert_usage_error, trainconform
from tests.forks import write_fork
from trainconform.contract.errors import UsageError
from trainconform.runner.settings import settings_in

ADAPTER = 'adapter = "adapter.py:Fork"\n'
FULL = f"""{ADAPTER}
[policies]
split.layout = "strided"
"packing.static.ragged" = "refuse"

[known-failures]
schedule.covers = "wird repariert, später"

[[scenarios]]
name = "one node"
ranks = 8
prompts = 4

[stages.nightly]
select = ["schedule"]
"""


def load(folder, text, name="trainconform.toml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return settings_in(folder).load()


@pytest.mark.parametrize(
    "saved",
    [codecs.BOM_UTF8 + FULL.encode(), FULL.replace("\n", "\r\n").encode(), FULL.encode("utf-16")],
    ids=["BOM", "CRLF", "UTF-16"],
)
def test_however_it_was_saved_it_reads_the_same(saved, tmp_path):
    settings = load(tmp_path, saved)
    assert settings == load(tmp_path, FULL)
    assert settings.policies == {"split.layout": "strided", "packing.static.ragged": "refuse"}
    assert settings.known_failures == {"schedule.covers": "wird repariert, später"}


def test_pyproject_holds_settings_too_but_not_as_well(tmp_path):
    assert load(tmp_path, f"[tool.trainconform]\n{ADAPTER}", "pyproject.toml").adapter == "adapter.py:Fork"
    with pytest.raises(UsageError, match="keep them in one"):
        load(tmp_path, FULL)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("adapter =", "adaptor =", ":1: adaptor: unknown key 'adaptor'; did you mean 'adapter'"),
        ("ranks = 8", "rank = 8", ":12: scenarios[0].rank: unknown key 'rank'; did you mean 'ranks'"),
        ("select =", "selct =", ":16: stages.nightly.selct: unknown key 'selct'; did you mean 'select'"),
        ("split.layout", "split.layot", ":4: policies.split.layot: unknown policy of split 'layot'; did you mean"),
        ("schedule.covers", "schedule.cover", ":8: known-failures.schedule.cover: unknown law"),
        ('"wird repariert, später"', '" "', "needs a reason"),
        ("ranks = 8", "ranks = 4097", "less than or equal to 4096"),
        ("ranks = 8", 'ranks = "8"', "valid integer"),
        ("prompts = 4", "prompts = 1000000\nrepeats = 2", "the limit is 1,000,000"),
        ("prompts = 4", "prompts = 4\ntoken-cap = 9", "token-cap needs lengths"),
        ("prompts = 4", "prompts = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_told_with_its_place(old, new, message, tmp_path):
    with pytest.raises(UsageError) as error:
        load(tmp_path, FULL.replace(old, new))
    assert message in str(error.value)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "trainconform.toml").open("wb") as file:
        file.truncate(65 * 2**20)
    assert_usage_error(trainconform("run", cwd=tmp_path), "limit of 64 MB")


def test_known_failures_keep_ci_green_until_they_pass(tmp_path):
    known = f'{ADAPTER}[known-failures]\n"schedule.covers" = "soon"\n"schedule.offsets" = "soon"\n'
    for name, edits in [("faulty", [RELATIVE_INDICES]), ("mended", [])]:
        (write_fork(tmp_path / name, *edits) / "trainconform.toml").write_text(known)
    done = trainconform("run", *FAST, "--source", "faulty", cwd=tmp_path)
    assert (done.status, done.report["verdict"]) == (0, "partial")
    assert done.ids("known-failure") == {"schedule.covers", "schedule.offsets"}
    assert done.checks["schedule.covers"]["case_file"]

    done = trainconform("run", *FAST, cwd=tmp_path / "mended")
    assert done.status == 1 and "listed as a known failure, but it passes" in done.out


@pytest.mark.parametrize(
    ("modes", "outcome", "shown"),
    [
        (["dynamic", "static"], "known-failure", ""),
        (["dynamic"], "failed", "(mode static)"),
        (["dynamic", "static", "other"], "failed", "does not fail in the mode other"),
    ],
)
def test_a_failure_known_in_one_mode_hides_none_in_another(modes, outcome, shown, tmp_path):
    write_fork(tmp_path, ("packing", "range(case.ranks)], kept)", "range(case.ranks)], 2 * kept)"))
    listed = "".join(f'packing.{mode}.step-size = "soon"\n' for mode in modes)
    (tmp_path / "trainconform.toml").write_text(f"{ADAPTER}[known-failures]\n{listed}")
    done = trainconform("run", "--effort=quick", "-n1", "--select=packing.step-size", cwd=tmp_path)
    assert done.ids(outcome) == {"packing.step-size"} and shown in done.out


def test_a_stage_of_the_forks_own(tmp_path):
    (tmp_path / "trainconform.toml").write_text(
        '[stages.mine]\nselect = ["schedule.covers"]\neffort = "quick"\nlabels = ["x"]'
    )
    done = trainconform("run", "--stage", "mine", cwd=tmp_path)
    assert (done.ids("passed"), done.report["effort"]) == ({"schedule.covers"}, "quick")
    assert trainconform("checks", cwd=tmp_path).out.splitlines()[-1].startswith("mine ")


SCENARIOS = """
drop-warning = 0.05

[[scenarios]]
name = "even"
ranks = 4
prompts = 8
repeats = 4
sde-steps = 2
micro-batch-size = 4

[[scenarios]]
name = "agents"
ranks = 2
prompts = 512
token-cap = 4096
lengths = [4096]
rollout-sizes = [2, 1, 2]

[[scenarios]]
name = "small data"
ranks = 2
prompts = 4
repeats = 2
dataset-size = 3
"""


def test_scenarios_say_what_would_happen(tmp_path):
    (tmp_path / "trainconform.toml").write_text(SCENARIOS)
    options = "run", "--effort=quick", "--select=split.equal,schedule.covers,packing.cap,prompts.repeats"
    done = trainconform(*options, cwd=tmp_path)
    fates = {(s["name"], s["contract"]): (s["would"], s["dropped"], s["warning"]) for s in done.report["scenarios"]}
    assert done.status == 0
    assert {fates["even", contract] for contract in ("split", "schedule", "packing", "prompts")} == {("run", 0, False)}
    assert fates["agents", "packing"] == ("run", pytest.approx(1021 / 1023), True)
    assert fates["small data", "prompts"] == ("be refused", 0, True)
    assert "WARNED scenario agents (packing, dynamic) would run and drop 99.8% of the samples" in done.out
    assert trainconform("run", "--effort=quick", "--select=packing.cap", "--strict", cwd=tmp_path).status == 1


def test_a_fault_that_only_a_real_size_shows_is_found_and_shrunk(tmp_path):
    write_fork(tmp_path, ("schedule", "first = step * pairs_per_step", "first = step * pairs_per_step % 65536"))
    scenario = '[[scenarios]]\nname = "big"\nranks = 1\nprompts = 140000\nsteps = 2\nmicro-batch-size = 10000'
    (tmp_path / "trainconform.toml").write_text(ADAPTER + scenario)
    done = trainconform("run", "--effort=quick", "--select=schedule.offsets", cwd=tmp_path)
    assert done.checks["schedule.offsets"]["failure"]["case"].startswith("65,536 pairs a step, 2 steps")
