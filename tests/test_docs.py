"""The docs stay in step with the code."""

import re

import pytest

from tests.commands import ROOT
from tests.generated import PAGES
from trainconform import protocols
from trainconform.contract.job import JOB_OPTION_KEYS, OBJECTIVE_OPTION_KEYS, JobSettings
from trainconform.contract.policies import CONTRACTS, choices
from trainconform.contract.scenario import Scenario
from trainconform.runner.settings import Settings, StageSettings, settings_in


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGES)
def test_generated_pages_are_current(name):
    assert page(name) == PAGES[name](), "run `python -m tests.generated`"


def test_every_method_policy_and_setting_is_explained():
    kinds = [kind for kind in vars(protocols).values() if getattr(kind, "__module__", "") == protocols.__name__]
    methods = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    assert not {name for name in methods if f"`{name}(" not in page("docs/adapters.md")}
    assert not {n for own in CONTRACTS for n in choices(own) if f"`{own}.{n}`" not in page("docs/policies.md")}
    keys = {name.replace("_", "-") for kind in (Settings, Scenario, StageSettings) for name in kind.model_fields}
    assert not {key for key in keys if f"`{key}`" not in page("docs/settings.md")}
    of_jobs = {name.replace("_", "-") for name in (*JobSettings.model_fields, *JOB_OPTION_KEYS, *OBJECTIVE_OPTION_KEYS)}
    assert not {key for key in of_jobs if f"`{key}`" not in page("docs/language-jobs.md")}


def test_the_examples_in_the_docs_are_real(tmp_path):
    assert page("examples/toy_fork/toy_adapter.py").partition("\n\n")[2] in page("docs/adapters.md")
    assert page("examples/toy_launch/adapter.py").partition("\n\n")[2] in page("docs/launches.md")
    assert page("examples/toy_sampler/adapter.py").partition("\n\n")[2] in page("docs/own-sampler.md")
    assert page("examples/grpo_loop/trainconform.toml") in page("docs/language-jobs.md")
    (tmp_path / "trainconform.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page("docs/settings.md"))[1])
    assert settings_in(tmp_path).load().scenarios


def test_links_lead_somewhere():
    for file in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", file.read_text(encoding="utf-8")):
            assert (file.parent / link).exists(), (file.name, link)
