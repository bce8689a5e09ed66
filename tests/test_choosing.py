"""Tests which of a trainer's many launches a default run takes."""

from trainconform.fixtures.jobs.choosing import covering_most
from trainconform.fixtures.jobs.scripts.command import Command

LAUNCHES = {
    "plain": "--kl --lr 1e-6",
    "faster": "--kl --lr 2e-6 --log-dir here",
    "richest": "--kl --lr 1e-6 --tools --critic",
    "lora": "--lora",
    "images": "--images --kl",
}


def chosen(can_run):
    commands = {name: Command("train.py", False, tuple(line.split()), {}, None, ()) for name, line in LAUNCHES.items()}
    return list(covering_most(commands, ["--log-*"], can_run))


def test_sizes_and_logging_cover_nothing():
    assert chosen(lambda name: True) == ["richest", "lora", "images"]


def test_a_launch_that_cannot_run_leaves_its_place_and_its_options_to_another():
    assert chosen(lambda name: name != "richest") == ["richest", "plain", "lora", "images"]
