"""Tests the record of real trainers, its runner and its page. `nox -s field` runs the rows themselves."""

import re
import shutil

import pytest
from pydantic import ValidationError

from benchmarks.field import page
from benchmarks.field.__main__ import main
from benchmarks.field.certify import ADAPTERS, differences
from benchmarks.field.record import Bug, Record, Trainer, load
from trainconform import Adapter
from trainconform.conformance import all_laws
from trainconform.contract.policies import CONTRACTS
from trainconform.fixtures.adapters import SHIPPED
from trainconform.fixtures.hosting.scripts import import_file

SAMPLER = """
import random
from types import SimpleNamespace


def distributed_k_repeat_indices(dataset_length, batch_size, repeats_per_prompt, world_size, rank, seed):
    drawn = random.Random({seed}).sample(range(dataset_length), world_size * batch_size // repeats_per_prompt)
    return SimpleNamespace(local_indices=(drawn * repeats_per_prompt)[rank::world_size])
"""
BUG = {
    "id": "one-seed",
    "status": "caught",
    "link": "https://example.org/1",
    "fault": "The seed is fixed.",
    "adapter": "fastvideo",
    "modes": ["sampler-function"],
    "laws": ["prompts.varies"],
    "faulty": ["toy-0000000"],
    "mended": ["toy-1111111"],
}


@pytest.fixture
def checkouts(tmp_path, monkeypatch):
    for name, seed in [("toy-0000000", "0"), ("toy-1111111", "seed")]:
        folder = tmp_path / name / "fastvideo/train/methods/rl/common"
        folder.mkdir(parents=True)
        (tmp_path / name / "fastvideo/__init__.py").touch()
        (folder / "prompt_sampling.py").write_text(SAMPLER.format(seed=seed))
    monkeypatch.setenv("TRAINCONFORM_CHECKOUTS", str(tmp_path))
    return tmp_path


def run(folder, *options, **changes):
    return main(["--folder", str(folder / "out"), *options], Record(bug=[BUG | changes]))


def check(outcome, law="packing.cap", message=""):
    return {"id": law, "level": all_laws()[law].level, "outcome": outcome, "message": message}


def test_the_page_is_in_step_with_the_record():
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.render(text, load()) == text, "run python -m benchmarks.field.page"


def test_rows_name_real_laws_and_adapters_once():
    rows = load().rows
    assert len({row.id for row in rows}) == len(rows)
    for row in (row for row in rows if row.adapter not in SHIPPED):
        file, _, name = row.adapter.partition(":")
        assert issubclass(getattr(import_file(ADAPTERS / file), name), Adapter)
    named = {name for row in rows for run in row.runs() for name in (*run.select, *run.broken, *run.warns)}
    assert named | {law for bug in load().bug for law in bug.laws} <= {*all_laws(), *CONTRACTS}


@pytest.mark.parametrize(
    "changes",
    [{"mended": []}, {"link": ""}, {"faulty": []}, {"status": "ours"}, {"faulty": ["verl>=0.9"]}, {"faulty": ["../x"]}],
    ids=str,
)
def test_a_row_without_its_evidence_is_refused(changes):
    with pytest.raises(ValidationError):
        Bug(**BUG | changes)


def test_a_bug_counts_when_both_sides_come_out_as_recorded(checkouts, capsys):
    assert run(checkouts) == 0
    assert "1 of 1 recorded bugs were caught" in capsys.readouterr().out


def test_a_side_that_differs_fails_the_run(checkouts, capsys):
    assert run(checkouts, mended=BUG["faulty"]) == 1
    out = capsys.readouterr().out
    assert "prompts.varies is failed, and recorded as passed" in out
    assert "0 of 1 recorded bugs" in out


def test_a_missing_checkout_is_listed_and_its_bug_not_counted(checkouts, capsys):
    shutil.rmtree(checkouts / "toy-1111111")
    assert run(checkouts) == 0
    out = capsys.readouterr().out
    assert re.search(r"not run one-seed +mended +needs \$TRAINCONFORM_CHECKOUTS/toy-1111111", out)
    assert "0 of 1 recorded bugs" in out


def test_running_nothing_is_no_success(checkouts):
    assert run(checkouts, "--pypi") == 1


def test_a_release_that_does_not_install_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert run(tmp_path, faulty=["toy==0.0.0"]) == 1
    assert "pip could not install toy==0.0.0" in capsys.readouterr().out


def test_an_unknown_row_is_a_usage_error(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "one-sead")


@pytest.mark.parametrize("outcome", ["error", "warned", "not-applicable", "not-claimed", "not-selected"])
def test_nothing_but_a_failure_is_a_catch_and_nothing_but_a_pass_is_clean(outcome):
    faulty, mended = Bug(**BUG | {"laws": ["packing.cap"]}).runs()
    assert not differences(faulty, [check("failed")]) and not differences(mended, [check("passed")])
    assert differences(faulty, [check(outcome)]) and differences(mended, [check(outcome)])


def test_another_fault_under_the_same_law_is_no_catch():
    faulty, _ = Bug(**BUG | {"laws": ["packing.cap"], "says": "over the cap"}).runs()
    assert not differences(faulty, [check("failed", message="a micro-batch is over the cap")])
    assert differences(faulty, [check("failed", message="a micro-batch is too large")])


def test_a_whole_verdict_allows_no_unrecorded_warning():
    (whole,) = Trainer(id="toy", adapter="verl", version="verl==1").runs()
    assert not differences(whole, [check("passed"), check("not-applicable", "packing.aligned")])
    assert differences(whole, [check("passed"), check("warned", "advantages.finite")])


def test_a_bug_that_only_warns_must_warn_before_its_fix_and_not_after():
    faulty, mended = Bug(**BUG | {"laws": ["sigmas.fallback"], "warns": ["sigmas.fallback"]}).runs()
    warned, failed, passed = ([check(outcome, "sigmas.fallback")] for outcome in ("warned", "failed", "passed"))
    assert not differences(faulty, warned) and not differences(mended, passed)
    assert differences(faulty, failed) and differences(faulty, passed) and differences(mended, warned)
    with pytest.raises(ValidationError, match="among the row's laws"):
        Bug(**BUG | {"warns": ["sigmas.fallback"]})


def test_a_recorded_crash_is_a_warning_and_no_failure():
    (whole,) = Trainer(id="toy", adapter="verl", version="verl==1", warns=["advantages.ragged"]).runs()
    assert not differences(whole, [check("warned", "advantages.ragged")])
    assert differences(whole, [check("failed", "advantages.ragged")])
