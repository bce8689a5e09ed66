"""What a CI job asks pip for."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from trainconform.fixtures import adapters
from trainconform.fixtures.hosting.installed import git_origin, installed_distribution

# What an extra brings that bears on a verdict, besides transformers and peft.
_JUDGED_WITH = {"miles": "megatron-core", "slime": "megatron-core", "trl": "trl", "verl": "verl"}


def extras_for(adapter_files: Iterable[Path]) -> list[str]:
    """Those of the shipped adapters that an adapter is, or is built on."""
    shipped = Path(adapters.__file__).resolve().parent
    modules = {Path(file.relative_to(shipped).parts[0]).stem for file in adapter_files if file.is_relative_to(shipped)}
    return [own.extra for own in adapters.SHIPPED.values() if own.extra and own.target.partition(":")[0] in modules]


def origin() -> str | None:
    """A requirement for the commit that this installation came from, if that is a public one."""
    url = git_origin()
    return url and f"trainconform @ {url}"


def with_extras(requirement: str, extras: Sequence[str]) -> str:
    """`requirement` is in any of pip's three forms: named, a bare URL, or a path."""
    if not extras:
        return requirement
    with suppress(InvalidRequirement):
        named = Requirement(requirement)
        named.extras |= set(extras)
        return str(named)
    if "://" in requirement:
        return f"trainconform[{','.join(extras)}] @ {requirement}"
    path, _, own = requirement.removesuffix("]").rpartition("[") if requirement.endswith("]") else (requirement, "", "")
    return f"{path}[{','.join(sorted({*own.split(','), *extras} - {''}))}]"


def versions_here(extras: Sequence[str]) -> dict[str, Version]:
    """Of the libraries for which a verdict holds."""
    names = ["torch", "diffusers", *(["transformers", "peft"] if extras else [])]
    names += [_JUDGED_WITH[extra] for extra in extras if extra in _JUDGED_WITH]
    return {name: Version(found.version) for name in names if (found := installed_distribution(name))}


def pin(name: str, version: Version) -> str:
    """No index has a local build. Nor a development version, and the release that it leads to may not be out."""
    return f"{name}<={version.base_version}" if version.is_prerelease else f"{name}=={version.public}"


def for_advice(requirement: str | None, extras: Sequence[str]) -> str:
    """Where the origin is not known, a path that the reader fills in. The bare name on PyPI is a stranger's package."""
    return with_extras(requirement or "./path/to/your/clone", extras)
