"""Finds which models the installed transformers has, and measures how far an input moves a last hidden state."""

import pytest
import transformers

from trainconform.fixtures.checkpoints.language.parts import decoder_of


def skip_without(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")


def change(new, old):
    return ((new - old).norm() / old.norm()).item()


def last_state(model, **inputs):
    states = []
    with decoder_of(model).register_forward_hook(lambda module, _, output: states.append(output[0])):
        model(**inputs)
    (state,) = states
    return state
