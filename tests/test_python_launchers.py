"""A Python launcher runs, and nothing that it tries to do to its machine happens."""

import os
import socket
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.commands import checkout
from trainconform.contract.errors import BrokenLaunch, CannotRun, NotSupported
from trainconform.contract.launcher import Launcher
from trainconform.fixtures.jobs import finding
from trainconform.fixtures.jobs.scripts.command import unresolved
from trainconform.fixtures.jobs.scripts.reading import NoTrainingCommand, read_launch

START = """\
import argparse, asyncio, datetime, glob, json, os, pathlib, random, re, shutil, socket, subprocess, sys, time
def train(*words, **options): subprocess.run([sys.executable, "train.py", *map(str, words)], check=True, **options)
def output(line): return subprocess.check_output(line, shell=True, text=True)
"""
FIRST_LINE = START.count("\n") + 1


@pytest.fixture
def root(tmp_path):
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork/train.py").touch()
    return tmp_path / "fork"


@pytest.fixture
def read(root):
    def reader(body, *args):
        (root / "go.py").write_text(START + dedent(body))
        return read_launch(root / "go.py", root, str(root / "train.py").__eq__, args=args)

    return reader


def test_a_launcher_neither_writes_nor_removes_outside_scratch(read, root, tmp_path):
    for kept in (tmp_path / "kept", root / "kept"):
        kept.write_text("old")
    before = sorted(tmp_path.rglob("*"))
    launcher = f"""
        for folder in ("{tmp_path}", "{root}", "."):
            os.makedirs(folder + "/new/deep")
            pathlib.Path(folder, "new/deep/made").write_text("x")
            with open(folder + "/kept", "a") as file:
                file.write("er")
            text = open(folder + "/kept").read()
            os.remove(folder + "/kept")
            os.system(f"touch {{folder}}/touched")
        shutil.rmtree("{tmp_path}")
        train(text)
    """
    # The last two folders are the same one to the launcher.
    assert read(launcher).args == ("olderer",)
    with pytest.raises(NotSupported, match=r"was stopped, because it writes to .*go\.py:4"):
        read(f"os.rename('{tmp_path}/kept', '{tmp_path}/moved')")
    assert set(tmp_path.rglob("*")) == {*before, root / "go.py"}
    assert (tmp_path / "kept").read_text() == (root / "kept").read_text() == "old"


