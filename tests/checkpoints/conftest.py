"""Defines the checkpoint tests' fixtures. They import on use, so that this file loads without transformers."""

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    from trainconform.fixtures.checkpoints.language import sources

    monkeypatch.setenv("TRAINCONFORM_HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sources.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def store(tmp_path):
    from trainconform.fixtures.checkpoints.language.store import Checkpoints

    def make(scratch="scratch", seed=0, replacements=None, chat_template=None, alive=lambda: None):
        return Checkpoints(tmp_path / scratch, tmp_path, seed, replacements or {}, chat_template, alive)

    return make
