"""What users wrote and stored with an earlier release still works. Stored reports are in test_reports.py."""

import shutil

import pytest

from tests.commands import ROOT, trainconform
from tests.forks import Fork, write_fork
from trainconform.adapters import Reference
from trainconform.conformance import all_laws
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options
from trainconform.fixtures.sweeps.shrink import codec
from trainconform.runner.files import read_case

STORED = ROOT / "tests/stored/v1"
WITH_THE_KNOWN_FAILURE = """
from dataclasses import replace
from trainconform.adapters import Reference


class Mine(Reference):
    packages = ("forked_trainer",)

    def collate(self, texts):
        return super().collate([replace(text, image_shape=texts[0].image_shape) for text in texts])
"""


def replayed(file, adapter):
    saved = read_case(file)
    (probe,) = (probe for probe in all_laws()[saved.law].probes if probe.name == saved.probe)
    examination = Examination(adapter, Options(may_fork=True), selected=[saved.law])
    sweep = examination.sweep(probe, "cpu", (saved.mode, codec(probe.case_type).validate_python(saved.case)))
    assert sweep.error is None
    return sweep.law_results[0]


def test_version_1_settings_drive_a_run(tmp_path):
    write_fork(tmp_path)
    shutil.copy(STORED / "trainconform.toml", tmp_path)
    (tmp_path / "subclass.py").write_text(WITH_THE_KNOWN_FAILURE)
    done = trainconform("run", "--stage=mine", cwd=tmp_path)
    assert (done.status, done.ids("known-failure"), len(done.ids("passed"))) == (0, {"conditioning.mixed-shapes"}, 13)
    assert [scenario["would"] for scenario in done.report["scenarios"]] == ["run"]


@pytest.mark.parametrize("file", sorted((STORED / "cases").iterdir()), ids=lambda file: file.stem)
def test_the_reference_holds_on_each_version_1_case(file):
    law_result = replayed(file, Reference())
    assert (law_result.cases, law_result.finding) == (1, None)


def test_a_version_1_case_means_qwen_image(tmp_path):
    only_on_qwen_image = ("conditioning", "timesteps / num_train_timesteps if", "timesteps / 999 if")
    assert replayed(STORED / "cases/gradient.steps.json", Fork(write_fork(tmp_path, only_on_qwen_image))).finding
