"""Editable installs of copies that lack the symlinks in src/trainconform/."""

import shutil
import subprocess
import sys

import pytest

from tests.commands import FAST, ROOT, trainconform

PARTS = "conformance", "fixtures", "reference", "reports"


@pytest.mark.parametrize("links_are_files", [True, False], ids=["clone", "sdist"])
def test_a_copy_without_symlinks_works(links_are_files, tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src", symlinks=True)
    for part in PARTS:
        shutil.copytree(ROOT / part, copy / part)
        (copy / "src/trainconform" / part).unlink()
        if links_are_files:
            (copy / "src/trainconform" / part).write_text(f"../../{part}")
    monkeypatch.setenv("PYTHONPATH", str(copy / "src"))

    # pytest imports the plugin in every project of that environment.
    script = """import pathlib, trainconform.fixtures.plugin as plugin
from trainconform.fixtures.hosting.code import TrainerCode
fork = pathlib.Path.cwd()
print(plugin.__file__, TrainerCode([(fork, fork)], []).name_of(plugin.__file__))"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    # Kept inside a fork, the suite is still not taken for the trainer's code.
    assert said.split() == [str(copy / "fixtures/plugin.py"), "None"]
    if links_are_files:
        assert len(trainconform("run", *FAST, cwd=tmp_path).ids("passed")) == 3
