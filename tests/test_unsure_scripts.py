"""The reader of scripts is right, or says that it is unsure, or names the script's fault. Every script is harmless."""

import re
import shutil
import subprocess

import pytest

from tests.commands import checkout, committed
from trainconform.contract.errors import BrokenLaunch, NotSupported
from trainconform.fixtures.jobs.scripts.command import unresolved
from trainconform.fixtures.jobs.scripts.other_programs import OtherProgram
from trainconform.fixtures.jobs.scripts.reading import NoTrainingCommand, read_launch

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="compares with bash")

FILES = {
    "train.py": "",
    "pkg/__init__.py": "",
    "pkg/main.py": "",
    "pkg/other.py": "",
    "scripts/train_sd3.py": "",
    "scripts/prepare.py": "",
    "scripts/inner.sh": 'T "${N:-1}"\n',
    "scripts/settings.sh": "N=1\n",
    ".env": "# settings\nN=2\n",
    "name": "N\n",
}


@pytest.fixture
def write(tmp_path):
    """Gives a function that writes a script and its files. `T` in a script stands for the training command."""

    def writer(script, command):
        for name, text in (FILES | {"scripts/run.sh": script}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(re.sub(r"\bT ", f"{command} ", text).encode())
        return tmp_path / "scripts/run.sh"

    return writer


@pytest.fixture
def read(write, tmp_path):
    entry_points = str(tmp_path / "train.py"), str(tmp_path / "scripts/train_sd3.py"), "pkg.main"
    return lambda script: read_launch(write(script, "python train.py"), tmp_path, entry_points.__contains__)


@pytest.fixture
def bash(write, tmp_path):
    def run(script):
        command, env = ["bash", write(script, "printf %s@@")], {"PATH": "/usr/bin:/bin"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, input="")
        return done.stdout.split("@@")[:-1]

    return run


# Each sets N to 2, in a way that reading cannot follow.
LOADERS = [
    'export $(grep -v "^#" .env | xargs)',
    'export "$(tail -1 .env)"',
    "export $(echo A=1; tail -1 .env)",
    "declare $(tail -1 .env)",
    'declare "$(cat name)=2"',
    'eval "$(cat .env)"',
    'eval "export $(tail -1 .env)"',
    'eval "A=1; $(tail -1 .env)"',
    "source <(cat .env)",
    'source /dev/stdin <<< "$(cat .env)"',
    'builtin source "$(ls -d .env)"',
    'for file in .e*; do source "$file"; done',
    'for file in $(ls -d .env); do . "./$file"; done',
    'while read -r line; do [[ $line == N* ]] && export "$line"; done < .env',
    'while IFS== read -r key value; do [ "$key" = N ] && printf -v "$key" %s "$value"; done < .env',
    'read "$(cat name)" <<< 2',
    'let "$(cat name)=2"',
    "(( $(cat name) = 2 ))",
    'declare -n R="$(cat name)"; R=2',
    "printf -vN 2",
    "$(sed -n 's/^N/export N/p' .env)",
    "sed -i s/1/2/ scripts/settings.sh; source scripts/settings.sh",
    "cat <<EOF > scripts/settings.sh\nN=2\nEOF\nsource scripts/settings.sh",
    "{ echo N=2; } > scripts/settings.sh; source scripts/settings.sh",
    "if ls >/dev/null; then source <(cat .env); fi",
    "source <(echo 'configure() { N=2; }'); N=1; configure",
]
USES = [
    '{}\nT --steps "${{N:-1}}"',
    '{}\nT --steps "${{N-1}}"',
    '{}\nif [ -z "$N" ]; then N=1; fi; T --steps "$N"',
    'N=1\n{}\nT --steps "$N"',
    'N=1\n{}\nT --steps "$((N + 0))"',
    "set -a\n{}\nbash scripts/inner.sh",
]


@pytest.mark.parametrize("loader", LOADERS)
def test_what_may_have_been_loaded_is_not_taken_for_its_default(loader, read, bash):
    for script in (use.format(loader) for use in USES):
        assert bash(script)[-1] == "2"
        try:
            assert unresolved(read(script).args[-1]), script
        except NotSupported as error:
            assert not isinstance(error, NoTrainingCommand)


@pytest.mark.parametrize("start", ["uv run --env-file .env", "srun --export=ALL,N=2", "BASH_ENV=.env"])
def test_variables_that_a_starter_loads_are_not_taken_for_their_defaults(start, read):
    with pytest.raises(NotSupported, match="not followed"):
        read(f"{start} bash scripts/inner.sh")


def test_a_script_of_the_checkout_is_read_though_it_is_named_as_an_environments(read, tmp_path):
    (tmp_path / "activate").write_text("export N=2\n")
    assert read('source ./activate\nT "${N:-1}"').args == ("2",)


def test_what_is_assigned_after_unseen_code_is_known_again(read):
    command = read('A=1; eval "$(cat .env)"; export N=3; mkdir -p out; T --steps $N --a "$A"')
    assert command.args == ("--steps", "3", "--a", "⟨$A⟩")
    assert command.env == {"N": "3", "*": "⟨any other variable⟩"}


@pytest.mark.parametrize(
    "line", ["source .venv/bin/activate", "source /opt/conda/etc/profile.d/conda.sh", 'eval "$(conda shell.bash hook)"']
)
def test_choosing_a_python_environment_leaves_the_variables_known(line, read):
    assert read(f"set -e; A=1; {line}; conda activate x; T $A ${{N:-1}}").args == ("1", "1")


@pytest.mark.parametrize(
    "script",
    [
        "T {0..10..5}",
        "T x{a..c}",
        "readonly A=1\nA=2\nT $A",
        "declare -r A=1; export A=2; T $A",
        "readonly A=1; unset A; T ${A:-d}",
        "readonly A=1; f() { local A=2; T $A; }; f",
        "declare -xi A=1+1; T $A",
        "declare -xi N=1+1; bash scripts/inner.sh",
        'declare "A[0]=2"; T ${A:-1}',
        'A=1; export "A+=2"; T $A',
        'A=1; unset "$(echo A | cat)"; T ${A:-d}',
        "A=1; ((A <<= 2)); T $A",
        "A=(1); ((A[0] = 2)); T $A",
        "A=1; read 'A[0]' <<< 2; T $A",
        "mapfile -t <<< 2; T ${MAPFILE:-1}",
        "R=A; : ${!R:=2}; T x${A:-1}",
        'mapfile -t "$(cat name)" <<< 2; T x${N:-1}',
        "A=(); : ${A[1]:=2}; T ${A:-1}",
        "N=2; if ls nowhere; then export N; fi; bash scripts/inner.sh",
        "if ls nowhere; then set -a; fi; N=2; bash scripts/inner.sh",
        "export N=(2 3); bash scripts/inner.sh",
        "f() { N=2; }; export -f f; bash -c 'f; T ${N:-1}'",
        "A=1; g() { unset A; }; f() { local A=2; g; T ${A:-d}; }; f",
        "if ls nowhere; then f() { A=2; }; fi; f; T ${A:-1}",
        "cd nowhere || A=2; T ${A:-1}",
        "rm name; [ -f name ] && A=2; T ${A:-1}",
        "trap 'A=2' ERR; A=1; false; T $A",
        'IFS=, read A B <<< "1,2,"; T "$B"',
        'IFS=", "; A=" a , b"; T $A',
        "read A <<< a < name; T $A",
        'T "${U:-{a:1\\}}"',
        "A=x:~/y; T $A",
        "A=(a b); T ${A[-3]:-d}",
        "set -u; T a $EXTRA",
        "T $[1+1]",
        'T $"a"',
        "T ~+/x",
        "A=abc; T x${A: -5}",
        'A=(a b); IFS=,; B=${A[*]}; T "$B"',
        "T ${SHLVL:-none}",
    ],
)
def test_a_construct_that_is_not_followed_gives_no_wrong_value(script, read, bash):
    args = read(script).args
    assert any(map(unresolved, args)) or list(args) == bash(script)


@pytest.mark.parametrize(
    ("script", "line", "cause"),
    [
        ('K=secret\nT "$K', 2, "a syntax error"),
        ("A=1\nif true; then\n  A=2\nT $A\n", 2, "unexpected end of file"),
        ("A=1\nfi\nT $A\n", 2, "`fi'"),
        ("if true; then\nfi\nT a\n", 2, "`fi'"),
        ("(true) secret\nT a\n", 1, "a syntax error"),
        ("A=1\nT \\\n a \\  # why\n b", 3, "a blank after the backslash"),
        ("# a comment\r\nA=1\r\nT \\\r\n  $A\r\n", 2, "CRLF"),
        ("A=1\r\nbash scripts/inner.sh\r\n", 1, "CRLF"),
        ("\ufeffA=1\nT $A\n", 1, "byte order mark"),
        ('set -ex\nsource "$(dirname "$0")/setings.sh"\nT a', 2, "sources scripts/setings.sh"),
        ("set -o errexit\nE=train.py\n. models/gone.sh\npython $E", 3, "sources models/gone.sh"),
        ("python scripts/prepare.py\npython trian.py a", 2, "did you mean train.py"),
        ("cd /only/its/author/has/this; python trian.py a", 1, "did you mean train.py"),
        ("torchrun --nnodes 1 scripts/trian_sd3.py", 1, "did you mean scripts/train_sd3.py"),
        ("accelerate launch script/train_sd3.py", 1, "did you mean scripts/train_sd3.py"),
        ("ray job submit -- python renamed.py", 1, "renamed.py, which this checkout does not have"),
        ("python scripts/renamed.py", 1, "renamed.py, which this checkout does not have"),
        ("bash scripts/iner.sh", 1, "iner.sh, which this checkout does not have"),
        ("python train a", 1, "did you mean train.py"),
        ("python train.pu a", 1, "did you mean train.py"),
        ("pyhton train.py", 1, "did you mean python"),
        ("accelerate lauch train.py", 1, "did you mean accelerate launch"),
        ("set -e\npython scripts/gone.py\nT a", 2, "`set -e` ends the script"),
        ("python -m pkg.mian", 1, "did you mean pkg.main"),
        ("python -m pkgs.main", 1, "did you mean pkg.main"),
        ("torchrun -m pkg.renamed --a 1", 1, "the module pkg.renamed"),
    ],
)
def test_a_broken_script_is_blamed_with_its_line(script, line, cause, read):
    with pytest.raises(BrokenLaunch) as error:
        read(script)
    raised = error.value.raised
    assert raised.line == ("scripts/run.sh", line) and cause in raised.message and "secret" not in raised.message


@pytest.mark.parametrize(
    "script",
    [
        "source gone.sh",
        "set -e; set +e; source gone.sh",
        "set -e; source gone.sh || true",
        "set -e; if ! source gone.sh; then echo none; fi",
        "set -e; if nvidia-smi; then source gone.sh; fi",
        "set -e; source /cluster/settings.sh",
        "set -e; source .secrets",
        "set -e; source ignored.sh",
        "set -e; cp template.sh made.sh; source made.sh",
        "set -e; source submodule/settings.sh",
        "set -e; wget https://example.org/env.sh; source env.sh",
        "set -e; python scripts/prepare.py; source scripts/generated.sh",
        "set -e; cd /only/its/author/has/this; source gone.sh",
        "# only in a comment\r",
        "python scripts/gone.py",
    ],
)
def test_what_may_work_on_the_cluster_is_not_blamed(script, read, tmp_path):
    (tmp_path / "submodule").mkdir()
    (tmp_path / ".gitignore").write_text("ignored.sh\n")
    committed(tmp_path)
    assert read(f"{script}\nT a").args == ("a",)


@pytest.mark.parametrize(
    ("script", "started"),
    [
        ("python scripts/prepare.py", [OtherProgram("scripts/prepare.py", False)]),
        ("cd scripts; torchrun prepare.py", [OtherProgram("scripts/prepare.py", True)]),
        ("ray job submit -- python -m pkg.other", [OtherProgram("pkg.other", True)]),
        ("accelerate launch -m pkg.other", [OtherProgram("pkg.other", True)]),
        ("python -m pip install x; python /opt/Megatron-LM/pretrain.py", []),
        ("git clone URL tools; python tools/train_reward.py", []),
        ("docker run image python scripts/train_reward.py", []),
        ("wget URL\r\npython scripts/prepare.py\r\n", [OtherProgram("scripts/prepare.py", False)]),
        ("if true; then wget URL", []),
    ],
)
def test_a_script_that_starts_no_entry_point_says_what_it_starts(script, started, read):
    with pytest.raises(NoTrainingCommand) as error:
        read(script)
    assert list(error.value.started) == started


def test_a_real_script_whose_trainer_was_removed_is_broken():
    root = checkout("flow_grpo-a482878")
    with pytest.raises(BrokenLaunch, match=r"sft\.sh:1: it starts scripts/train_sd3_rwr\.py"):
        read_launch(root / "scripts/single_node/sft.sh", root, lambda entry: False)
