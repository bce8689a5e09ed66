"""Tests that a seed draws the same random cases, whichever modules have been imported."""

import sys

from hypothesis import strategies as st

from trainconform.fixtures.sweeps.search import draw


def test_draws_do_not_depend_on_what_was_imported(tmp_path, monkeypatch):
    before = draw(st.integers(0, 10**6), 300, seed=1)
    (tmp_path / "numbers_of_a_trainer.py").write_text(f"SIZES = {list(range(123_400, 123_500))}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "numbers_of_a_trainer", __import__("numbers_of_a_trainer"))
    assert draw(st.integers(0, 10**6), 300, seed=1) == before != draw(st.integers(0, 10**6), 300, seed=2)
