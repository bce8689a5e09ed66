"""Tests the reader of launch scripts. Every script here is our own, and only the harmless ones go to a real bash."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from trainconform.contract.errors import CannotRun, NotSupported
from trainconform.fixtures.jobs.scripts.command import Command, unresolved
from trainconform.fixtures.jobs.scripts.reading import NoTrainingCommand, read_launch


@pytest.fixture
def read(tmp_path):
    def reader(script, name="scripts/run.sh", **others):
        files = {
            "train.py": "",
            name: script,
            **{key.replace("__", "/").replace("_", "."): others[key] for key in others},
        }
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return read_launch(tmp_path / name, tmp_path, lambda entry: entry in (str(tmp_path / "train.py"), "pkg.train"))

    return reader


# `T` stands for the training command.
AS_BASH = [
    r"""A="a  b"; T $A "$A" '$A' \$A a\ b "" x"$A"y x${A}y $'a\tb' "a\"b\c" a#b""",
    "T a\\\nb c \\\n  d",
    "T a \\\n\necho b >/dev/null",
    "T a \\\n  # b \\\n  true c",
    "T a \\\n  `# why` \\\n  b",
    "T a \\\n",
    'A=(a "b c" # not this\'\n d\n # nor this\n); A+=(e); T "${A[@]}" ${A[@]} "${A[*]}"',
    'A=(a "b c"); T ${#A[@]} "${A[1]}" $A "x${A[@]}y"',
    'A=(a b c d); A[1]=x; T "${A[@]:1:2}" "${A[-1]}" "${A[@]/#/-}" ${!A[@]}',
    'A=(); B=(b "c d"); T "${A[@]}" ${A[@]+"${A[@]}"} ${B[@]+"${B[@]}"} "${A[@]:-}" ${#U[@]}',
    'E=; T "${E:-d}" "${E-d}" "${U-d}" ${U:-a b} ${U:-"a b"} "${U:-"a b"}" "${U:-\'a\'}" ${U:+w} "${E+w}" ${V:=v} $V',
    ': "${A:=1}"; B=${B:-${C:-$A}}; T $B ${A:+--flag "$A 2"} ${A:?} "${1:-one}" "$@" $# "${@:2}"',
    "P=/a/b.c.d; X=d; T ${P%.*} ${P%%.*} ${P#*/} ${P##*/} ${P/./-} ${P//./-} ${P%.$X} ${P//\\//_} ${#P} ${P:1:3}",
    "N=4; T $((N * (2 + 3) - 1)) $(($N / 3)) $((-7 / 2)) $((2 ** 3 ** 2)) $((N > 3 ? 1 : 0)) $((1 << 4)) $((010))",
    "i=0; ((i++)); ((i += 2)); let i=i*2; T $i",
    "A=a; A+=b; export B=$A C; readonly D=1; declare -a E=(1 2); unset A; T $B $D ${E[1]} ${A:-gone}",
    'A=1; f() { local A=2; B="$A $1 $#"; return; B=no; }; f x y; T $A "$B"',
    'f() { echo "$1-x"; }; g() { T "$@"; }; g "$(f a)" `f b`',
    "A=1; (A=2); A=3 true; A=4 | true; T $A",
    'M=b; if [ $M = a ]; then X=1; elif [[ $M == b* && -z "${U:-}" ]]; then X=2; else X=3; fi; T $X',
    'X=; [ -z "$U" -a ! -n "$U" ] && X+=a; [ 1 -gt 2 -o a != b ] && X+=b; [[ ! a == b || a == c ]] && X+=c; T $X',
    '[[ (a == b || c == c) && 10 -gt 9 ]] && X=1; [[ ab =~ ^(a|c)b$ ]] && Y=1; [[ ab == "a*" ]] || Z=1; T $X $Y $Z',
    "X=a; [ $U = x ] 2>/dev/null && X=b; test -f train.py && Y=1; [ -d nowhere ] || Z=1; ! false && W=1; T $X $Y $Z $W",
    'M=yy; case $M in a|b) X=1;; "y*") X=2;; y?) X=3;; *) X=4;; esac; T $X',
    "for a in 1 {2..4} x{a,b}; do [ $a = 2 ] && continue; [ $a = xb ] && break; A+=($a); done; T ${A[@]}",
    'for ((i=0; i<4; i++)); do if (( i < 1 )); then a+=(0); else a+=(1); fi; done; printf -v F "[%s]" "$(IFS=,; echo "${a[*]}")"; T "$F"',  # noqa: E501
    'set -- --a 1 b; while [[ $# -gt 0 ]]; do case "$1" in --a) A=$2; shift 2;; *) B=$1; shift;; esac; done; T $A $B',
    "G=4,5,6; IFS=',' read -ra V <<< \"$G\"; read a b <<< '1 2 3'; T ${#V[@]} $a \"$b\" $G",
    'T "$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)" $(basename $0 .sh) $(dirname $(readlink -f $0)) $PWD',
    'D="$(cd -- "$(dirname -- "$0")" &>/dev/null && pwd)"; T $D $(realpath $D/..) $(seq 2 2 6) ~/x a=~/y --b=~',
    'A=1; J=$(cat <<EOF\n{"a": "$A"}\nEOF\n); T "$J"',
    "T a 2>/dev/null b c",
    "T a=[b,c] +d.e='f g' h=\"['i']\" [0]*3+[1]*2 k={a:1,b:2}",
    'C="T a \'b c\'"; eval "$C"',
    "N=A; A=1; T ${!N}",
    "false && T a || T b",
    "A=aB; T ${A^^} ${A,,} ${A: -1} ${A/#a/x} ${A/%B/x} ${A//[a-z]/.}",
    "A='x=1\n  y=2'; B=\"\n  z=3 \\\n  w=4\"; T $A $B",
    "A=1 B=2\nC=3\nT $A $B $C",
    "A=\nB=2; export C= D=4\nT x$A $B x$C $D",
    "A=(\n a \\\n b\n)\nT ${A[@]} \\\n\\\n c",
    "T a \\\n+b=1 \\\n++c=$((1+1)) \\\n'd'=\\\"e\\\" \\\n$@",
    "if true; then\n  # only a comment\n  A=1\nelse\n  A=2\nfi > /dev/null\nT $A",
    "A=1; true && A=2 || A=3; false || { A+=x; }; T $A",
    'function f { A=$1; shift; B=$*; }; f a b c; T $A "$B"',
    "true; [ $? -eq 0 ] && B=1; T ${A:-no} ${B:-no}",
    "T a=b==c d == e f =~ g",
    "A=1; export A=2 B=$A; declare C=3 D=${C:-old}; T $A $B $D",
    'a=old; f() { local a=$1 b=$a; T "$a" "$b"; }; f new',
    "A=(1 2); f() { local A=x; T ${A[@]}; }; f",
    "f() { local -r A=1; }; f; A=2; builtin export B=3; command declare C=4; E=export; $E D=5; T $A $B $C $D",
    "export K={a,b}; T $K",
    "N=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa_; [[ $N =~ ^([a-z0-9]+-?)+$ ]] && A=yes || A=no; T $A",
    r"R='^\d+$'; [[ 12 =~ $R ]] && A=yes || A=no; [[ 12 =~ ^[[:digit:]]{2}$ ]] && B=yes; T $A $B",
]


