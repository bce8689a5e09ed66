"""A mistake in the user's file is named with its line, and is an error of the laws that need the file."""

import pickle
import re

import pytest

from tests.commands import ROOT
from tests.forks import examine
from tests.own_objective import BY_TIMESTEP, MEDIAN, declared
from trainconform.adapters import Reference
from trainconform.contract.errors import BadFormula
from trainconform.fixtures.sweeps.objective_file import load_objective_file

UNUSABLE = {
    "def broken(:\n": "objective.py:3: the file does not import: SyntaxError",
    "\nimport no_such_module\n": "objective.py:4: the file does not import: ModuleNotFoundError",
    "raise SystemExit(0)\n": "objective.py:3: the file does not import",
    "def plain(pair): return 2\n": "objective.py:1: it has no function under",
    "@weight('polcy')\ndef f(pair): return 2\n": "objective.py:3: @weight names an unknown term 'polcy'; did you mean",
    MEDIAN + MEDIAN: "objective.py:8: there can be only one @advantages, and objective.py:4 has one",
    "@term('x')\ndef f(pair): ...\n" * 2: 'objective.py:5: there can be only one @term("x")',
    "@term\ndef f(pair): ...\n": "objective.py:3: the file does not import: TypeError: @term needs the name",
    "@term('kl')\ndef f(pair): ...\n": 'objective.py:3: to replace the suite\'s term, write @term("KL")',
    "@weight\ndef f(): ...\n": "objective.py:3: `f` must take one sample",
    "@advantages\ndef f(rewards, rolout): ...\n": "unknown argument 'rolout'; did you mean 'rollout'?",
}
PAIRS, TOKENS, GROUPS = "gradient.oracle", "tokens.oracle", "advantages.oracle"
FAILING = [
    ("@weight\ndef f(pair):\n    return 1 / 0\n", PAIRS, "objective.py:5: the formula `f` raised ZeroDivisionError"),
    ("@weight\ndef f(pair): pass\n", PAIRS, "objective.py:3: the formula `f` returned None"),
    ("@weight\ndef f(pair): return pair.mean\n", PAIRS, "a weight must return one number"),
    ("@weight\ndef f(pair): return torch.nan\n", PAIRS, "is NaN or infinite at timestep"),
    ("@weight\ndef f(pair): return pair.timestep\n", TOKENS, "meant for a ScoredPair alone, annotate"),
    ("@term('x')\ndef f(pair): return 1.0\n", PAIRS, "returned a float, and a term must return a float tensor"),
    ("@term('x')\ndef f(pair): return (0 * pair.ratio).sqrt()\n", PAIRS, "has a gradient that is NaN"),
    ("@term('x')\ndef f(tokens): return tokens.ratio.mean()\n", TOKENS, "in the shape of `log_prob`"),
    ("@advantages\ndef f(rewards): return rewards[1:]\n", GROUPS, "one advantage for each of the 2 rewards"),
    ("@advantages\ndef f(rewards): return rewards * torch.nan\n", GROUPS, "NaN or infinite for the rewards 0, 1"),
]


@pytest.mark.parametrize("text", UNUSABLE, ids=range(len(UNUSABLE)))
def test_a_file_that_cannot_be_used_is_an_error_of_the_laws_that_need_it(text, tmp_path):
    checks = examine(Reference(), GROUPS, "schedule.covers", objective=declared(tmp_path, text))
    assert checks[GROUPS].outcome == "error" and UNUSABLE[text] in checks[GROUPS].message
    assert checks["schedule.covers"].outcome == "passed"


@pytest.mark.parametrize(("text", "law", "words"), FAILING, ids=range(len(FAILING)))
def test_a_formula_that_fails_is_an_error(text, law, words, tmp_path):
    check = examine(Reference(), law, objective=declared(tmp_path, text))[law]
    assert check.outcome == "error" and check.message.startswith("objective.py:") and words in check.message


def test_laws_are_collected_and_the_file_is_loaded_once_and_survives_pickling(tmp_path):
    path = declared(tmp_path, BY_TIMESTEP, '@law\ndef mine(trace):\n    """It holds."""\n')
    loaded = load_objective_file(path)
    laws = [(law.__name__, law.__doc__, law.__code__.co_firstlineno) for law in loaded.laws]
    assert laws == [("mine", "It holds.", 7)]
    assert pickle.loads(pickle.dumps(loaded)) is loaded is load_objective_file(path)
    assert loaded.of_pairs and not loaded.of_tokens and not load_objective_file(None).laws
    assert list(tmp_path.iterdir()) == [tmp_path / "objective.py"]


def test_a_file_that_cannot_be_used_does_not_pass_for_one_without_laws(tmp_path):
    with pytest.raises(BadFormula, match="does not import"):
        _ = load_objective_file(declared(tmp_path, "@law\ndef mine(trace): ...\n1 / 0\n")).laws


def test_the_examples_of_the_manual_load(tmp_path):
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/own-objective.md").read_text(encoding="utf-8"))
    assert examples
    for number, example in enumerate(examples):
        (file := tmp_path / f"example{number}.py").write_text(example, encoding="utf-8")
        assert not load_objective_file(str(file)).problem
