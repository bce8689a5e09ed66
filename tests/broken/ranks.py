"""Lists faults that show only on several ranks."""

from tests.broken import fault
from tests.broken.pairs import BOUNDS, LAST_RANK_TAKES_THE_REST

NO_GUARD = ("loop", "    ranks.agree(None if extra else [len(step) for step in plan])\n", "")
BACKWARD = "            (losses.sum() / pairs_per_step).backward()"
RANK = "torch.distributed.get_rank()"

FAULTS = [
    fault(
        "an extra micro-batch on the last rank",
        "ranks.same-collectives ranks.count-guard",
        LAST_RANK_TAKES_THE_REST,
        NO_GUARD,
    ),
    fault(
        "a rank idles on a negative advantage",
        "ranks.same-collectives",
        ("loop", BACKWARD, f"            if any(pair.advantage > 0 for pair in batch):\n    {BACKWARD}"),
    ),
    fault(
        "a rank aborts",
        "ranks.same-collectives ranks.refuse-together",
        ("loop", BACKWARD, f'            assert {RANK} == 0, "loss is not finite"\n{BACKWARD}'),
    ),
    fault(
        "totals match across misaligned steps",
        "ranks.same-collectives",
        (
            "loop",
            "    for step in plan:",
            f"    if {RANK} == 1 and job.steps > 1:\n        plan[1].insert(0, plan[0].pop())\n    for step in plan:",
        ),
    ),
    fault(
        "unequal shards with equal counts",
        "ranks.gradient",
        (
            "pairs",
            BOUNDS,
            "ends = [rank * share + min(rank, extra) * (share % 2) * (share > 1) for rank in range(ranks + 1)]\n"
            "    bounds = list(zip(ends, ends[1:]))",
        ),
    ),
    fault(
        "divides by the ranks once more",
        "ranks.gradient",
        ("loop", "/ pairs_per_step)", "/ pairs_per_step / torch.distributed.get_world_size())"),
    ),
    fault(
        "every rank trains the first shard",
        "ranks.gradient",
        ("pairs", "payload.pairs[start:stop]", "payload.pairs[:share]"),
    ),
    fault(
        "only rank 0 raises",
        "ranks.count-guard ranks.refuse-together",
        (
            "ranks",
            "if reason := objection(counts_by_rank):",
            "if (reason := objection(counts_by_rank)) and dist.get_rank() == 0:",
        ),
    ),
    fault(
        "a local check before the guard",
        "ranks.refuse-together",
        ("loop", "    ranks.agree(", '    assert not extra, "pairs must divide into steps"\n    ranks.agree('),
    ),
]
