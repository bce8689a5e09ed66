"""The recipe of a language-model job, which says how its rewards become its loss, and the options that cases combine.

The oracle computes the expected gradient from the recipe, without knowing the trainer. `FEATURES` lists the options
that the contract `objective` tries, under the names by which an adapter says which ones its trainer offers.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

from trainconform.contract.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class TokenRecipe(Recipe):
    """The settings of a language model's objective. Each optional term is off by default."""

    family: str = "causal"
    context_parallel: int = 1
    """How many neighbouring ranks share each sequence. Each of them trains on a part of its tokens."""
    token_cap: int | None = None
    """The most tokens that a micro-batch has on each rank. If set, it replaces `micro_batch_size`."""
    balanced: bool = False
    """Whether sequences are dealt to the ranks by their length."""
    temperature: float = 1.0
    aggregation: Literal["token-mean", "token-sum", "sequence-mean", "constant-divisor"] = "token-mean"
    """How the tokens' losses become the loss of a step."""
    divisor: int = 1
    """Under constant-divisor, what each sequence's sum is divided by before the mean over sequences."""
    surrogate: Literal["ppo", "gspo", "cispo", "sequence"] = "ppo"
    """Under `gspo` a sequence's ratio is the geometric mean of its tokens', and under `sequence` their product."""
    kl_estimator: Literal["k1", "k2", "k3", "abs"] = "k3"
    kl_by_ratio: bool = False
    """Whether the KL term is multiplied by the token's ratio."""
    entropy_bonus: float = 0.0
    old_log_probs: Literal["recomputed", "sampled"] = "recomputed"
    """Whether the trainer recomputes the old log-probs, or takes the sampler's."""
    correction: Literal["none", "token", "sequence"] = "none"
    """What gets an importance weight, which is its old probability over the sampler's."""
    correction_bounds: tuple[float, float] = (0.0, math.inf)
    beyond_bounds: Literal["cap", "zero", "reject"] = "cap"
    """What happens to an importance weight outside `correction_bounds`.

    It is clamped or set to 0. Under "reject" no weights are applied, and the tokens outside the bounds are masked.
    """
    estimator: Literal["grpo", "rloo", "reinforce++", "reinforce++-baseline", "gae"] = "grpo"
    """How rewards become advantages."""
    whitens: bool = False
    """Whether the advantages get mean 0 and deviation 1 over the batch's tokens."""
    gamma: float = 1.0
    gae_lambda: float = 1.0
    reward_kl_beta: float = 0.0
    """Each token's reward is lowered by this times its old log-probability less the reference model's."""
    value_clip_range: float = math.inf


_CAPPED = {"correction_bounds": (0.0, 1.5)}
_ZEROED = {"correction_bounds": (0.6, 1.5), "beyond_bounds": "zero"}

# Maps each feature to its options, and each option to the fields of the recipe that it sets. A case has at most one
# option of a feature. The values are large enough to have a clear effect on the tiny model.
FEATURES: dict[str, dict[str, dict[str, Any]]] = {
    "surrogate": {"dual-clip": {"dual_clip": 1.4}, "gspo": {"surrogate": "gspo"}, "cispo": {"surrogate": "cispo"}},
    "upper clip": {"asymmetric-clip": {"clip_range_high": 0.35}},
    "aggregation": {
        "token-mean": {"aggregation": "token-mean"},
        "token-sum": {"aggregation": "token-sum"},
        "sequence-mean": {"aggregation": "sequence-mean"},
        # No completion has 24 tokens, so a trainer that divides by the batch's padded length instead is caught.
        "constant-divisor": {"aggregation": "constant-divisor", "divisor": 24},
    },
    "temperature": {"temperature": {"temperature": 0.7}},
    "passes": {"two-passes": {"passes": 2}},
    "masks": {"tool-turns": {}, "masked-rows": {}},
    "KL": {
        **{f"kl-{name}": {"kl_beta": 0.3, "kl_estimator": name} for name in ("k1", "k2", "k3", "abs")},
        "kl-by-ratio": {"kl_beta": 0.3, "kl_by_ratio": True},
    },
    "entropy": {"entropy": {"entropy_bonus": 0.4}},
    "correction": {
        "token-weights": {"correction": "token", **_CAPPED},
        "sequence-weights": {"correction": "sequence", **_CAPPED},
        "token-mask": {"correction": "token", **_ZEROED},
        "sequence-mask": {"correction": "sequence", **_ZEROED},
        "token-rejection": {"correction": "token", "correction_bounds": (1 / 1.5, 1.5), "beyond_bounds": "reject"},
        "sampled-old-log-probs": {"old_log_probs": "sampled"},
    },
    "estimator": {
        "rloo": {"estimator": "rloo"},
        "reinforce++": {"estimator": "reinforce++", "whitens": True, "gamma": 0.9},
        "reinforce++-baseline": {"estimator": "reinforce++-baseline", "whitens": True},
        "gae": {"estimator": "gae", "whitens": True, "gamma": 0.9, "gae_lambda": 0.8, "value_clip_range": 0.2},
    },
    "KL reward": {"kl-reward": {"reward_kl_beta": 0.25}},
    "rows": {"several-rows": {}},
    "batches": {"second-batch": {}},
    "context": {"context-2": {"context_parallel": 2}, "context-4": {"context_parallel": 4}},
    "micro-batches": {"token-cap": {"token_cap": 24}},
    "dealing": {"balanced": {"balanced": True}},
}
OPTIONS = {name: settings for options in FEATURES.values() for name, settings in options.items()}
