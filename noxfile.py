"""`nox -s conformance [-- RUN OPTIONS]` certifies a trainer. `nox -l` lists the other sessions."""

import argparse
import hashlib
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import nox

# What the trainers pin. The package itself has low floors, and its extras hold the versions of all other libraries.
TORCH = "torch==2.13.0"
NEWEST_PYTHON_OF_TORCH = (3, 14)
TORCH_CPU_WHEELS = "https://download.pytorch.org/whl/cpu/torch/"
DIFFUSERS = "diffusers==0.37.0"
# Older ones install and run, and are reported as the cause of what then fails.
OLDEST_THAT_CERTIFY = ("torch==2.9.0", "diffusers==0.37.0")
# The tests install these with --no-deps: verl would bring wandb and much else that no test needs.
LANGUAGE_MODEL_TRAINERS = ("trl==1.20.0", "verl==0.9.1")
DIFFUSION_EXTRAS = ("dance-grpo", "flow-factory", "flow-grpo", "miles-diffusion")
NO_TEST_WAS_SELECTED = 5

ROOT = Path(__file__).parent.resolve()
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")

nox.needs_version = ">=2024.4.15"
nox.options.sessions = ["conformance"]
nox.options.reuse_venv = "yes"


def has_own_environment(session: nox.Session) -> bool:
    return session.venv_backend != "none"


def name_of(requirement: str) -> str:
    return re.split(r"[^\w-]", requirement)[0]


def libraries_of(*extras: str) -> list[str]:
    """What these extras bring, less the trainers themselves."""
    listed = {line for extra in extras for line in PROJECT["optional-dependencies"][extra]}
    return sorted(line for line in listed if name_of(line) not in extras)


def require_a_python_with_torch(session: nox.Session) -> None:
    """pip would find out only after a while, and would not say that Python is the cause."""
    said = session.run_install("python", "-c", "import sys; print(*sys.version_info[:2])", silent=True, log=False)
    version = tuple(map(int, str(said).split()[-2:])) if said else NEWEST_PYTHON_OF_TORCH
    if version > NEWEST_PYTHON_OF_TORCH:
        used, newest = ("{}.{}".format(*numbers) for numbers in (version, NEWEST_PYTHON_OF_TORCH))
        session.error(
            f"{TORCH} does not exist for Python {used}. Use Python {OLDEST_PYTHON} to {newest}, as in "
            f"`nox --force-python {newest} -s {session.name.partition('-')[0]}`"
        )


def share_torch(session: nox.Session) -> None:
    """Installs torch once for several sessions, and puts it on the path of this one. uv has a cache for that."""
    ask = "import sys, sysconfig; print(sys.implementation.cache_tag); print(sysconfig.get_path('purelib'))"
    if not (said := session.run_install("python", "-c", ask, silent=True, log=False)):
        return
    python, packages = str(said).splitlines()[-2:]
    shared = session.cache_dir.resolve() / f"{TORCH.replace('==', '-')}-{python}"
    if not shared.is_dir():
        # The folder gets its name only when it is whole, so that an interrupted install is never taken for one.
        with tempfile.TemporaryDirectory(dir=session.cache_dir) as scratch:
            session.install("--target", f"{scratch}/torch/site-packages", TORCH, silent=False)
            Path(scratch, "torch").rename(shared)
    Path(packages, "shared-torch.pth").write_text(f"{shared}/site-packages\n", encoding="utf-8")


def set_up(
    session: nox.Session, *requirements: str, extra: str = "", pins: tuple[str, ...] = (TORCH, DIFFUSERS)
) -> None:
    """Install this checkout, once for each list of requirements. With --no-venv, install nothing."""
    if not has_own_environment(session):
        session.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        return
    wanted = [*pins, *requirements, "-e", f"{ROOT}[{extra}]" if extra else str(ROOT)]
    digest = hashlib.sha256(repr([wanted, PROJECT]).encode()).hexdigest()
    stamp = Path(session.virtualenv.location, "installed.sha256")
    if stamp.exists() and stamp.read_text() == digest:
        return
    require_a_python_with_torch(session)
    links = "UV_FIND_LINKS" if session.venv_backend == "uv" else "PIP_FIND_LINKS"
    if sys.platform == "linux" and TORCH_CPU_WHEELS not in os.environ.get(links, ""):
        session.warn(
            "PyPI's torch for Linux is a CUDA build, a download of about 3 GB. For the CPU build, start again with "
            f"{links}={TORCH_CPU_WHEELS}"
        )
    # A user needs only the session `conformance`, whose environment should stand by itself.
    if TORCH in pins and session.venv_backend != "uv" and session.name != "conformance":
        share_torch(session)
    session.install(*wanted, silent=False)
    # As a command, so that --no-install skips it with the install.
    write = "import pathlib, sys; pathlib.Path(sys.argv[1]).write_text(sys.argv[2])"
    session.run_install("python", "-c", write, str(stamp), digest, log=False)


