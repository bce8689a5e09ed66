"""Runs the tutorials' commands as they are printed, and checks the messages that the page on errors quotes."""

import os
import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec

import pytest

from tests.commands import ROOT


def follow(tutorial, folder, project, statuses):
    """Runs each shell block, and checks its exit status. The first makes `project`, and the second shows the fault."""
    text = (ROOT / "docs" / tutorial).read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples", folder / "examples")
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    outputs = []
    for block, status in zip(re.findall(r"(?s)```sh\n(.*?)```", text), statuses, strict=True):
        cwd = folder / project if outputs else folder
        done = subprocess.run(["sh", "-ec", block], cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
        print(done.stdout, done.stderr)
        assert done.returncode == status, block
        outputs.append(done.stdout)
    quoted = re.search(r"(?s)```text\n(.*?)```", text)[1]
    assert set(quoted.splitlines()) <= set(outputs[1].splitlines())


def test_the_diffusion_tutorial_goes_from_a_failure_to_its_fix(tmp_path):
    follow("tutorial-diffusion.md", tmp_path, "my-fork", statuses=[0, 1, 0])


@pytest.mark.skipif(find_spec("trl") is None, reason="trl is not installed")
def test_the_trl_tutorial_goes_from_a_failure_to_a_workflow(tmp_path):
    follow("tutorial-trl.md", tmp_path, "my-project", statuses=[0, 1, 0, 0])
    workflow = (tmp_path / "my-project/.github/workflows/conformance.yml").read_text(encoding="utf-8")
    assert "trainconform[trl]" in workflow and "--against" in workflow and "  certificate:" in workflow


def test_the_page_on_errors_quotes_real_messages():
    source = "".join(
        file.read_text(encoding="utf-8") for part in ("fixtures", "src") for file in (ROOT / part).rglob("*.py")
    )
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/errors.md").read_text(encoding="utf-8"))
    assert cells and not [words for cell in cells for words in re.findall("`(.*?)`", cell) if words not in source]
