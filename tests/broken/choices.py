"""Lists faults in trainers that declare a non-default policy. The declaration must excuse nothing else."""

from tests.broken import fault
from trainconform.policies import Advantages, Gradient, Guidance, Prompts, Sde, Sigmas, Split

SHUFFLE = "self.random.sample(units, len(units))"
PADDED = "len(items) + ranks - extra"
DUMMY_MICRO_BATCHES = "range(max(counts)[0] - len(batches))"
NEXT_ORDER = "self.left + order if"

FAULTS = [
    fault(
        "falls back where it says that it refuses",
        "sigmas.fallback",
        ("data", 'policy.absent == "fallback"', "True"),
        declared=Sigmas(absent="refuse"),
    ),
    fault(
        "refuses absent sigmas, and ignores stored ones",
        "sigmas.stored",
        ("data", 'policy.source == "timesteps"', "True"),
        declared=Sigmas(absent="refuse"),
    ),
    fault(
        "says t/1000, and reads the stored sigmas",
        "sigmas.stored sde.log-prob gradient.oracle",
        ("data", 'policy.source == "timesteps"', "False"),
        declared=Sigmas(source="timesteps"),
    ),
    fault(
        "balancing loses pairs of equal length",
        "split.conserves",
        ("data", "sorted(items, key=length)", "list({length(item): item for item in items}.values())"),
        declared=Split(layout="any"),
    ),
    fault(
        "uneven shards lose the remainder",
        "split.conserves ranks.gradient",
        ("data", 'policy.remainder == "drop"', "True"),
        declared=Split(remainder="uneven"),
    ),
    fault(
        "the smaller shard ends its step early",
        "ranks.same-collectives",
        ("model", DUMMY_MICRO_BATCHES, "range(0)"),
        declared=Split(remainder="uneven"),
    ),
    fault(
        "each uneven shard takes its own mean",
        "ranks.gradient",
        ("model", "sum(pairs for _, pairs in counts) / len(counts)", "sum(map(len, batches))"),
        declared=Split(remainder="uneven"),
    ),
    fault(
        "padding longer than the data is cut short",
        "split.equal",
        ("data", "itertools.cycle(items)", "items * 2"),
        declared=Split(remainder="pad"),
    ),
    fault(
        "pads by the remainder",
        "split.equal split.conserves schedule.equal-counts ranks.same-collectives",
        ("data", PADDED, "len(items) + extra"),
        declared=Split(remainder="pad"),
    ),
    fault(
        "no schedule on the shards, so the loop makes one up",
        "gradient.oracle",
        ("model", 'pair["table"]', "torch.cat([rollout.timesteps / 1000, torch.zeros(1)])"),
        declared=Split(carries_schedule=False),
    ),
    fault(
        "guides where it says that it never does",
        "gradient.guidance",
        ("model", 'policy.guides_above == "never" or scale <= policy.guides_above', "scale <= 1"),
        declared=Guidance(guides_above="never"),
    ),
    fault(
        "the loop does not cast up for an fp32 SDE step",
        "gradient.bf16",
        ("model", "v = v.float()", "x, y = x.to(v.dtype), y.to(v.dtype)"),
        declared=Sde(inputs="fp32"),
    ),
    fault(
        "shuffles with replacement",
        "gradient.steps",
        ("model", SHUFFLE, "self.random.choices(units, k=len(units))"),
        declared=Gradient(order="any"),
    ),
    fault(
        "shuffles, and never zeroes the gradient",
        "gradient.steps",
        ("model", "job.optimizer.zero_grad()", "pass"),
        declared=Gradient(order="any"),
    ),
    fault(
        "a mean over samples, and a sum over their steps",
        "gradient.oracle",
        ("model", "sum(map(len, batches))", 'len({id(pair["rollout"]) for batch in batches for pair in batch})'),
        declared=Gradient(unit="samples"),
    ),
    fault(
        "the first rank takes the odd sample",
        "ranks.gradient",
        ("data", "items = items[:-extra]", "items = items if len(items) > 2 * ranks + 1 else items[:-extra]"),
        declared=Gradient(unit="samples"),
    ),
    fault(
        "a group that spans batches is cut at the first one's end",
        "prompts.repeats",
        ("data", "share[first : first + case.batch_size]", "share[: case.batch_size]"),
        declared=Prompts(span="batches"),
    ),
    fault(
        "groups span batches, and too few prompts pass",
        "prompts.guards",
        ("data", "case.prompts >= self.groups", "case.prompts * batches >= self.groups"),
        declared=Prompts(span="batches"),
    ),
    fault(
        "the batch at the data's end is short",
        "prompts.batch-size",
        ("data", NEXT_ORDER, "(self.left or order) if"),
        declared=Prompts(at_end="wrap"),
    ),
    fault(
        "wraps, and draws with replacement",
        "prompts.repeats",
        ("data", "sample(range(case.prompts), case.prompts)", "choices(range(case.prompts), k=case.prompts)"),
        declared=Prompts(at_end="wrap"),
    ),
    fault(
        "the floor is under the variance",
        "advantages.oracle",
        ("data", "max(std, policy.eps)", "max(std**2, policy.eps) ** 0.5"),
        declared=Advantages(eps_form="floor"),
    ),
    fault(
        "eps under the root of the std",
        "advantages.oracle",
        ("data", "(std**2 + policy.eps)", "(std + policy.eps)"),
        declared=Advantages(eps_form="under-root"),
    ),
]