@pytest.mark.parametrize(
    "call",
    [
        "socket.create_connection(('127.0.0.1', {port}))",
        "import urllib.request; urllib.request.urlopen('http://127.0.0.1:{port}', timeout=1)",
    ],
)
def test_a_launcher_reaches_no_server(call, read):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(NotSupported, match=r"was stopped, because it connects to a server.*go\.py:4"):
            read(call.format(port=server.getsockname()[1]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "call",
    [
        "import ctypes; ctypes.CDLL(None).system(b'touch {made}')",
        "os.fork() or os.system('touch {made}')",
        "import multiprocessing.util as util; util.spawnv_passfds(b'/usr/bin/touch', ['touch', '{made}'], [])",
        "import posix; posix.system('touch {made}')",
    ],
)
def test_a_start_that_cannot_be_recorded_is_refused(call, read, tmp_path):
    with pytest.raises(NotSupported, match="was stopped"):
        read(call.format(made=tmp_path / "made"))
    assert not (tmp_path / "made").exists()


@pytest.mark.in_namespaces
def test_a_launcher_signals_no_process(read, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()", tmp_path], stdin=subprocess.PIPE) as bystander:
        launcher = f"""
            subprocess.run(["pkill", "-9", "-f", "{tmp_path}"], check=True)
            os.system("kill -9 {bystander.pid}")
            os.kill({bystander.pid}, 9)
            # In a PID namespace of its own, the launcher can see no other process than itself.
            import psutil; psutil.Process().kill()
            train("a")
        """
        assert read(launcher).args == ("a",)
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@pytest.mark.parametrize(
    "call",
    [
        "os.system('python train.py a')",
        "os.popen('python train.py a').read()",
        "subprocess.check_call('python train.py a', shell=True)",
        "subprocess.run(['bash'], input='python train.py a', text=True)",
        "subprocess.run(['/bin/bash', '-euo', 'pipefail'], input=b'python train.py a')",
        "subprocess.run(['/usr/bin/env', 'bash'], input=bytearray(b'python train.py a'))",
        "subprocess.run('bash', shell=True, input=b'python train.py a')",
        "subprocess.run(['cat'], input=b'python train.py b'); train('a')",
        "subprocess.run(['bash', '-c', 'cat'], input=b'python train.py b'); train('a')",
        "with subprocess.Popen('sh', stdin=subprocess.PIPE, text=True) as p: print('python train.py a', file=p.stdin)",
        "sh = subprocess.Popen('sh', stdin=subprocess.PIPE); sh.stdin.write(b'python train.py a\\nexit\\n'); sh.poll()",
        "for line in subprocess.Popen(['python', pathlib.Path('train.py'), 'a'], stdout=subprocess.PIPE).stdout: pass",
        "os.execlp('python', 'python', 'train.py', 'a'); train('b')",
        "os.spawnlp(os.P_WAIT, 'python', 'python', 'train.py', 'a')",
        "os.waitpid(os.posix_spawnp('python', ['python', 'train.py', 'a'], os.environ), 0)",
        "async def go(): await (await asyncio.create_subprocess_shell('python train.py a')).wait()\nasyncio.run(go())",
        "import threading; threading.Timer(0.1, train, 'a').start()",
        "time.sleep(3600); train('a')",
        "while True: train('a'); time.sleep(60)",
    ],
)
def test_each_way_to_start_a_program_is_recorded(call, read):
    assert read(call).args == ("a",)


def test_a_shell_that_is_polled_between_two_lines_is_one_shell(read):
    launcher = """
        with subprocess.Popen("bash", stdin=subprocess.PIPE, text=True) as shell:
            print("export BETA=0.04", file=shell.stdin)
            shell.poll()
            print("python train.py ${BETA:-0}", file=shell.stdin)
    """
    assert read(launcher).args == ("0.04",)


def test_a_shell_runs_its_input_with_the_variables_that_it_was_started_with(read):
    launcher = """
        async def go():
            os.environ["RATE"] = "1"
            shell = await asyncio.create_subprocess_exec("bash", stdin=subprocess.PIPE)
            os.environ["RATE"] = "2"
            shell.stdin.write(b"python train.py $RATE")
            await shell.stdin.drain()
            shell.stdin.close()
            await shell.wait()
        asyncio.run(go())
    """
    assert read(launcher).args == ("1",)


def test_a_command_keeps_its_variables_and_its_folder_and_gets_none_of_ours(read, root, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    (root / "sub").mkdir()
    command = read("""
        os.environ["A"] = os.getenv("KEY", "none")
        words = f"python ../train.py $PWD {os.getcwd()}/x {pathlib.Path.home()}"
        subprocess.run(words, shell=True, cwd="sub", env={**os.environ, "B": "2"})
    """)
    assert command.args == (f"{root}/sub", f"{root}/x", os.path.expanduser("~"))  # noqa: PTH111
    assert command.env == {"A": "none", "B": "2"}


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("def twice(f): return lambda: 2 * f()\n@twice\ndef size(): return 4\ntrain(size())", "8"),
        ("class A:\n  def __setattr__(s, k, v): s.__dict__[k] = 2 * v\na = A(); a.n = 4; train(a.n)", "8"),
        ("n = 4\ndef grow():\n  global n\n  n = 8\ngrow(); train(n)", "8"),
        ("sizes = [4]; same = sizes; same += [8]; train(sizes[-1])", "8"),
        ("train(len(range(20_000)))", "20000"),
        ("train(os.path.exists('train.py'))", "True"),
        ("n = int(output('nproc')); train(8)", "8"),
        ("if not os.path.exists('/cluster/data'): sys.exit(1)\ntrain(8)", "8"),
        ("for _ in range(99):\n  if 'ready' in output('ray status'): break\n  time.sleep(5)\ntrain(8)", "8"),
    ],
)
def test_values_are_those_that_python_gives(body, value, read):
    assert read(body).args == (value,)


@pytest.mark.parametrize(
    "value",
    [
        "output('hostname').strip()",
        "output('hostname') or 'head'",
        "2 * int(output('nproc'))",
        "1 if int(output('nproc')) == 8 else 2",
        "1 if int(output('free')) > 80_000 else 2",
        "1 if 'h100' in subprocess.check_output('nvidia-smi').decode().lower() else 2",
        "1 if output('hostname').split()[0] == 'head' else 2",
        "len(output('nvidia-smi -L').splitlines())",
        "1 if os.system('nvidia-smi') else 2",
        "1 if subprocess.run('nvidia-smi').returncode else 2",
        "1 if pathlib.Path('/cluster/checkpoint').exists() else 2",
        "len(glob.glob('/cluster/*.parquet'))",
        "os.environ['DATA']",
        "os.cpu_count()",
        "int(time.time())",
        "datetime.datetime.now().strftime('%Y')",
        "datetime.date.today()",
        "random.random()",
        "open('made.yaml', 'w').name",
        "open(pathlib.Path(__file__).with_name('made.yaml'), 'w') and 'made.yaml'",
    ],
)
def test_what_comes_from_the_machine_is_not_taken_for_certain(value, read):
    command = read(f"os.environ['V'] = value = str({value}); train('--a', value, '--b', 1)")
    assert [bool(unresolved(word)) for word in command.args] == [False, True, False, False]
    assert unresolved(command.env["V"])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("train(*['--fp8'] * ('H100' in output('nvidia-smi --key secret')))", "which options the launcher passes"),
        ("train(1 if re.search('V(12)', output('nvcc --key secret')) else 2)", "go.py:4: it parses the output of nvcc"),
        ("text = output('cat x'); train(text.split(',')[1] if text else 1)", "depends on the output of cat"),
        ("assert int(output('nproc')) == 4; train()", "for want of the output of nproc.*go.py:4"),
        ("assert os.getenv('DATA'); train()", "its default options and no variables.*go.py:4"),
        ("import ray; ray.init(); train()", "go.py:4: it connects to a ray cluster"),
        ("open('/cluster/NVIDIA.json'); train()", "needs a file that is not here.*/cluster/NVIDIA.json"),
        ("while True: time.sleep(1)", "go.py:4: a loop has not ended"),
        ("while True: pass", "go.py:4: the launcher has not ended after 20 seconds"),
        ("os._exit(1)", "crashed or hung"),
        ("train(1); train(2)", "several different training commands"),
    ],
)
def test_what_cannot_be_told_here_is_not_blamed_and_names_the_cure(body, problem, read):
    with pytest.raises(NotSupported, match=f"{problem}.*--launch 'train.py ARGS'") as error:
        read(body)
    assert not isinstance(error.value, NoTrainingCommand) and "secret" not in str(error.value)


