"""Lists faults between a language model's rewards and its optimizer."""

from tests.broken import fault

OLD_LOG_PROBS = "log_probs(job.model, rows, recipe.temperature)[0]"
KL_AND_ENTROPY = "recipe.kl_beta * kl - recipe.entropy_bonus * entropy"
GAE_RECURSION = "torch.where(mask[:, column], error + gamma * decay * running, running)"

FAULTS = [
    fault("only one pass", "objective.steps", ("objective", "range(recipe.passes)", "range(1)")),
    fault(
        "every step trains on the first share",
        "objective.steps",
        (
            "objective",
            "rows.split(len(rows.ids) // job.steps)",
            "rows.split(len(rows.ids) // job.steps)[:1] * job.steps",
        ),
    ),
    fault(
        "the clip bounds are swapped",
        "objective.clipping",
        ("losses", "1 - recipe.clip_range, 1 + above", "1 - above, 1 + recipe.clip_range"),
    ),
    fault("the optimistic bound", "objective.clipping", ("losses", "torch.minimum(ratio", "torch.maximum(ratio")),
    fault("the dual clip is for gains", "objective.clipping", ("losses", "(advantage < 0) &", "(advantage > 0) &")),
    fault(
        "old log-probs have no temperature",
        "objective.clipping",
        ("objective", OLD_LOG_PROBS, "log_probs(job.model, rows, 1)[0]"),
    ),
    fault("old log-probs are the sampler's", "objective.clipping", ("objective", OLD_LOG_PROBS, "rows.sampled")),
    fault(
        "GSPO counts a tool's tokens", "objective.clipping", ("losses", "(log_ratio * rows.mask).sum", "log_ratio.sum")
    ),
    fault(
        "GSPO miscounts a lone token",
        "objective.clipping",
        ("losses", "keepdim=True).clamp(min=1)", "keepdim=True).clamp(min=2)"),
    ),
    fault("CISPO's weight has a gradient", "objective.clipping", ("losses", "clipped.detach()", "clipped")),
    fault(
        "the divisor is the batch's width", "objective.on-policy", ("losses", "recipe.divisor", "rows.mask.shape[1]")
    ),
    fault(
        "every rank takes the first one's advantages",
        "objective.on-policy",
        ("returns", "flatten()[rollouts]", "flatten()[rollouts - rollouts[0]]"),
    ),
    fault(
        "the loss leaves the mask to the advantages",
        "objective.masked",
        ("losses", "(losses * rows.mask).sum(1)", "losses.sum(1)"),
    ),
    fault("k3 is turned round", "objective.kl", ("losses", "_exp(gap) - gap - 1", "_exp(-gap) + gap - 1")),
    fault("the reference is the old policy", "objective.kl", ("objective", "job.reference_model", "job.model")),
    fault(
        "the KL term is a mean over its micro-batch",
        "objective.kl",
        ("losses", KL_AND_ENTROPY, KL_AND_ENTROPY.replace("* kl", "* kl / rows.mask.sum().clamp(min=1)")),
    ),
    fault(
        "the entropy has no gradient", "objective.entropy", ("rows", "policy.entropy()", "policy.entropy().detach()")
    ),
    fault(
        "the entropy is a penalty",
        "objective.entropy",
        ("losses", KL_AND_ENTROPY, KL_AND_ENTROPY.replace(" - ", " + ")),
    ),
    fault(
        "the sampler's weight is upside down",
        "objective.corrections",
        ("losses", "rows.old - rows.sampled", "rows.sampled - rows.old"),
    ),
    fault(
        "a sequence's weight counts a tool's tokens",
        "objective.corrections",
        ("losses", "(rows.old - rows.sampled) * rows.mask", "rows.old - rows.sampled"),
    ),
    fault(
        "the return ends at a tool's tokens",
        "objective.estimators",
        ("returns", GAE_RECURSION, GAE_RECURSION.replace("running, running", "running, 0")),
    ),
    fault("each rank whitens its own share", "objective.estimators", ("returns", "    dist.all_reduce(moments)\n", "")),
    fault(
        "RLOO keeps its own reward in",
        "objective.estimators",
        ("returns", "(recipe.group_size - 1)", "recipe.group_size"),
    ),
    fault(
        "the KL reward counts a tool's tokens",
        "objective.estimators",
        ("returns", "(rows.old - rows.reference) * rows.mask", "(rows.old - rows.reference)"),
    ),
    fault("the critic's target lacks its value", "objective.critic", ("returns", "raw + rows.values", "raw")),
    fault(
        "the value is never clipped", "objective.critic", ("losses", "(near - rows.returns)", "(values - rows.returns)")
    ),
    fault(
        "a step's size counts rows",
        "objective.rows",
        ("objective", "len(step.rollouts.unique())", "len(step.rollouts)"),
    ),
    fault(
        "each row of a rollout is averaged alone",
        "objective.rows",
        ("losses", "rows.length.clamp", "rows.mask.sum(1).clamp"),
    ),
    fault(
        "ranks that share a sequence each count its tokens",
        "objective.layouts",
        ("objective", "totals / recipe.context_parallel", "totals"),
    ),
    fault(
        "ranks that share a sequence train on the same tokens",
        "objective.layouts",
        ("objective", "turns == dist.get_rank() % recipe.context_parallel", "turns == 0"),
    ),
    fault(
        "the first batch is trained on again",
        "objective.second-batch",
        ("objective", "_prepared(job, batch)", "_prepared(job, [*job.earlier, batch][0])"),
    ),
    fault(
        "only PPO applies the sampler's weights",
        "objective.features",
        ("losses", "-gain * rows.weights", '-gain * (rows.weights if recipe.surrogate == "ppo" else 1)'),
    ),
    fault(
        "a masked row is divided by its length",
        "objective.finite",
        ("losses", "rows.length.clamp(min=1)", "rows.length"),
    ),
    fault(
        "a rank with nothing to train on leaves the step",
        "objective.finite",
        (
            "objective",
            "            totals =",
            "            if not step.mask.any():\n                continue\n            totals =",
        ),
    ),
]
