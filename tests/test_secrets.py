"""Secrets reach no report and no terminal, and hiding them never changes the job."""

import json

import pytest
import yaml

from tests.commands import checkout_to_launch, committed, trainconform
from tests.forks import example_fixture
from tests.test_broken_launches import PARSED, PARSER, after
from tests.test_launches import TOY, launched
from trainconform.reports.secrets import hidden, secrets_in, secrets_in_words

RANDOM = "9f8e7d6c5b4a39281706f5e4d3c2b1a098765432"


toy = example_fixture("toy_launch")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("postgres://admin:tiger@db.example/x", "tiger"),
        ("https://bucket.example/a.bin?X-Amz-Signature=abc123&part=2", "abc123"),
        ("https://store.example/a?sv=1&sig=q%2Fw%3D", "q%2Fw%3D"),
        ("https://hooks.chat.example/services/TEAM/BOT/letters", "services/TEAM/BOT/letters"),
        ("({'name': 'judge', 'api_key': 'opensesame'},)", "opensesame"),
        ('{\\"headers\\": {\\"Authorization\\": \\"opensesame\\"}}', "opensesame"),
        ("rewards:\n  - name: judge\n    api_key: opensesame  # ours\n", "opensesame"),
        ('API_KEY: str = "opensesame"', "opensesame"),
        ("os.environ['WANDB_API_KEY'] = 'opensesame'", "opensesame"),
        ('token = os.environ.get("HF_TOKEN", "opensesame")', "opensesame"),
        ('parser.add_argument("--db-password", type=str, default="tiger")', "tiger"),
        ("# export HF_TOKEN=opensesame", "opensesame"),
        (f'    login("{RANDOM}")', RANDOM),
        ("401 for hf_abcdefghijklmnopqrstuvwxyzABCDEFGH", "hf_abcdefghijklmnopqrstuvwxyzABCDEFGH"),
        ('command = "serve --api-key Zk3pQ9xw"', "Zk3pQ9xw"),
        ('api_key = args.key or "opensesame"', "opensesame"),
        ('API_KEYS = ["opensesame"]', "opensesame"),
        ("log.webhook.url=https://chat.example/T1/abc", "https://chat.example/T1/abc"),
        ("url=https://store.example/a?sig=abcdEFGH12", "abcdEFGH12"),
        ("https://store.example/Summer2024Winter2025Spring/a", "Summer2024Winter2025Spring"),
        ("header Bearer opensesame was refused", "opensesame"),
    ],
)
def test_a_text_gives_its_secret_away(text, secret):
    assert hidden(text) == text.replace(secret, "***")


@pytest.mark.parametrize(
    "text",
    [
        "t.sh data.prompt_key=question_text actor.max_token_len=16384 TOKEN_AGG=sequence-mean",
        'batch.pop(key="advantages"); eos_token = "endoftext"; tokenizer = "Qwen2VLTokenizerFast"',
        "Client(api_key=args.api_key, password=password, token=os.environ[name])",
        "--api-key does not reach the sampler; argument --db-password: expected one argument",
        f"commit {RANDOM} at https://example.org/team/fork/pull/82?tab=files",
        "step(x, sig=sigma); f(first_pass=loss); {key: torch.as_tensor(value, device=device)}",
        "    api_key: str",
        "'SD3Transformer2DModel' object has no attribute 'module'; 'Flux2Transformer2DModel' is not callable",
        "calculate_per_token_loss=True use_auth=false two_pass=off",
    ],
)
def test_a_text_without_a_secret_stays_as_it_is(text):
    assert hidden(text) == text


def test_options_are_read_by_their_names():
    words = ["--hf-auth", "open", "--input-key", "question_text", "+trainer.wandb_key=sesame", "--db-password=p w'd"]
    assert secrets_in_words(words) >= {"open", "sesame", "p w'd"} and "question_text" not in secrets_in_words(words)
    assert secrets_in_words(["--db-password", "$ecret9", "--api-key", "$KEY"]) == {"$ecret9"}
    assert secrets_in({"--judge": {"models": [{"clientSecret": "tiger", "name": "clip"}]}, "PWD": "/home"}) == {"tiger"}


def test_a_secret_is_hidden_however_an_error_spells_it():
    secret = 'a"b\\c/d é'
    assert hidden(f"{secret!r} {json.dumps(secret)}", [secret]) == "'***' \"***\""
    assert hidden("tiger, tigers", ["tiger"]) == "***, tigers"


def test_no_secret_that_an_error_echoes_or_a_changed_line_holds_leaves_the_run(toy):
    options = {
        "--notify": "https://hooks.chat.example/T0/first-secret",
        "--hf-auth": "second-secret",
        "--judge": '\'{"api_key": "third-secret"}\'',
        "--db-password": "qwerty",
        "--data": "https://me:fifth-secret@data.example/x?sig=sixth-secret",
    }
    declared = "".join(f"parser.add_argument('{flag}')\n" for flag in options)
    echo = "import os; raise ValueError(args.notify, args.hf_auth, args.judge, args.db_password, args.data, "
    echo += "os.environ['SERVICE_TOKEN'], os.environ['CI_PASSWORD'], KEY)"
    exports = "train.sh", "python train.py", "export SERVICE_TOKEN=seventh-secret\npython train.py"
    folder = committed(toy(after(PARSER, declared), after(PARSED, echo), exports))
    (folder / "train.py").write_text("KEY = 'ninth-secret'\n" + (folder / "train.py").read_text())
    launch = " ".join(["train.sh", *(f"{flag} {value}" for flag, value in options.items())])
    arguments = "run", *TOY, "--source", ".", "--since", "main", "--launch", launch
    done = trainconform(*arguments, cwd=folder, env={"CI_PASSWORD": "eighth-secret"})
    assert done.status == 1 and "ValueError at train.py" in done.out, done
    files = [file for file in done.folder.rglob("*") if file.is_file()]
    assert {"report.json", "report.html", "junit.xml", "launch.runs.json"} <= {file.name for file in files}
    for text in (done.out, done.err, *(file.read_text(encoding="utf-8") for file in files)):
        assert "-secret" not in text and "qwerty" not in text


def test_wrong_usage_echoes_no_secret(tmp_path):
    done = trainconform("run", "--launch", "train.sh", "--db-password", "qwerty", cwd=tmp_path)
    assert done.status == 2 and "--db-password ***" in done.err


def test_launches_that_differ_only_in_a_secret_stay_apart(toy):
    folder = toy(after(PARSER, "parser.add_argument('--api-key')"), after(PARSED, "assert args.api_key == 'right-one'"))
    (right, wrong), _ = launched(folder, "train.sh --api-key right-one", "train.sh --api-key wrong-one")
    assert (right.outcome, wrong.outcome) == ("passed", "failed") and right.mode != wrong.mode


def test_a_key_among_flow_factorys_rewards_is_not_listed_with_the_overrides(tmp_path):
    source = checkout_to_launch("Flow-Factory-a0b2bc5")
    config = yaml.safe_load((source / "examples/grpo/lora/flux1/default.yaml").read_bytes())
    config["rewards"][0]["api_key"] = "opensesame"
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    done = trainconform("run", "--source", source, "--select", "launch.runs", "--launch", "job.yaml", cwd=tmp_path)
    assert "'api_key': '***'" in done.report["launches"][0]["overridden"]["--rewards"], done
    assert all("opensesame" not in file.read_text("utf-8") for file in done.folder.glob("*.*"))
