"""Counts false alarms, by judging correct trainers under many seeds.

Usage: `python -m benchmarks.audit.false_alarms numeric|tokens|objective|real [FIRST END]`.
"""

import os
import sys
from pathlib import Path

import torch

from tests.forks import examine
from tests.honest.adapter import Honest, Packed
from tests.honest.model import Habits
from tests.test_tokens import CHOICES
from trainconform.adapters import FastVideo, MilesDiffusion, Reference, Slime
from trainconform.contract.policies import CONTRACTS
from trainconform.policies import Advantages, Gradient, Guidance, Sde, Sigmas

NUMERIC_LAWS = [
    *("conditioning.same-forward", "conditioning.padding", "conditioning.batch-size", "guidance.formula"),
    *("guidance.joint-equals-split", "sde", "advantages.oracle"),
    *("gradient.oracle", "gradient.micro-batch-size", "gradient.steps", "gradient.clipping", "gradient.guidance"),
    *("gradient.sample-identity", "gradient.bf16", "gradient.features"),
]
VARIANTS = {
    "reference": Reference,
    "other order": lambda: Honest([], Habits(backwards=True)),
    "other micro-batch size": lambda: Honest([], Habits(backwards=False, own_size=2)),
    "math attention": lambda: Honest([], Habits(math_attention=True)),
    "loud padding, shuffled, a floor": lambda: Honest(
        [Gradient(order="any"), Sigmas(absent="refuse"), Advantages(eps_form="floor")], Habits(padding=-1000.0)
    ),
    "zero padding, SDE in fp32, samples, unguided": lambda: Honest(
        [
            *(Gradient(unit="samples"), Guidance(guides_above="never"), Sigmas(source="timesteps")),
            *(Sde(inputs="fp32"), Advantages(eps_form="under-root")),
        ],
        Habits(padding=0.0, sde_dtype=torch.float32),
    ),
    "other policies": Honest,
    "other policies, math attention, fp32": lambda: Honest(habits=Habits(math_attention=True, sde_dtype=torch.float32)),
}
# Launches are left out, since they need the trainers' own libraries.
ALL_BUT_LAUNCH = [contract for contract in CONTRACTS if contract != "launch"]
CONFORMANT = {
    "miles_diffusion-f752c7f": (MilesDiffusion, ALL_BUT_LAUNCH),
    "miles_diffusion-b5944f5": (MilesDiffusion, ALL_BUT_LAUNCH),
    "slime-bbb198d": (Slime, ["packing"]),
    "FastVideo-9f9c8d5": (FastVideo, ALL_BUT_LAUNCH),
}


def _runs(kind, seeds):
    for seed in seeds:
        if kind == "numeric":
            yield from ((name, seed, examine(make(), *NUMERIC_LAWS, seed=seed)) for name, make in VARIANTS.items())
        elif kind == "tokens":
            yield "reference", seed, examine(Reference(), "tokens", seed=seed)
            yield from ((choice, seed, examine(Packed(choice), "tokens", seed=seed)) for choice in CHOICES[:7])
        elif kind == "objective":
            yield "reference", seed, examine(Reference(), "objective", seed=seed)
        else:
            for name, (adapter, laws) in CONFORMANT.items():
                checkout = Path(os.environ["TRAINCONFORM_CHECKOUTS"], name)
                yield name, seed, examine(adapter(checkout), *laws, seed=seed)


def main(kind, first=0, end=None):
    end = end or (20 if kind in ("objective", "real") else 1000 // len(VARIANTS))
    alarms = 0
    # This is the largest share of its tolerance that a passing check has used, and that check's id.
    closest = (0.0, "")
    for runs, (name, seed, checks) in enumerate(_runs(kind, range(int(first), int(end))), 1):
        for check in checks.values():
            if check.outcome in ("failed", "error"):
                alarms += 1
                print(f"\nFALSE ALARM {name}, seed {seed}: {check.id}: {check.message} {check.failure}")
            if check.remark and check.outcome == "passed":
                for figure in check.remark.figures:
                    closest = max(closest, (figure.error / figure.tolerance, check.id))
        margin = f"the closest, {closest[1]}, used {closest[0]:.0%} of its tolerance"
        print(f"\r{kind}: {runs} runs, {alarms} false alarms; {margin}", end="", flush=True)
    print()
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
