"""Tests what the extras install, the install commands that we advise, and copies without the package's symlinks."""

import json
import runpy
import shlex
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
import tomlkit
from packaging.requirements import Requirement

from tests.commands import FAST, ROOT, trainconform
from trainconform.cli.requirements import for_advice
from trainconform.fixtures.hosting import installed
from trainconform.fixtures.ranks.interception import _AnnouncingOperator

PARTS = "conformance", "fixtures", "reference", "reports"
EXTRAS = tomlkit.parse((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]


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


@pytest.mark.parametrize(
    ("extra", "python", "library", "version", "is_allowed"),
    [
        ("miles-diffusion", "3.11", "diffusers", "0.38.0", True),
        ("miles-diffusion", "3.11", "diffusers", "0.39.0", False),
        ("slime", "3.12", "megatron-core", "0.16.1", True),
        ("slime", "3.12", "megatron-core", "0.21.0", False),
        ("miles", "3.12", "megatron-core", "0.21.0", False),
        ("miles", "3.11", "tokenizers", "0.22.2", True),
        ("slime", "3.12", "torch", "2.14.1", True),
        ("slime", "3.12", "torch", "2.16.0", False),
        ("flow-grpo", "3.12", "zombie-imp", "0.0.4", True),
        ("verl", "3.12", "verl", "0.10.0.dev0", True),
        ("verl", "3.14", "verl", "0.4.1", False),
        ("verl", "3.14", "tensordict", "0.11.0", True),
        ("verl", "3.14", "orjson", "3.13.0", True),
        # The newest that exist for that Python.
        ("flow-grpo", "3.10", "accelerate", "1.15.0", True),
        ("flow-grpo", "3.10", "peft", "0.21.3", True),
    ],
)
def test_an_extra_brings_versions_on_which_its_trainer_works(extra, python, library, version, is_allowed):
    listed = (Requirement(line) for line in EXTRAS[extra])
    applying = (line for line in listed if not line.marker or line.marker.evaluate({"python_version": python}))
    ranges = [line.specifier for line in applying if line.name == library]
    assert any(specifier.contains(version, prereleases=True) for specifier in ranges) == is_allowed


def test_a_collective_gets_the_keyword_that_the_newest_torch_passes():
    operator, announce = Mock(), Mock()
    _AnnouncingOperator(operator, announce)("tensor", "group", config=None)
    operator.assert_called_once_with("tensor", "group", config=None)
    announce.assert_called_once_with("tensor", "group")


def test_nox_names_a_python_without_torch_before_it_installs(tmp_path):
    session = Mock(venv_backend="venv", error=Mock(side_effect=SystemExit), run_install=Mock(return_value="3 15\n"))
    session.name, session.virtualenv.location = "conformance", tmp_path
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "noxfile.py"))["set_up"](session)
    assert "Python 3.15. Use Python 3.10 to 3.14" in session.error.call_args.args[0] and not session.install.called


@pytest.mark.parametrize(
    ("came_from", "wanted"),
    [
        ({"url": "file:///usr", "dir_info": {}}, ["/usr[slime]"]),
        (
            {"url": "https://me:secret@example.org/t.git", "vcs_info": {"commit_id": "abc"}},
            ["trainconform[slime] @ git+https://example.org/t.git@abc"],
        ),
        ({"url": "file:///a/clone/that/is/gone", "dir_info": {}}, ["megatron-core<0.17"]),
        ({}, ["megatron-core<0.17"]),
    ],
)
def test_the_advised_command_never_takes_our_name_from_an_index(came_from, wanted, tmp_path, monkeypatch):
    (info := tmp_path / "trainconform-1.dist-info").mkdir()
    needs = ["pyyaml>=6", "megatron-core<0.17; extra == 'slime'", "trl; extra == 'trl'"]
    (info / "METADATA").write_text("Name: trainconform\n" + "".join(f"Requires-Dist: {line}\n" for line in needs))
    (info / "direct_url.json").write_text(json.dumps(came_from))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "_CLONE", tmp_path)
    (tmp_path / "pip-1.dist-info").mkdir()
    (tmp_path / "pip-1.dist-info/METADATA").write_text("Name: pip\n")
    pip = [sys.executable, "-m", "pip", "install"]
    assert shlex.split(installed.install_command(extra="slime")) == [*pip, *wanted]
    libraries = installed.install_command("megatron.core", "PIL", "wandb", "diffusers<0.39")
    assert shlex.split(libraries) == [*pip, "megatron-core<0.17", "pillow", "wandb", "diffusers<0.39"]


def test_without_pip_the_advised_command_is_uvs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert shlex.split(installed.install_command("wandb")) == [
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "wandb",
    ]


def test_advising_a_command_leaves_setuptools_importable():
    """Megatron imports setuptools. Before Python 3.12, that fails once anything has looked for the module pip."""
    script = f"import {installed.__name__} as installed; installed.install_command('wandb'); import setuptools"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_clone_is_advised_by_its_path():
    assert shlex.split(installed.install_command(extra="trl"))[-2:] == ["-e", f"{ROOT.resolve()}[trl]"]
    assert for_advice(None, ["trl"]) == "./path/to/your/clone[trl]"
