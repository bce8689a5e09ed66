"""The loss terms from which the oracle's gradients come: one subpackage for each kind of training.

`pairs/` is for diffusion GRPO, `noised/` for NFT, AWM and DPO, and `tokens/` for language models. A term is a plain
function of one sample, with a name such as "policy" or "KL". The terms are summed, and autograd gives the gradient.

They are written with the decorator and the sample types of `trainconform.objective`, just as a user's terms are. A
user's term can therefore replace a built-in one (see docs/own-objective.md).
"""
