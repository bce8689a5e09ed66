"""Tests both ways to plug an adapter in, and installs the package as users do."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.commands import ROOT, trainconform


@pytest.fixture
def toy(tmp_path):
    return shutil.copytree(ROOT / "examples/toy_fork", tmp_path / "toy_fork")


def own_pytest(folder, *options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_from_the_command_line(toy):
    done = trainconform("run", "--adapter", "toy_adapter.py:Toy", "-n", "1", cwd=toy)
    assert (done.status, done.report["verdict"], len(done.ids("passed"))) == (0, "conformant", 10)
    assert done.report["stand_ins"] == ["ray"]


def test_in_the_forks_own_pytest_run(toy):
    (toy / "tests/test_later.py").write_text(
        "import sys\ndef test_no_stand_in_leaks(): assert 'ray' not in sys.modules"
    )
    done = own_pytest(toy)
    assert done.returncode == 0 and "11 passed" in done.stdout, done.stdout

    batching = toy / "toy/batching.py"
    batching.write_text(batching.read_text().replace("min(start + size, end)", "start + size"))
    done = own_pytest(toy, "-k", "micro_batch")
    assert done.returncode == 1 and "FAILED schedule.covers: the micro-batches leave a gap or overlap" in done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_outside_the_checkout(way, toy, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    if way == "wheel":
        # Through the sdist, as a release is built.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.resolve().as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    site = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    # pip, hatchling and the dependencies are borrowed from this environment. A plain path brings no editable install.
    (tmp_path / site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{Path(torch.__file__).parents[1]}")
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement)

    (toy / "conftest.py").write_text("raise SystemExit('the conftest of the fork was loaded')")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PYTEST_ADDOPTS"] = "--no-such-option"
    assert run(python, "-c", "import trainconform; print(trainconform.__file__)", cwd=toy, env=environment).startswith(
        site
    )
    options = "--adapter", "toy_adapter.py:Toy", "--effort", "quick", "-n", "1"
    said = run(tmp_path / "env/bin/trainconform", "run", *options, cwd=toy, env=environment)
    assert said.splitlines()[1].startswith("conformant: you may merge")
    assert run(tmp_path / "env/bin/trainconform", "init", cwd=toy, env=environment).startswith("Wrote")


def test_nox_without_a_venv_takes_paths_from_where_it_was_called(toy):
    command = [sys.executable, "-m", "nox", "-f", ROOT / "noxfile.py", "-s", "conformance", "--no-venv", "--"]
    options = ["--adapter", "toy_fork/toy_adapter.py:Toy", "--source", "toy_fork", "--select", "schedule.covers"]
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    subprocess.run([*command, *options], cwd=toy.parent, env=environment, check=True)
    assert (toy.parent / "conformance-report/report.json").exists()
