"""Lists faults in the normalisation of a language model's loss."""

from tests.broken import fault

COUNT = "sum(sum(completion.mask) for completion in step)"
LOSS = "((losses * mask).sum() * scale)"
BATCHES = "range(0, per_step, job.micro_batch_size)"


def edit(old, new):
    return "tokens", old, new


FAULTS = [
    fault(
        "a mean of the micro-batches' token means",
        "tokens.oracle tokens.micro-batch-size",
        edit(LOSS, f"((losses * mask).sum() / mask.sum() / len({BATCHES}))"),
    ),
    fault(
        "the token loss is divided by the accumulation steps too",
        "tokens.oracle tokens.micro-batch-size",
        edit(LOSS, f"({LOSS} / len({BATCHES}))"),
    ),
    fault(
        "a step is divided by the generation batch's tokens",
        "tokens.oracle",
        edit(COUNT, COUNT.replace("step", "completions")),
    ),
    fault(
        "each rank counts its own tokens",
        "tokens.oracle tokens.ranks",
        edit("dist.all_reduce(tokens)", "tokens *= dist.get_world_size()"),
    ),
    fault("the mean over ranks is not undone", "tokens.ranks", edit("dist.get_world_size() / tokens", "1 / tokens")),
    fault(
        "only the first rank asks for the token count",
        "tokens.ranks",
        edit("dist.all_reduce(tokens)", "dist.get_rank() or dist.all_reduce(tokens)"),
    ),
    fault("masked tokens are counted", "tokens.masked", edit("sum(completion.mask)", "len(completion.mask)")),
    fault(
        "truncated completions are counted",
        "tokens.masked",
        edit("sum(completion.mask)", "sum(completion.mask) or len(completion.mask)"),
    ),
    fault(
        "masked tokens are trained on",
        "tokens.masked",
        edit("list(map(int, completion.mask))", "[1] * len(completion.mask)"),
    ),
    fault(
        "prompt tokens are counted",
        "tokens.oracle",
        edit("sum(completion.mask)", "len(completion.prompt) + sum(completion.mask)"),
    ),
    fault("the loss mask is one token early", "tokens.oracle", edit("mask[:, 1:]", "mask[:, :-1]")),
    fault("token gradients pile up over steps", "tokens.oracle", edit("job.optimizer.zero_grad()", "pass")),
    fault(
        "every step trains on the first completions",
        "tokens.oracle",
        edit("completions[first : first + per_step]", "completions[:per_step]"),
    ),
    fault(
        "a short last micro-batch of completions is dropped",
        "tokens.oracle tokens.micro-batch-size",
        edit(BATCHES, "range(0, per_step - job.micro_batch_size + 1, job.micro_batch_size)"),
    ),
]
