"""Whatever a file holds, its reader gives a value or a `UsageError`, and a value can be used."""

import copy
import json
from collections import Counter
from xml.etree import ElementTree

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
# A reader that refused everything, or nothing, would otherwise pass.
LEAST_OF_EACH = 5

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


def accepted_and_refused(inputs, use):
    """Gives every input to `use`, and counts those that it took and those for which it raised a `UsageError`."""
    outcomes = Counter()

    @seeded
    @given(inputs)
    def try_one(value):
        try:
            use(value)
        except UsageError:
            outcomes["refused"] += 1
        else:
            outcomes["accepted"] += 1

    try_one()
    return outcomes["accepted"], outcomes["refused"]


def test_reports(tmp_path):
    def use(text):
        (file := tmp_path / "report.json").write_text(text)
        report = merge({file: read_report(file)})
        assert "<b>" not in render_html(report)
        assert ElementTree.fromstring(render_junit(report).encode()).tag == "testsuites"
        assert all(line.startswith("::") and "\n" not in line for line in annotations(report))
        assert "\n::" not in render_markdown(report)
        assert not any(change.is_regression for change in changes(report, report))

    assert min(accepted_and_refused(spoiled([SMALL_REPORT]), use)) >= LEAST_OF_EACH


def test_cases(tmp_path):
    def use(text):
        (file := tmp_path / "case.json").write_text(text)
        assert described(read_case(file), file)

    assert min(accepted_and_refused(spoiled(CASES), use)) >= LEAST_OF_EACH


@st.composite
def edited_settings(draw):
    text = draw(st.sampled_from([FULL, SCENARIOS])).encode()
    start, length = draw(st.integers(0, 300)), draw(st.integers(0, 12))
    tokens = st.sampled_from([b"[", b"]", b".", b"=", b"\n", b'"', b"{}", b"[]", b"-1", b"nan", b"true", b""])
    return text[:start] + draw(tokens | st.binary(max_size=3)) + text[start + length :]


def test_settings(tmp_path):
    def use(data):
        (tmp_path / "trainconform.toml").write_bytes(data)
        assert "stage-a-cpu" in stages(settings_in(tmp_path).load())

    assert min(accepted_and_refused(edited_settings(), use)) >= LEAST_OF_EACH
