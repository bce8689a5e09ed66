"""The docs stay in step with the code."""

import re

import pytest

from tests.commands import ROOT
from tests.generated import PAGES
from trainconform import protocols
from trainconform.contract.job import JOB_OPTION_KEYS, LAYOUT_OPTION_KEYS, OBJECTIVE_OPTION_KEYS, JobSettings
from trainconform.contract.launcher import Launcher
from trainconform.contract.policies import CONTRACTS, choices
from trainconform.contract.scenario import Scenario
from trainconform.contract.token_recipe import OPTIONS
from trainconform.runner.settings import Settings, StageSettings, settings_in

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MOST_WORDS = 15_000


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGES)
def test_generated_pages_are_current(name):
    assert page(name) == PAGES[name](), "run `python -m tests.generated`"


def test_every_policy_is_explained_with_its_values():
    entries = page("docs/policies.md").split("\n- ")
    for contract in CONTRACTS:
        for name, values in choices(contract).items():
            entry = next((entry for entry in entries if f"`{contract}.{name}`" in entry), None)
            assert entry, f"{contract}.{name}"
            words = set(re.findall(r"(?:^|\| )([a-z][\w-]*)(?= \||$)", values)) - {"true", "false"}
            assert not {word for word in words if f"`{word}`" not in entry}, f"{contract}.{name}"


def test_every_setting_is_explained():
    keys = {name.replace("_", "-") for kind in (Settings, Scenario, StageSettings) for name in kind.model_fields}
    assert not {key for key in keys if f"`{key}`" not in page("docs/settings.md")}
    of_jobs = (*JobSettings.model_fields, *JOB_OPTION_KEYS, *OBJECTIVE_OPTION_KEYS, *LAYOUT_OPTION_KEYS)
    text = page("docs/language-jobs.md") + page("docs/model-families.md")
    assert not {name for name in of_jobs if not re.search(rf"`(job\.)?{name.replace('_', '-')}[` ]", text)}


def test_every_method_of_an_adapter_is_explained():
    kinds = [kind for kind in vars(protocols).values() if getattr(kind, "__module__", "") == protocols.__name__]
    methods = {name: method for kind in kinds for name, method in vars(kind).items() if not name.startswith("_")}
    assert methods and not [name for name in methods if f"`{name}(" not in page("docs/adapters.md")]
    assert all(method.__doc__ for method in methods.values()), "`trainconform checks` prints them"
    assert not [name for name in OPTIONS if f"`{name}`" not in page("docs/objective.md") + page("docs/policies.md")]


def test_every_member_of_a_launcher_is_explained():
    members = {name for name in vars(Launcher) if not name.startswith("_")} - {"needs"}
    assert not {name for name in members if not re.search(rf"`{name}[`(]", page("docs/own-sampler.md"))}


def test_the_examples_in_the_docs_are_real(tmp_path):
    assert page("examples/toy_fork/toy_adapter.py").partition("\n\n")[2] in page("docs/adapters.md")
    (tmp_path / "trainconform.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page("docs/settings.md"))[1])
    assert settings_in(tmp_path).load().scenarios


def anchors_of(file):
    """Returns the anchors that GitHub gives to the headings of a page."""
    prose = re.sub(r"(?s)```.*?```", "", page(file))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("file", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda file: file.name)
def test_links_lead_to_a_file_and_a_heading(file):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page(file)):
        path, _, anchor = link.partition("#")
        target = file.parent / path if path else file
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_to_every_page():
    assert not [file.name for file in MANUAL[1:] if f"(docs/{file.name})" not in page("README.md")]


def test_the_manual_stays_short():
    written = [file for file in MANUAL if file.name not in ("laws.md", "field.md")]
    assert sum(len(page(file).split()) for file in written) <= MOST_WORDS