def set_up_language_models(session: nox.Session) -> None:
    set_up(session, *libraries_of("trl", "verl", "miles", "slime", *DIFFUSION_EXTRAS), extra="test")
    if has_own_environment(session):
        session.install("--no-deps", *LANGUAGE_MODEL_TRAINERS)


def add_missing_dependencies(session: nox.Session) -> None:
    """In a fork's own environment: add what is absent, and leave every version that it has."""
    names = {name_of(line): line for line in PROJECT["dependencies"]}
    if sys.version_info >= (3, 11):
        del names["tomli"]
    script = (
        "import sys, importlib.metadata as m; print(*(n for n in sys.argv[1:] if not any(m.distributions(name=n))))"
    )
    absent = str(session.run("python", "-c", script, *names, silent=True, log=False, stderr=None) or "").split()
    if absent:
        session.run_install("python", "-m", "pip", "install", *(names[name] for name in absent))


def extra_of_trainer(session: nox.Session) -> str:
    """That of the trainer which the options name, or in whose checkout nox was started."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--source", nargs="?", default="", const="")
    parser.add_argument("--adapter", nargs="?")
    asked = parser.parse_known_args(session.posargs)[0]
    source = Path(session.invoked_from, os.path.expanduser(asked.source))  # noqa: PTH111
    for name, shipped in runpy.run_path(str(ROOT / "fixtures/adapters/__init__.py"))["SHIPPED"].items():
        files = [folder / file for folder in (source, *source.parents) for file in shipped.landmarks]
        if shipped.extra and (asked.adapter == name or any(map(os.path.isfile, files))):
            return str(shipped.extra)
    # Any other folder holds a language job, unless its adapter is named.
    settings = source / "trainconform.toml"
    stored = settings.read_text(encoding="utf-8", errors="replace") if os.path.isfile(settings) else ""  # noqa: PTH113
    has_adapter = asked.adapter or re.search(r"(?m)^adapter *= *[\"'](?!job[\"'])", stored)
    return "trl" if not has_adapter and (asked.source or stored) else ""


@nox.session
def conformance(session: nox.Session) -> None:
    """Certify a trainer: the reference, or the one that the options after -- name."""
    set_up(session, extra=extra_of_trainer(session))
    if not has_own_environment(session):
        add_missing_dependencies(session)
    session.chdir(session.invoked_from)
    session.run("python", "-m", "trainconform", "run", *session.posargs)


def compile_the_package(session: nox.Session) -> None:
    """Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes that a session starts would compile it anew."""
    session.run("python", "-m", "compileall", "-q", "src", "conformance", "fixtures", "reference", "reports", "tests")


def run_tests(session: nox.Session, *files: str) -> None:
    compile_the_package(session)
    arguments = "-n", "2", "--dist", "worksteal", *files, *session.posargs
    statuses = [0]
    if session.posargs:
        # Options after -- may leave one of the two parts without a test, but not both.
        session.run("python", "-m", "pytest", "--collect-only", *files, *session.posargs, silent=True)
        statuses.append(NO_TEST_WAS_SELECTED)
    session.run("python", "-m", "pytest", "-m", "not in_namespaces", *arguments, success_codes=statuses)
    session.run("python", "-m", "tests.namespaces", *arguments, success_codes=statuses)


@nox.session
def tests(session: nox.Session) -> None:
    """The project's own tests."""
    set_up(session, extra="test")
    run_tests(session)


