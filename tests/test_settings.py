"""Tests reading the settings, with their known failures, scenarios and stages."""

import codecs

import pytest
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.commands import assert_usage_error, trainconform
from tests.forks import claiming, write_fork
from trainconform.contract.errors import UsageError
from trainconform.runner.files import read_text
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


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
    ids=["UTF-8", "UTF-8 BOM", "UTF-16 LE", "UTF-16 BE"],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@hypothesis_settings(deadline=None, database=None, max_examples=25)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")))
@example(text="")
@example(text="ä")
@example(text="später\n稍后修复\n🙂\n")
@example(text="\0\x01\x1b\x85\u2028")
@example(text="+/v8 Ã¤")
def test_any_text_is_read_as_it_was_written(mark, encoding, line_end, tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.txt"
    file.write_bytes(mark + text.replace("\n", line_end).encode(encoding))
    assert read_text(file) == text


def test_one_accent_at_the_end_of_a_large_file_is_read(tmp_path):
    text = '{"checks": []}\n' * 1_000_000 + "später"
    (tmp_path / "report.json").write_bytes(text.encode())
    assert read_text(tmp_path / "report.json") == text


@pytest.mark.parametrize(
    ("saved", "line"),
    [(FULL.encode("cp1252"), 8), (codecs.BOM_UTF8 + b"#\n\xe4", 2), ("#\n#".encode("utf-16")[:-1], 2)],
    ids=["Windows-1252", "a bad byte after a BOM", "UTF-16 cut off"],
)
def test_bytes_that_do_not_decode_are_refused_with_their_line(saved, line, tmp_path):
    with pytest.raises(UsageError) as error:
        load(tmp_path, saved)
    assert str(error.value).endswith(f"trainconform.toml:{line}: this is not UTF-8 text; save the file as UTF-8")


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
        ('"wird repariert, später"', '{reason = "x", finding = []}', "did you mean 'findings'"),
        (
            '"wird repariert, später"',
            '{reason = "x", findings = ["no pin"]}',
            ":8: known-failures.schedule.covers.findings[0]",
        ),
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


def test_a_stage_of_the_forks_own(tmp_path):
    (tmp_path / "trainconform.toml").write_text(
        'adapter = "reference"\n[stages.mine]\nselect = ["schedule.covers"]\neffort = "quick"\nlabels = ["x"]'
    )
    done = trainconform("run", "--stage", "mine", cwd=tmp_path)
    assert (done.ids("passed"), done.report["effort"]) == ({"schedule.covers"}, "quick")
    assert trainconform("checks", cwd=tmp_path).out.splitlines()[-1].startswith("mine ")


SCENARIOS = """
adapter = "reference"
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


def test_a_slow_scenario_is_named_and_spoils_no_check(tmp_path):
    write_fork(tmp_path, ("schedule", "    plan = []", "    while pairs_per_step == 70000: pass\n    plan = []"))
    scenario = '[[scenarios]]\nname = "big"\nranks = 1\nprompts = 70000\nmicro-batch-size = 10000'
    (claiming(tmp_path, "schedule") / "trainconform.toml").write_text(ADAPTER + scenario)
    done = trainconform("run", "--effort=quick", "--timeout=3", cwd=tmp_path)
    assert (done.status, done.report["verdict"], len(done.ids("passed"))) == (0, "partial", 3)
    assert "WARNED scenario big (schedule) would take too long" in done.out


@pytest.mark.parametrize("text", ["", "drop-warning = 0.5"], ids=["empty", "no trainer"])
def test_settings_that_name_no_trainer_do_not_certify_the_reference(text, tmp_path):
    (write_fork(tmp_path) / "trainconform.toml").write_text(text)
    assert_usage_error(trainconform("run", cwd=tmp_path), "no settings there name one", "--adapter")
