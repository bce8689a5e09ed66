"""The tutorial's commands, run as it prints them, and the words that the page on errors quotes."""

import os
import re
import shutil
import subprocess
import sysconfig

from tests.commands import ROOT


def test_the_tutorial_goes_from_a_failure_to_its_fix(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    breaking, failing, mending = (
        subprocess.run(["sh", "-ec", block], cwd=folder, env=environment, capture_output=True, encoding="utf-8")
        for block, folder in zip(
            re.findall(r"(?s)```sh\n(.*?)```", text), [tmp_path, *[tmp_path / "my-fork"] * 2], strict=True
        )
    )
    assert [breaking.returncode, failing.returncode, mending.returncode] == [0, 1, 0]
    assert set(re.search(r"(?s)```text\n(.*?)```", text)[1].splitlines()) <= set(failing.stdout.splitlines())


def test_the_page_on_errors_quotes_real_messages():
    source = "".join(
        file.read_text(encoding="utf-8") for part in ("fixtures", "src") for file in (ROOT / part).rglob("*.py")
    )
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/errors.md").read_text(encoding="utf-8"))
    assert cells and not [words for cell in cells for words in re.findall("`(.*?)`", cell) if words not in source]
