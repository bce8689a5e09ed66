"""Holds the helpers for testing objectives that users declare in a file of their own."""

HEAD = "import torch\nfrom trainconform.objective import ScoredPair, ScoredTokens, advantages, law, term, weight\n"

BY_TIMESTEP = """
@weight
def by_timestep(pair: ScoredPair):
    return 2 * pair.timestep / 1000
"""
MEDIAN = """
@advantages
def median_baseline(rewards, spread):
    return (rewards - rewards.quantile(0.5)) / spread
"""


def declared(folder, *formulas):
    """Writes objective.py, whose own text begins in line 3, and gives its path."""
    (file := folder / "objective.py").write_text(HEAD + "".join(formulas), encoding="utf-8")
    return str(file)


def named_in_the_settings(folder, *formulas):
    declared(folder, *formulas)
    settings = folder / "trainconform.toml"
    before = settings.read_text(encoding="utf-8") if settings.exists() else ""
    settings.write_text(f'objective = "objective.py"\n{before}', encoding="utf-8")


def edit(file, *changes):
    text = file.read_text(encoding="utf-8")
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file.write_text(text, encoding="utf-8")
