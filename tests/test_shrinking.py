"""A shrunk launch is broken if the real one is, and only then."""

from dataclasses import replace

import pytest

from tests.commands import checkout_to_launch, trainconform
from trainconform.contract.policies import Launch
from trainconform.contract.recipe import Recipe
from trainconform.fixtures.jobs.diffusion import planning

REAL = Recipe(ranks=8, prompts=16, group_size=12, denoising_steps=20)


def shrunk(**fields):
    return planning.shrunk_with_its_sampler(replace(REAL, **fields), 2, Launch(), thorough=False)


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({}, 5),
        ({"sde_candidates": (1, 2, 3, 4, 5)}, 7),
        ({"sde_candidates": (19,)}, 20),
        ({"sde_candidates": (25,)}, 20),
        ({"skipped_last": 6}, 7),
        ({"skipped_last": 1, "trained_steps": 11}, 5),
        ({"skipped_last": 1, "trained_steps": 2}, 11),
        ({"skipped_last": 1, "trained_steps": 0}, 20),
        ({"skipped_last": 1, "trained_steps": 20}, 20),
    ],
)
def test_the_denoising_steps_stay_enough_for_the_options_that_refer_to_them(fields, steps):
    assert shrunk(**fields).denoising_steps == steps


@pytest.mark.parametrize("accumulation", [5, 7, 12, 13, 24])
def test_micro_batches_are_left_over_only_if_they_are_in_the_real_job(accumulation):
    steps, remainder = divmod(24, accumulation)
    small = shrunk(steps=steps, leaves_remainder=remainder > 0)
    small_steps, small_remainder = divmod(small.micro_batches, small.accumulation)
    assert (small_steps, small_remainder > 0) == (steps, remainder > 0)


def test_a_size_that_fills_no_whole_token_stays_so():
    small = shrunk(height=720, width=520, frames=18)
    assert (small.height, small.width, small.frames) == (32, 40, 6)


def test_a_negative_learning_rate_is_not_mended():
    assert shrunk(learning_rate=-1e-5).learning_rate == -1e-5


@pytest.mark.parametrize(("real", "small"), [(8, 2), (1, 1), (5, 3)])
def test_the_last_request_of_a_group_is_short_only_if_it_is_in_the_real_job(real, small):
    recipe = Recipe(prompts=8, group_size=16, request_size=real)
    assert planning.shrunk(recipe, 2, thorough=False).request_size == small


@pytest.mark.parametrize(
    ("tile", "thorough", "sizes"),
    [(16, False, (4, 8)), (16, True, (16, 32)), (12, False, (4, 5)), (2, False, (2, 4)), (64, False, (64, 32))],
)
def test_a_tile_shrinks_and_is_filled_as_in_the_real_job(tile, thorough, sizes):
    real = Recipe(ranks=2, prompts=8, group_size=16, steps=2, tile_samples=tile, micro_batch_size=tile)
    small = planning.shrunk(replace(real, denoising_steps=1), 2, thorough=thorough)
    assert (small.tile_samples, small.prompts * small.group_size // 4) == sizes


def launched(name, launch, cwd):
    options = "--select", "launch", "--effort", "quick", "-n", "1"
    return trainconform("run", "--source", checkout_to_launch(name), "--launch", launch, *options, cwd=cwd)


def test_flow_factorys_sde_steps_fit_under_an_objective_without_an_oracle(tmp_path):
    launch = "examples/grpo/lora/sd3_5/default.yaml --train.trainer_type grpo-guard"
    done = launched("Flow-Factory-a0b2bc5", launch, tmp_path)
    assert done.status == 0 and "launch.runs" in done.ids("passed"), done


def test_dance_grpos_accumulation_that_leaves_samples_over_is_not_evened_out(tmp_path):
    launch = "scripts/finetune/finetune_flux_grpo.sh --gradient_accumulation_steps 5"
    done = launched("DanceGRPO-15cc71d", launch, tmp_path)
    assert "launch.trains-once" in done.ids("failed"), done


def test_flow_factorys_prompt_set_that_is_too_small_for_a_rollout_stays_so(tmp_path):
    done = launched(
        "Flow-Factory-a0b2bc5", "examples/grpo/lora/flux1/default.yaml --data.max_dataset_size 20", tmp_path
    )
    assert done.ids("failed") == {"launch.runs"} and "dataset size" in done.out, done
