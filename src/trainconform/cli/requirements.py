"""Builds the pip requirements of a generated CI job, so that it judges with the same libraries as this machine.

Another release of torch or of the trainer can change a result. Without fixed versions, CI could fail a pull request
that passes locally.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from trainconform.fixtures import adapters
from trainconform.fixtures.hosting.installed import git_origin, installed_distribution

# Maps a pip extra of trainconform to its library, besides transformers and peft, whose version can change a verdict.
_JUDGED_WITH = {"miles": "megatron-core", "slime": "megatron-core", "trl": "trl", "verl": "verl"}


def extras_for(adapter_files: Iterable[Path]) -> list[str]:
    """Returns trainconform's extras for the shipped adapters that an adapter is, or is built on."""
    folder = Path(adapters.__file__).resolve().parent
    modules = {Path(file.relative_to(folder).parts[0]).stem for file in adapter_files if file.is_relative_to(folder)}
    used = (adapter for adapter in adapters.SHIPPED.values() if adapter.target.partition(":")[0] in modules)
    return [adapter.extra for adapter in used if adapter.extra]


def origin() -> str | None:
    """Returns a requirement for the commit that this installation came from, if that is a public one."""
    url = git_origin()
    return url and f"trainconform @ {url}"


def with_extras(requirement: str, extras: Sequence[str]) -> str:
    """Adds extras to a requirement in any of pip's three forms: named, a bare URL, or a path."""
    if not extras:
        return requirement
    with suppress(InvalidRequirement):
        named = Requirement(requirement)
        named.extras |= set(extras)
        return str(named)
    if "://" in requirement:
        return f"trainconform[{','.join(extras)}] @ {requirement}"
    path, written_extras = requirement, ""
    if requirement.endswith("]"):
        path, _, written_extras = requirement.removesuffix("]").rpartition("[")
    all_extras = {*written_extras.split(","), *extras} - {""}
    return f"{path}[{','.join(sorted(all_extras))}]"


def versions_here(extras: Sequence[str]) -> dict[str, Version]:
    """Returns the installed versions of the libraries on which a verdict depends."""
    names = ["torch", "diffusers", *(["transformers", "peft"] if extras else [])]
    names += [_JUDGED_WITH[extra] for extra in extras if extra in _JUDGED_WITH]
    return {name: Version(distribution.version) for name in names if (distribution := installed_distribution(name))}


def pin(name: str, version: Version) -> str:
    """Returns a requirement for this version, or for the nearest that a package index can supply.

    An index has neither local builds such as +cpu nor development versions. For a pre-release the requirement is an
    upper bound, since the release that it leads to may not be out yet.
    """
    return f"{name}<={version.base_version}" if version.is_prerelease else f"{name}=={version.public}"


def for_advice(requirement: str | None, extras: Sequence[str]) -> str:
    """Returns a requirement to print. If the origin is unknown it is a placeholder, as the PyPI name is not ours."""
    return with_extras(requirement or "./path/to/your/clone", extras)