@nox.session
def language_models(session: nox.Session) -> None:
    """The tests that need verl, TRL or the libraries of another trainer, which `tests` skips."""
    set_up_language_models(session)
    files = "tests/test_language_model_adapters.py", "tests/test_megatron.py"
    files += "tests/test_own_sampler.py", "tests/test_accelerate.py"
    files += "tests/test_model_families.py", "tests/test_forks_as_they_are.py"
    files += "tests/test_trl_jobs.py", "tests/test_own_loops.py", "tests/test_comparisons.py", "tests/checkpoints"
    files += ("tests/own_objective/test_language_jobs.py",)
    files += "tests/test_vllm.py", "tests/test_sglang_front.py", "tests/test_ray.py", "tests/test_verl_jobs.py"
    files += (
        "tests/test_verl_omni.py",
        "tests/test_tutorial.py::test_the_trl_tutorial_goes_from_a_failure_to_a_workflow",
    )
    files += ("tests/test_gpu_machines.py::test_verl_beside_flash_attn_is_judged_on_the_cpu",)
    files += ("tests/test_python_launchers.py::test_the_subcommand_is_train_unless_another_is_named",)
    if os.environ.get("TRAINCONFORM_CHECKOUTS"):
        # What these launch is a real trainer. Their other tests run in `tests`.
        files += "tests/test_broken_launches.py", "tests/test_flow_grpo.py", "tests/test_miles_diffusion.py"
        files += "tests/test_real_trainers.py", "tests/test_secrets.py", "tests/test_shrinking.py"
        files += "tests/test_slime_jobs.py", "tests/test_any_objective.py"
        files += "tests/test_guard.py", "tests/own_objective/test_diffusion_launches.py"
    run_tests(session, *files)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and import-linter on the layers."""
    if has_own_environment(session):
        session.install("ruff==0.17.8", "import-linter==2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": str(ROOT / "src")})


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy, on the source."""
    set_up(session, "mypy==2.5.0")
    session.run("mypy")


@nox.session
def audit(session: nox.Session) -> None:
    """Mutants of the reference. After --: `misses TRAINER…`, `false_alarms KIND`, `against KIND`, `architectures`."""
    module, *arguments = session.posargs or ["misses"]
    extras = DIFFUSION_EXTRAS if any(name.endswith("-loop") for name in arguments) else ()
    extras = ("trl", *DIFFUSION_EXTRAS) if module == "against" else extras
    set_up(session, *libraries_of(*(["trl"] if module == "architectures" else extras)))
    session.run("python", "-m", f"benchmarks.audit.{module}", *arguments, env={"OMP_NUM_THREADS": "1"})


@nox.session
@nox.parametrize("python,libraries", [(None, "newest"), (OLDEST_PYTHON, "oldest")], ids=["newest", "oldest"])
def compat(session: nox.Session, libraries: str) -> None:
    """Certify the reference on the newest libraries, and on the oldest that the package claims."""
    if libraries == "newest":
        newest = "torch", "diffusers", "hypothesis", "pytest", "pydantic"
        session.install("--upgrade", *newest, "-e", str(ROOT), silent=False)
        # A new torch brings new collectives, and moves the private names that lockstep stands on.
        session.run("python", "-m", "pytest", "tests/test_lockstep.py")
    else:
        floors = [line.replace(">=", "==") for line in PROJECT["dependencies"] if not line.startswith("torch")]
        set_up(session, pins=(*floors, *OLDEST_THAT_CERTIFY))
    session.run("python", "-m", "trainconform", "run", "--strict", "--out", session.create_tmp())


@nox.session
@nox.parametrize("trainers", ["checkouts", "launches", "installed"], ids=["checkouts", "launches", "installed"])
def benchmarks(session: nox.Session, trainers: str) -> None:
    """Speed and memory, as ratios to one import of torch and the model. Needs $TRAINCONFORM_CHECKOUTS."""
    # An environment each: with transformers beside it diffusers imports more, which would flatter every ratio.
    if trainers == "installed":
        set_up_language_models(session)
    elif trainers == "launches":
        set_up(session, *libraries_of(*DIFFUSION_EXTRAS), extra="test")
    else:
        set_up(session, extra="test")
    compile_the_package(session)
    chosen = {"installed": "language_model", "launches": "launches", "checkouts": "not language_model and not launches"}
    session.run("python", "-m", "pytest", "benchmarks", "-k", chosen[trainers], *session.posargs)


@nox.session
def field(session: nox.Session) -> None:
    """Real public bugs, before and after their fixes. `-- --pypi` leaves out what needs $TRAINCONFORM_CHECKOUTS."""
    set_up(session, *libraries_of("trl", "verl", "miles", "slime", *DIFFUSION_EXTRAS))
    compile_the_package(session)
    session.run("python", "-m", "benchmarks.field", "--folder", str(session.cache_dir / "field"), *session.posargs)