def test_a_variable_that_the_launcher_insists_on_is_unknown(read):
    command = read("assert (head := os.getenv('HEAD')), 'HEAD is not set'; train(head, 1)")
    assert [bool(unresolved(word)) for word in command.args] == [True, False]


def test_a_missing_library_is_not_blamed(read):
    with pytest.raises(CannotRun, match=r"go\.py:4.*install no_such_library") as error:
        read("import no_such_library")
    assert type(error.value) is CannotRun and "stand-in" not in str(error.value)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("train(", "SyntaxError"),
        ("train(1 // 0)", "ZeroDivisionError"),
        ("raise ValueError('the sizes do not divide')", "ValueError"),
        ("output('nproc'); trian()", "NameError"),
        ("os.system('python trian.py')", "ScriptError"),
    ],
)
def test_a_broken_launcher_is_blamed_with_its_line(body, kind, read):
    with pytest.raises(BrokenLaunch) as error:
        read(body)
    assert (error.value.raised.kind, error.value.raised.line) == (kind, ("go.py", FIRST_LINE))


class Shipping(Launcher):
    entry_points = ("train.py",)
    scripts = ("run_*.py",)


def command_of(launch, root):
    (named,) = finding.named([launch], root)
    return finding.resolved(finding.as_written(named, Shipping(), root), named, Shipping())


def test_args_go_to_the_trainer_and_those_before_two_dashes_to_the_launcher(root):
    body = "p = argparse.ArgumentParser(); p.add_argument('--mode', default='full'); train(p.parse_args().mode)"
    (root / "go.py").write_text(START + body)
    assert command_of("go.py --lr 1", root).args == ("full", "--lr", "1")
    assert command_of("go.py --mode debug -- --lr 1", root).args == ("debug", "--lr", "1")
    assert command_of("train.py a -- b", root).args == ("a", "--", "b")
    with pytest.raises(NotSupported, match="parser says: unrecognized arguments: --mood"):
        command_of("go.py --mood --", root)


def test_the_subcommand_is_train_unless_another_is_named(read):
    pytest.importorskip("typer")
    launcher = """
        import typer
        app = typer.Typer()
        app.command("train")(lambda size="4": train(size))
        app.command("debug")(lambda: train("debug"))
        app()
    """
    assert read(launcher).args == ("4",)
    assert read(launcher, "--size", "8", "--").args == ("8",)
    assert read(launcher, "debug", "--").args == ("debug",)
    with pytest.raises(NotSupported, match=r"parser says: No such option.*before `--`"):
        read(launcher, "--sise", "--")


def test_a_helper_script_is_no_launch(root):
    (root / "run_job.py").write_text(START + "train()")
    (root / "run_download.py").write_text("import os; os.system('wget URL')")
    assert [launch.name for launch in finding.shipped(Shipping(), root).launches] == ["run_job.py"]


@pytest.mark.in_namespaces
def test_a_launcher_of_miles_gives_its_options_and_those_of_its_model():
    pytest.importorskip("typer")
    root = checkout("miles-31f1ca9")
    args = ("--mode", "debug_minimal", "--")
    command = read_launch(root / "scripts/run_qwen3_4b.py", root, str(root / "train.py").__eq__, args=args)
    assert "--num-layers 36" in " ".join(command.args) and "--rollout-max-response-len 100" in " ".join(command.args)
    assert unresolved(command.env["NCCL_NVLS_ENABLE"]) and command.env["MASTER_ADDR"] == "127.0.0.1"
