"""The oracle: what a correct trainer computes, written from the mathematics to be obvious rather than fast.

The laws in `conformance/` compare a trainer's answers with these. Most files are named for the contract that they
serve, which is one step of a trainer's data path. `families/` calls each kind of model, and `objectives/` has the loss
terms. `trainer/` is a whole small trainer that is judged like any other, and shares no logic with the oracle.

These terms recur:

- A `policy` is not the RL policy, but the trainer's declared choice on a point where correct trainers differ.
- A `recipe` holds a job's training options, and a `case` is one input on which the suite tries a trainer.
- A `formula` is a loss term, a weight or an advantage that the user has declared in a Python file.
- A pair is one denoising step of one diffusion sample: a latent, and the latent that followed it.
- A rollout is one sampled trajectory, which in a language model may consist of several sequences.
"""