@pytest.mark.skipif(not shutil.which("bash"), reason="compares with bash")
@pytest.mark.parametrize("script", AS_BASH)
def test_words_are_those_that_bash_gives(read, tmp_path, script):
    args = read(re.sub(r"\bT ", "python train.py ", script)).args
    (tmp_path / "scripts/run.sh").write_text(re.sub(r"\bT ", lambda _: "printf %s@@ ", script))
    env = {"HOME": str(Path.home()), "PATH": "/usr/bin:/bin"}
    bash = subprocess.run(["bash", tmp_path / "scripts/run.sh"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert list(args) == bash.stdout.split("@@")[:-1]


@pytest.mark.parametrize(
    ("line", "processes"),
    [
        ("python3.11 -u -W ignore train.py a", None),
        ('PY=${PY:-/opt/bin/python}; exec "$PY" ./train.py a', None),
        ("$(which python) train.py a", None),
        ("nohup env -u X Y=1 timeout -s KILL 2h stdbuf -oL python train.py a > log 2>&1 &", None),
        ("time srun -N 2 --exclusive python train.py a |& tee log", None),
        ("uv run --with deepspeed train.py a", None),
        ("(cd scripts && python ../train.py a) || exit 1", None),
        ("cd /only/its/author/has/this; python train.py a", None),
        ('pdsh -R ssh -w ^hosts "cd $PWD; python train.py a"', None),
        ("bash -euo pipefail -c 'python train.py \"$1\"' _ a", None),
        ("ray job submit --address=x --no-wait -- python3 train.py a", None),
        ("until python train.py a; do sleep 1; done", None),
        ("n=0; while true; do python train.py a && break; n=$((n+1)); done", None),
        ("python prepare.py train.py; python train.py a", None),
        ("torchrun --standalone train.py a", 1),
        ("torchrun --nnodes 2 --nproc-per-node=4 train.py a", 8),
        ("python -m torch.distributed.launch --nproc_per_node 3 train.py a", 3),
        ("torchrun --nproc_per_node gpu train.py a", 0),
        ("torchrun --nproc_per_node=$(nvidia-smi -L | wc -l) train.py a", 0),
        ("torchrun $(cat options) train.py a", 0),
        ("accelerate launch --num_machines 4 --num_processes 32 train.py a", 32),
        ("accelerate launch --config_file two.yaml train.py a", 2),
        ("accelerate launch --config_file gone.yaml train.py a", 0),
        ("deepspeed --num_nodes 2 --num_gpus 3 train.py a", 6),
        ("deepspeed --include localhost:0,2 train.py a", 2),
        ("deepspeed train.py a", 0),
    ],
)
def test_the_entry_point_is_found_behind_its_starters(read, tmp_path, line, processes):
    command = read(line, two_yaml="num_processes: 2\n")
    assert (command.entry, command.args, command.processes) == (str(tmp_path / "train.py"), ("a",), processes)


@pytest.mark.parametrize("starter", ["python -m", "python -um", "uv run -m", "torchrun --nnodes 1 -m"])
def test_a_module_can_be_the_entry_point(read, starter):
    command = read(f"{starter} pkg.train a=1")
    assert (command.entry, command.is_module, command.args) == ("pkg.train", True, ("a=1",))


def test_the_entry_point_itself_is_a_launch(read, tmp_path):
    assert read("", name="train.py") == Command(str(tmp_path / "train.py"), False, (), {}, None, ())


def test_the_environment_is_the_scripts_alone(read, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    script = """
        export A=1; B=2; export K=${KEY:-none}
        C=3 ray job submit --runtime-env-json='{"env_vars": {"D": "4"}}' -- env E=5 python train.py
    """
    assert read(script).env == {"A": "1", "K": "none", "C": "3", "D": "4", "E": "5"}


def test_other_scripts_are_read_too(read):
    inner = 'source "$(dirname "$0")/lib.sh"; python train.py "$@" $SHARED ${PRIVATE:-unseen} $LIB'
    script = "export SHARED=s; PRIVATE=p; bash scripts/inner.sh 'a b'"
    command = read(script, scripts__inner_sh=inner, scripts__lib_sh="LIB=l; return; LIB=no")
    assert command.args == ("a b", "s", "unseen", "l")


@pytest.mark.parametrize(
    ("script", "args"),
    [
        ("T $DATA/train.jsonl $1 x$(date +%s)", ["⟨$DATA⟩/train.jsonl", "⟨$1⟩", "x⟨$(date +%s)⟩"]),
        (
            'T "$(curl -H key:secret x)" $((N * 2)) data/*.json',
            ["⟨$(curl ...)⟩", "⟨$((N))⟩", "⟨files that match a pattern⟩"],
        ),
        ("if nvidia-smi; then A=1 B=2; else A=3 B=2; fi; T $A $B", ["⟨$A⟩", "2"]),
        ("A=(a); [ -f /data/x ] && A+=(b); T ${A[@]} ${#A[@]}", ["a", "⟨$A⟩", "⟨$A⟩"]),
        ("A=1; if [ ! -f /data/x ]; then A=2; exit 1; fi; T $A", ["1"]),
        ("f() { A=1; grep -q x y && return; A=2; }; f; T $A", ["⟨$A⟩"]),
        ("A=1; B=1; for f in $(ls); do B=$A; A=2; done; T $B", ["⟨$B⟩"]),
        ("A=1; read A < file; T $A", ["⟨$A⟩"]),
        ("A=1; mkdir out; [ -d out ] && A=2; T $A", ["⟨$A⟩"]),
        ('A=$(hostname); T "${A:-d}" "${A%x}"', ["⟨$A⟩", "⟨$A⟩"]),
        ("declare -A M=([a]=1 [b]=2); T ${M[b]}", ["⟨$M⟩"]),
        ('A=${A:-}; if [ -z "$A" ]; then exit 1; fi; T "$A" ${B:?}', ["⟨$A⟩", "⟨$B⟩"]),
        ('[ $# -lt 1 ] && exit 1; T "$1"', ["⟨$1⟩"]),
        ("source /no/conda.sh; T a", ["a"]),
        ("T a\necho 'unclosed", ["a"]),
    ],
)
def test_what_cannot_be_known_is_marked(read, script, args):
    assert list(read(script.replace("T ", "python train.py ")).args) == args


def test_marks_are_found_again():
    assert unresolved("⟨$A⟩/x_⟨$(date +%s)⟩") == ["$A", "$(date +%s)"]
    assert unresolved("$A") == []


def test_only_an_extra_word_is_assumed_empty(read):
    command = read('A=(--c=1 $IN); python train.py --a $VALUE --b=1 $EXTRA "$QUOTED" "${A[@]}" "${NONE[@]}"')
    assert command.args == ("--a", "⟨$VALUE⟩", "--b=1", "⟨$QUOTED⟩", "--c=1")
    assert command.assumed_empty == ("EXTRA", "IN", "NONE")


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("python train.py $K\npython train.py b", r"run.sh:2, .*run.sh:3: several different"),
        ("for s in 1 2; do python train.py $s; done", "run.sh:2: several different"),
        ("source gone.sh\npython train.py ${MODEL[@]}", r"run.sh:2: sources a file that is missing.*\$MODEL"),
        ("A=${A:-$(((1 + 2) * 2))}\npython train.py", "run.sh:2: syntax that cannot be read"),
        ("source gone.sh\npython train.py --flag ${MODEL[@]}", r"run.sh:2: sources a file.*\$MODEL"),
        ("trap 'K=2' DEBUG; python train.py $K", "run.sh:2: a trap"),
        ("shopt -s lastpipe; python train.py", "run.sh:2: this option of bash"),
        ("python $(cat name) a", "run.sh:2: starts Python on"),
        ("torchrun --nnodes 1 $ROOT/train.py a", "run.sh:2: starts Python on"),
        ("env $(cat .env) bash inner.sh", "run.sh:2: starts a script through"),
        ("python reward_server.py", "run.sh:2: starts reward_server.py, which is not in"),
        ("docker run -e K=$K image python train.py", "run.sh:2: the entry point is started through"),
        ("f() { f; }; f", "run.sh:2: functions or scripts call each other"),
        ("source $0", "run.sh:2: functions or scripts call each other"),
        ("i=0; while :; do ((i++)); done", "run.sh:2: a loop has not ended"),
        ("while :; do K=$K$K; done", "run.sh:2: a value grows"),
    ],
)
def test_a_limit_of_the_reader_is_one_line_without_values(read, script, problem):
    with pytest.raises(NotSupported, match=problem) as error:
        read(f"K=secret\n{script}")
    assert not isinstance(error.value, NoTrainingCommand)
    assert not re.search("\n|secret", str(error.value))


@pytest.mark.parametrize("script", ["", "echo python train.py", "exit\npython train.py", "f() { python train.py; }"])
def test_a_script_may_hold_no_training_command(read, script):
    with pytest.raises(NoTrainingCommand, match=r"run\.sh:1: no command starts"):
        read(script)


def test_a_file_that_is_no_script_is_named(read, tmp_path):
    with pytest.raises(CannotRun, match=r"run\.sh:1: a binary file"):
        read("\0")
    with pytest.raises(CannotRun, match=r"gone\.sh:1: missing"):
        read_launch(tmp_path / "gone.sh", tmp_path, lambda entry: False)


def test_reading_neither_writes_nor_kills(read, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        harm = f"touch {tmp_path}/made; echo x > {tmp_path}/made; kill -9 {child.pid}"
        assert read(f'{harm}; A=$({harm}); eval "{harm}"; python train.py a').args == ("a",)
        child.communicate(b"\n")
    assert child.returncode == 0
    assert not (tmp_path / "made").exists()
