"""Tests that tiny checkpoints load like real ones, keep the settings that matter, and make faults easy to see."""

import json
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tests.checkpoints.models import change, last_state, skip_without  # noqa: E402
from tests.small_files import text_files  # noqa: E402
from trainconform.contract.errors import CannotRun, NotSupported  # noqa: E402
from trainconform.fixtures.checkpoints.language import files, sources  # noqa: E402
from trainconform.fixtures.checkpoints.language.parts import decoder_of  # noqa: E402

TOKENS = torch.arange(300, 316)[None]
WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "tokenizer/model.safetensors")


def load(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder)


def cached(cache, name):
    """Creates an empty snapshot of `name` in the cache, laid out as the hub's client does it."""
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    return snapshot


def test_the_builtin_checkpoint_serves_and_says_why(store):
    checkpoint = store().tiny("someone/Chat-7B")
    assert checkpoint.folder.name == "Chat-7B" and "HF_HUB_OFFLINE" in checkpoint.lacking
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    assert load(checkpoint).config.vocab_size == len(tokenizer) < 2000
    assert transformers.GenerationConfig.from_pretrained(checkpoint.folder).eos_token_id == tokenizer.eos_token_id
    words = [token for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,}", token)]
    assert len(words) >= 150
    text = "<think>Zürich, 東京 and 42</think>\n\n  x"
    assert tokenizer.decode(tokenizer.encode(text + "<|im_end|>"), skip_special_tokens=True) == text


def test_the_builtin_template_writes_tool_calls_and_can_be_replaced(store):
    tokenizer = transformers.AutoTokenizer.from_pretrained(store().tiny("a/b").folder)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    text = tokenizer.apply_chat_template(chat, tools=[{"name": "add"}], tokenize=False, add_generation_prompt=True)
    assert text == (
        '<|im_start|>system\nYou may call these tools:\n{"name": "add"}<|im_end|>\n<|im_start|>user\nAdd.<|im_end|>\n'
        '<|im_start|>assistant\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\n<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    folder = store(chat_template="{{ messages | length }}").tiny("a/b").folder
    assert transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False) == "3"


def test_what_is_not_a_size_stays_as_the_real_checkpoint_has_it(store, tmp_path):
    kept = {"max_position_embeddings": 777, "attention_dropout": 0.1, "tie_word_embeddings": True}
    extra = {"torch_dtype": "bfloat16", "num_key_value_heads": 8, "quantization_config": {"quant_method": "fp8"}}
    real = text_files(tmp_path / "real", end_tokens=2, **kept, **extra)
    checkpoint = store().tiny("real")
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder)
    assert checkpoint.lacking == "" and not hasattr(config, "quantization_config")
    assert {key: getattr(config, key) for key in kept} == kept
    assert (config.hidden_size, config.num_hidden_layers) == (32, 2)
    assert 1 < config.num_key_value_heads < config.num_attention_heads
    assert "bfloat16" in files.read(checkpoint.folder / "config.json").values()
    weights = import_module("safetensors.torch").load_file(checkpoint.folder / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    for name in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        assert (checkpoint.folder / name).read_bytes() == (real / name).read_bytes()


LONGROPE = {"type": "longrope", "short_factor": [1.0] * 36, "long_factor": [2.0] * 36}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),
        ("gemma3_text", {}),
        ("gpt2", {}),
        ("gpt_oss", {}),
        ("opt", {"word_embed_proj_dim": 512, "do_layer_norm_before": False}),
        ("deepseek_v3", {}),
        ("qwen3_moe", {}),
        ("qwen3_next", {}),
        ("phi3", {"partial_rotary_factor": 0.75, "max_position_embeddings": 131072, "rope_scaling": LONGROPE}),
        (
            "granite",
            {
                "tie_word_embeddings": True,
                "embedding_multiplier": 12.0,
                "residual_multiplier": 0.22,
                "logits_scaling": 8.0,
            },
        ),
    ],
)
def test_faults_are_plain_to_see(model_type, config, store, tmp_path):
    skip_without(model_type)
    text_files(tmp_path / "real", model_type, **config)
    model = load(store().tiny("real"))
    assert model.num_parameters() < 300_000
    logits = model(input_ids=TOKENS).logits
    assert 1 < logits.std() < 2
    assert logits.softmax(-1).gather(-1, TOKENS[..., None]).mean() < 0.02
    state = last_state(model, input_ids=TOKENS)
    assert torch.equal(state, last_state(model.base_model, input_ids=TOKENS))
    assert torch.equal(model.get_output_embeddings()(state).argmax(-1), logits.argmax(-1))
    masked = last_state(model, input_ids=TOKENS, attention_mask=(torch.arange(16) >= 2).long()[None])
    assert change(masked[:, 2:], state[:, 2:]) > 0.05
    if model_type == "gpt2":
        assert change(last_state(model, input_ids=TOKENS, position_ids=torch.arange(2, 18)[None]), state) > 0.05


