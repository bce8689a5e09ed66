"""`nox -s conformance [-- RUN OPTIONS]` certifies a trainer. `nox -l` lists the other sessions."""

import hashlib
import os
import re
import sys
from pathlib import Path

import nox

# What the trainers pin. The package itself has low floors.
TORCH = "torch==2.13.0"
DIFFUSERS = "diffusers==0.37.0"
# Older ones install and run, and are reported as the cause of what then fails.
OLDEST_THAT_CERTIFY = ("torch==2.9.0", "diffusers==0.37.0")
# What verl and TRL import. The two themselves are installed with --no-deps: verl alone would bring Ray and wandb.
LANGUAGE_MODEL_PINS = (
    "accelerate==1.16.0",
    "cloudpickle==3.1.3",
    "codetiming==1.4.0",
    "datasets==5.2.0",
    "huggingface_hub==1.33.0",
    "hydra-core==1.3.8",
    "msgpack==1.2.4",
    "omegaconf==2.3.1",
    "peft==0.22.0",
    "tensordict==0.10.0",
    "torchdata==0.11.0",
    "transformers==5.10.4",
)
LANGUAGE_MODEL_TRAINERS = ("trl==1.20.0", "verl==0.9.1")

ROOT = Path(__file__).parent.resolve()
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")

nox.needs_version = ">=2024.4.15"
nox.options.sessions = ["conformance"]
nox.options.reuse_venv = "yes"


def has_own_environment(session: nox.Session) -> bool:
    return session.venv_backend != "none"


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
    is_current = stamp.exists() and stamp.read_text() == digest
    if not is_current and session.run_install("python", "-m", "pip", "install", *wanted, silent=True) is not None:
        stamp.write_text(digest)


def set_up_language_models(session: nox.Session) -> None:
    set_up(session, *LANGUAGE_MODEL_PINS, extra="test")
    if has_own_environment(session):
        session.install("--no-deps", *LANGUAGE_MODEL_TRAINERS)


def add_missing_dependencies(session: nox.Session) -> None:
    """In a fork's own environment: add what is absent, and leave every version that it has."""
    names = {re.split(r"[^\w-]", line)[0]: line for line in PROJECT["dependencies"]}
    if sys.version_info >= (3, 11):
        del names["tomli"]
    script = (
        "import sys, importlib.metadata as m; print(*(n for n in sys.argv[1:] if not any(m.distributions(name=n))))"
    )
    absent = str(session.run("python", "-c", script, *names, silent=True, log=False, stderr=None) or "").split()
    if absent:
        session.run_install("python", "-m", "pip", "install", *(names[name] for name in absent))


@nox.session
def conformance(session: nox.Session) -> None:
    """Certify a trainer: the reference, or the one that the options after -- name."""
    set_up(session)
    if not has_own_environment(session):
        add_missing_dependencies(session)
    session.chdir(session.invoked_from)
    session.run("python", "-m", "trainconform", "run", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """The project's own tests."""
    set_up(session, extra="test")
    session.run("python", "-m", "pytest", "-n", "2", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on all code."""
    if has_own_environment(session):
        session.install("ruff==0.17.8")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy, on the source."""
    set_up(session, "mypy==2.5.0")
    session.run("mypy")


@nox.session
def audit(session: nox.Session) -> None:
    """Mutants of the reference trainer. After --: `misses TRAINER…`, or `false_alarms numeric|tokens|real`."""
    set_up(session)
    module, *arguments = session.posargs or ["misses"]
    session.run("python", "-m", f"benchmarks.audit.{module}", *arguments, env={"OMP_NUM_THREADS": "1"})


@nox.session
@nox.parametrize("python,libraries", [(None, "newest"), (OLDEST_PYTHON, "oldest")], ids=["newest", "oldest"])
def compat(session: nox.Session, libraries: str) -> None:
    """Certify the reference on the newest libraries, and on the oldest that the package claims."""
    if libraries == "newest":
        session.install(TORCH)
        session.install("--upgrade", "diffusers", "hypothesis", "pytest", "pytest-xdist", "pydantic", "-e", str(ROOT))
    else:
        floors = [line.replace(">=", "==") for line in PROJECT["dependencies"] if not line.startswith("torch")]
        set_up(session, pins=(*floors, *OLDEST_THAT_CERTIFY))
    session.run("python", "-m", "trainconform", "run", "--strict", "--out", session.create_tmp())


@nox.session
@nox.parametrize("trainers", ["checkouts", "installed"], ids=["checkouts", "installed"])
def benchmarks(session: nox.Session, trainers: str) -> None:
    """Speed and memory, as ratios to one import of torch and the model. Needs $TRAINCONFORM_CHECKOUTS."""
    # Two environments: with transformers beside it diffusers imports more, which would flatter every ratio.
    if trainers == "installed":
        set_up_language_models(session)
    else:
        set_up(session, extra="test")
    chosen = "language_model" if trainers == "installed" else "not language_model"
    session.run("python", "-m", "pytest", "benchmarks", "-k", chosen, *session.posargs)


@nox.session
def field(session: nox.Session) -> None:
    """Real public bugs, before and after their fixes. `-- --pypi` leaves out what needs $TRAINCONFORM_CHECKOUTS."""
    set_up(session, *LANGUAGE_MODEL_PINS)
    session.run("python", "-m", "benchmarks.field", "--folder", str(session.cache_dir / "field"), *session.posargs)
