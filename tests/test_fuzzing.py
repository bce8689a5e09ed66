"""Whatever a file holds, its reader gives a value or a `UsageError`, and a value can be used."""

import copy
import json
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.commands import ROOT
from tests.test_settings import FULL, SCENARIOS
from trainconform.cli.replay import described
from trainconform.contract.errors import UsageError
from trainconform.reports.changes import changes
from trainconform.reports.github import annotations, render_markdown
from trainconform.reports.html import render_html
from trainconform.reports.junit import render_junit
from trainconform.runner.files import read_case, read_report
from trainconform.runner.merge import merge
from trainconform.runner.settings import settings_in
from trainconform.runner.stages import stages

STORED = ROOT / "tests/stored/v1"
REPORT = json.loads((STORED / "report.json").read_text(encoding="utf-8"))
CASES = [json.loads(file.read_text()) for file in sorted((STORED / "cases").iterdir())]
FIGURES = {f["kind"]: check for check in REPORT["checks"] if check["failure"] for f in check["failure"]["figures"]}
SMALL_REPORT = REPORT | {"checks": list(FIGURES.values()), "coverage": REPORT["coverage"][:1], "functions": {}}

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
odd_text = st.text(st.characters(), max_size=6) | st.sampled_from(["../x", "\ud800", "<b>", "\n::x", "cuda"])
odd_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([0, -1, 1e308, 10**400]) | odd_text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(odd_text, inner, max_size=2),
    max_leaves=3,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def spoiled(draw, documents):
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    holder, key = draw(st.sampled_from(list(places(document))))
    if draw(st.booleans()):
        holder[key] = draw(odd_values)
    else:
        del holder[key]
    return json.dumps(document)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@seeded
@given(text=spoiled([SMALL_REPORT]))
def test_reports(text, folder):
    (file := folder / "report.json").write_text(text)
    with suppress(UsageError):
        report = merge({file: read_report(file)})
        assert "<b>" not in render_html(report)
        assert ElementTree.fromstring(render_junit(report).encode()).tag == "testsuites"
        assert all(line.startswith("::") and "\n" not in line for line in annotations(report))
        assert "\n::" not in render_markdown(report)
        assert not any(change.is_regression for change in changes(report, report))


@seeded
@given(text=spoiled(CASES))
def test_cases(text, folder):
    (file := folder / "case.json").write_text(text)
    with suppress(UsageError):
        assert described(read_case(file), file)


@seeded
@given(
    text=st.sampled_from([FULL, SCENARIOS]),
    start=st.integers(0, 300),
    length=st.integers(0, 12),
    insert=st.sampled_from([b"[", b"]", b".", b"=", b"\n", b'"', b"{}", b"[]", b"-1", b"nan", b"true"])
    | st.binary(max_size=3),
)
def test_settings(text, start, length, insert, folder):
    (folder / "trainconform.toml").write_bytes(text.encode()[:start] + insert + text.encode()[start + length :])
    with suppress(UsageError):
        assert "stage-a-cpu" in stages(settings_in(folder).load())