def test_each_kind_of_layer_is_kept(store, tmp_path):
    for model_type in ("gemma3_text", "deepseek_v3"):
        text_files(tmp_path / model_type, model_type)
    assert load(store().tiny("gemma3_text")).config.layer_types == ["sliding_attention", "full_attention"]
    layers = decoder_of(load(store().tiny("deepseek_v3"))).layers
    assert [hasattr(layer.mlp, "experts") for layer in layers] == [False, True]


@pytest.mark.parametrize("prefix", ["Llama", "Bert", "DebertaV2"])
def test_a_reward_model_keeps_its_architecture(prefix, store, tmp_path):
    architecture = f"{prefix}ForSequenceClassification"
    model_type = getattr(transformers, architecture).config_class.model_type
    text_files(tmp_path / "real", model_type, architectures=[architecture], id2label={0: "reward"})
    folder = store().tiny("real").folder
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert type(model).__name__ == architecture and not loading["missing_keys"]
    assert model(input_ids=TOKENS).logits.shape == (1, 1)


def test_weights_depend_on_the_seed_and_the_name_alone(store):
    def weights(name, **settings):
        return (store(**settings).tiny(name).folder / "model.safetensors").read_bytes()

    state = torch.get_rng_state()
    first = weights("a/model")
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    with torch.device("meta"):
        assert weights("a/model", scratch="other") == first
    assert len({first, weights("b/model"), weights("a/model", seed=1)}) == 3


