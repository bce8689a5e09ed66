"""A small but complete GRPO trainer, which shows that a correct trainer can pass the laws.

The suite judges it like any other, through the adapter `Reference`. It shares no logic with the oracle, so a mistake in
either shows as a disagreement. The project's tests plant faults in copies of these files, by exact source text, to show
that each law can also fail.

The files implement the contracts, which are the steps of a trainer's data path (see docs/laws.md):

- For diffusion models: `pairs.py` (flatten, sigmas, split), `loop.py` (gradient), and the files named `schedule`,
  `conditioning`, `guidance`, `sde` and `ranks`. `main.py` joins them into a job (launch), with `lora.py` and
  `state.py`.
- For language models: `tokens.py`, `packing.py` and `objective.py`, which uses `rows.py`, `returns.py` and `losses.py`.
- For either: `prompts.py` and `advantages.py`.

A pair is one denoising step of one sample: a latent and the latent that followed it. It has nothing to do with DPO's
pairs of a better and a worse sample. A shard is one rank's share of the pairs. A rollout is one sampled trajectory,
except in `main.py` and `state.py`, where it is one round of sampling and training. To refuse an input is to raise a
`ValueError`, which the laws ask for where going on would train wrongly in silence.
"""
