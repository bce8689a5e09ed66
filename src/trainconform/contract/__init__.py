"""The data types that adapters, the oracle and the laws share.

They carry what was observed of a trainer to the code that judges it as plain data, so a law never touches a live
trainer. Importing this package never loads torch, which keeps the command line quick. docs/laws.md has the glossary,
and these terms are used most here:

- A contract is one step of a trainer's data path, such as packing, with the laws about that step.
- A case (`cases/`) is an input that the suite gives to one of the trainer's functions. A launch is a whole training
  script with its options, and a trace (`trace/`) is the record of one run of it.
- A recipe says what a job's options ask for. A policy is a choice on which correct trainers differ, and which no option
  need state. The oracle follows both. In "policy term" and "on policy", the word has its usual RL meaning.
- A pair is one trained denoising step of one diffusion sample: a latent, and the latent that followed it.
- A row is one entry of a batch, which is a pair or a sequence of tokens.
- A rollout is one round of sampling and training in a launch, and elsewhere one sampled trajectory.
- An engine is a server that samples for the trainer. The suite stands in for it, and "plans" the rewards and the
  sampled tokens, which means that it chooses them.
"""