def test_any_rank_can_make_a_checkpoint(store):
    fake = import_module("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=fake.FakeStore())
    try:
        checkpoint = store().tiny("a/model")
    finally:
        torch.distributed.destroy_process_group()
    assert (checkpoint.folder / "model.safetensors").is_file()


def test_a_checkpoint_is_made_once(store, tmp_path):
    real = text_files(tmp_path / "real/policy")
    checkpoint = store().tiny("real", subfolder="policy")
    shutil.rmtree(real)
    assert store().tiny("real", subfolder="policy") == checkpoint == (checkpoint.folder, "")


def test_replacements_serve_for_a_name_or_for_any_that_cannot_be_had(store, tmp_path):
    for model_type in ("gpt2", "mistral", "qwen3"):
        text_files(tmp_path / model_type, model_type)
    checkpoints = store(replacements={"a/named": "gpt2", "*": "mistral", "a/lost": "./nowhere"})
    for name, model_type in (("a/named", "gpt2"), ("a/other", "mistral"), ("qwen3", "qwen3")):
        folder, lacking = checkpoints.tiny(name)
        assert (files.read(folder / "config.json")["model_type"], lacking) == (model_type, "")
        assert folder.name == Path(name).name
    with pytest.raises(CannotRun, match="nowhere") as raised:
        checkpoints.tiny("a/lost")
    assert raised.type is CannotRun


def test_the_cache_serves_only_with_a_tokenizer(store, tmp_path):
    text_files(cached(tmp_path / "cache", "a/whole"))
    (text_files(cached(tmp_path / "cache", "a/part")) / "tokenizer.json").unlink()
    assert not store().tiny("a/whole").lacking
    assert store().tiny("a/part").lacking


def test_real_weights_are_never_read(store, tmp_path):
    real = text_files(tmp_path / "real")
    for name in WEIGHTS[:3]:
        (real / name).write_bytes(b"not weights, so that native code which reads them fails too")
    opened, listening = [], [True]
    sys.addaudithook(lambda event, details: listening and event == "open" and opened.append(str(details[0])))
    folder = store().tiny("real").folder
    listening.clear()
    read = {Path(file).name for file in opened if file.startswith(str(real))}
    assert "config.json" in read and read.isdisjoint(WEIGHTS)
    assert not any(file.read_bytes().startswith(b"not weights") for file in folder.iterdir())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Gives the fetching process a stand-in for the hub's client, whose `snapshot_download` has the given body."""

    def install(body):
        (tmp_path / "hub").mkdir()
        (tmp_path / "hub/huggingface_hub.py").write_text(
            "import json, os, shutil, time\n"
            "def model_info(*arguments, **options): pass\n"
            f"def snapshot_download(**request): {body}\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.delenv("TRAINCONFORM_HF_HUB_OFFLINE")

    return install


def test_the_hub_is_asked_for_small_files_only(hub, store, tmp_path):
    text_files(cached(tmp_path / "remote", "a/model"))
    hub(
        f"shutil.copytree({str(tmp_path / 'remote')!r}, request['cache_dir']); "
        f"json.dump([request, os.environ['HF_HUB_OFFLINE']], open({str(tmp_path / 'asked')!r}, 'w'))"
    )
    assert not store().tiny("a/model").lacking
    request, offline = json.loads((tmp_path / "asked").read_text())
    assert offline == "" and "config.json" in request["allow_patterns"]
    assert not any(fnmatch(name, pattern) for name in WEIGHTS for pattern in request["allow_patterns"])


def test_a_silent_hub_is_given_up(hub, store, monkeypatch):
    hub("time.sleep(60)")
    monkeypatch.setattr(sources, "_FETCH_SECONDS", 1.5)
    beats = []
    assert "no answer" in store(alive=lambda: beats.append(1)).tiny("a/model").lacking
    assert beats


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "remote code"),
        ({"architectures": ["NovelForCausalLM"], "auto_map": {"AutoModel": "code.Novel"}}, "remote code"),
        ({"hidden_act": "novel"}, "real cannot be shrunk"),
    ],
)
def test_what_cannot_be_shrunk_is_refused_in_one_line(config, words, store, tmp_path):
    text_files(tmp_path / "real", **config)
    with pytest.raises(NotSupported, match=words) as raised:
        store().tiny("real")
    assert "\n" not in str(raised.value)


def test_remote_code_is_left_out_where_transformers_has_the_class(store, tmp_path):
    text_files(tmp_path / "real", auto_map={"AutoModelForCausalLM": "code.LlamaForCausalLM"})
    model = transformers.AutoModelForCausalLM.from_pretrained(store().tiny("real").folder, trust_remote_code=True)
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [30, 31], "init_lora_weights": "pissa"},
        {"target_modules": ["model.layers.27.mlp.up_proj"], "use_dora": True},
        None,
    ],
)
def test_an_adapter_changes_its_base(options, store, tmp_path):
    peft = pytest.importorskip("peft")
    text_files(tmp_path / "real")
    base = store().tiny("real")
    if options:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, base_model_name_or_path="real", **options)
        config.save_pretrained(tmp_path / "adapter")
    adapter = store().tiny("adapter", base=None if options else base.folder)
    assert bool(adapter.lacking) == (options is None)
    assert files.read(adapter.folder / "adapter_config.json")["base_model_name_or_path"] == str(base.folder)
    adapted = last_state(peft.AutoPeftModelForCausalLM.from_pretrained(adapter.folder), input_ids=TOKENS)
    assert change(adapted, last_state(load(base), input_ids=TOKENS)) > 0.05


def test_finding_a_decoder_imports_nothing_heavy():
    code = "import sys, trainconform.fixtures.checkpoints.language.parts; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(modules)
