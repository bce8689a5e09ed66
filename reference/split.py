"""Which pairs each data-parallel rank gets."""

from trainconform.contract.policies import Split


def forbidden(pairs: int, ranks: int, policy: Split) -> str | None:
    if ranks <= 0:
        return f"{ranks} ranks"
    if pairs < ranks:
        return "fewer pairs than ranks"
    if pairs % ranks and policy.remainder == "refuse":
        return "pairs that do not divide among the ranks"
    return None


def shards(pairs: int, ranks: int, policy: Split) -> list[list[int]]:
    each = pairs // ranks
    result: list[list[int]] = [[] for _ in range(ranks)]
    for pair in range(each * ranks):
        result[pair // each if policy.layout == "contiguous" else pair % ranks].append(pair)
    return result
