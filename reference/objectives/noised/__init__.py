"""The loss terms of NFT, AWM and DPO, which `launch.gradient` expects of diffusion jobs that use those methods.

Unlike GRPO, they do not train on the sampler's denoising steps. They add fresh noise to a finished sample, and judge
the velocity that the model predicts for it. A row is one sample under one such noise, and each term gives it one loss.
The old model is the one that drew the sample, and the base model is the one that the job began with.
"""

from __future__ import annotations

from trainconform.contract.formulas import KL, POLICY, Formula
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.recipe import Recipe
from trainconform.objective import NoisedSample
from trainconform.reference.objectives import combining
from trainconform.reference.objectives.noised import awm, distances, dpo, nft

POLICY_TERMS = {"nft": nft.loss, "awm": awm.loss, "dpo": dpo.loss}


def _switched_on(recipe: Recipe) -> dict[str, Formula]:
    terms = {}
    if recipe.algorithm in POLICY_TERMS:
        terms[POLICY] = POLICY_TERMS[recipe.algorithm]
    if recipe.kl_beta:
        terms[KL] = distances.from_the_base
    if recipe.ema_kl_beta:
        terms[distances.EMA_KL] = distances.from_the_ema
    return terms


def loss(row: NoisedSample, recipe: Recipe, formulas: Formulas) -> torch.Tensor:
    """Returns the sum of the terms that are switched on or declared."""
    return torch.stack(list(combining.losses(row, _switched_on(recipe), formulas).values())).sum()
