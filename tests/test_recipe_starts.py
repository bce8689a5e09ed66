"""A recipe's job must be able to start, though most of its code never runs here. No real trainer is needed."""

import pytest

from tests.commands import trainconform
from trainconform import Adapter
from trainconform.contract.errors import BrokenLaunch, CannotRun
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.observe.recipes.imports import Imports

FILES = {
    "train.py": "def main():\n    from pack import loop\n",
    "pack/__init__.py": "",
    "pack/loop.py": "from .data import load\nSAMPLER = 'pack.sampler.Sampler'\n",
    "pack/data.py": "import absent\ntry:\n    from pack import built\nexcept ImportError:\n    pass\nload = 1\n",
    "pack/sampler.py": "import os\nEARLY = os.getenv('EARLY')\ndef late():\n    return os.environ['LATE']\n",
    "pack/reward.py": "",
    "pack/unused.py": "def (\n",
}


class Pack(Adapter):
    packages = ("pack",)


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder, **changed):
    written(folder, FILES | {f"pack/{name}.py": text for name, text in changed.items()})
    imports = Imports(Host(Pack(folder)), ["absent"])
    imports.require_sound(folder / "train.py", ["pack.reward.score"])
    return imports


def test_optional_imports_and_unused_files_break_nothing(tmp_path):
    assert read(tmp_path).variables == {"EARLY"}


@pytest.mark.parametrize("module", ["loop", "sampler", "reward"])
@pytest.mark.parametrize(
    "line", ["def (", "return 1", "import pack.dtaa", "from .data import laod", "from ... import x"]
)
def test_a_fault_in_any_file_that_the_job_could_import_breaks_it(module, line, tmp_path):
    with pytest.raises(BrokenLaunch) as broken:
        read(tmp_path, **{module: f"x = 1\n{line}\n"})
    assert broken.value.raised.line == (f"pack/{module}.py", 2)


def test_a_library_that_is_neither_here_nor_optional_is_an_error_with_its_command(tmp_path):
    with pytest.raises(CannotRun, match=r"pack/sampler.py:1 imports numpyy.* install .*numpyy") as trouble:
        read(tmp_path, sampler="import numpyy\n")
    assert not isinstance(trouble.value, BrokenLaunch)


ADAPTER = """
from trainconform import Adapter
from trainconform.contract.errors import NotSupported
from trainconform.contract.recipe_launcher import RecipeLauncher


class Launcher(RecipeLauncher):
    entry_points, scripts, inert = ("train.py",), ("*.sh",), ("--gpus",)

    def validate(self, entry, args, processes):
        entry["parse"](args)

    def read(self, args, processes):
        raise NotSupported("the oracle does not have it")


class Own(Adapter):
    contracts = ("launch",)

    def launcher(self):
        return Launcher()
"""
TRAIN = """
import argparse, os


def parse(args):
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpus", type=int)
    assert parser.parse_args(args).gpus % int(os.environ.get("SHARDS", 2)) == 0, "the shards do not divide the GPUs"
"""
SCRIPTS = {
    "python train.py --gpus 8": "not-covered",
    "python train.py --gpus 7": "failed",
    "python train.py --gpsu 8": "failed",
    "SHARDS=3 python train.py --gpus 8": "failed",
    'python train.py --gpus "$(nvidia-smi -L | wc -l)"': "error",
}


def test_a_rejection_comes_before_an_unknown_objective_and_a_guessed_count_is_not_blamed(tmp_path):
    written(
        tmp_path, {"adapter.py": ADAPTER, "train.py": TRAIN} | {f"{at}.sh": text for at, text in enumerate(SCRIPTS)}
    )
    done = trainconform("run", "--adapter=adapter.py:Own", "--source=.", "-n1", cwd=tmp_path)
    assert [launch["outcome"] for launch in done.report["launches"]] == list(SCRIPTS.values()), done
    assert all("train.py:8" in launch["reason"] for launch in done.report["launches"][1:])
