"""Counts the decoders in transformers that the suite can shrink to a tiny model that works.

Usage: `python -m benchmarks.audit.architectures [MODEL_TYPE ...]`. Each starts from its class's default config. Some
defaults describe no model that could run, and `RELEASED` then adds settings from the released checkpoints.
"""

import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from trainconform.fixtures.checkpoints.language import files
from trainconform.fixtures.checkpoints.language.parts import decoder_of
from trainconform.fixtures.checkpoints.language.store import Checkpoints
from trainconform.fixtures.checkpoints.language.tokenizer import write_tokenizer

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
STAGES = (
    "shrink",
    "load from disk",
    "generate",
    "give a gradient through the decoder's output",
    "feed that output straight to the head",
    "have logits with a spread of about 1 to 2, finite in bf16 and fp16",
    "change by 3% or more when they attend to padding",
)


def _rope(*sections: int) -> files.Settings:
    return {"text_config": {"rope_scaling": {"rope_type": "default", "mrope_section": list(sections)}}}


RELEASED: dict[str, files.Settings] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "paddleocr_vl"), _rope(16, 24, 24)),
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "glmga"), _rope(8, 12, 12)),
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"text_config": {"model_type": "llama", "vocab_size": 49280}} for name in ("idefics3", "smolvlm")},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "ernie4_5_vl_moe": _rope(22, 22, 20),
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 8},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron": {"num_key_value_heads": 8},
    "xmod": {"default_language": "en_XX"},
}


def stages(model_type: str, scratch: Path) -> Iterator[None]:
    """Yields after each of `STAGES`, and raises at the first that fails."""
    architecture = VISION.get(model_type) or CAUSAL[model_type]
    source = scratch / model_type
    source.mkdir()
    write_tokenizer(source, None)
    settings = {"model_type": model_type, "architectures": [architecture], **RELEASED.get(model_type, {})}
    files.write(source / "config.json", settings)
    folder = Checkpoints(scratch / "tiny", scratch, 0, {}, None, lambda: None).tiny(model_type).folder
    yield

    model_class = getattr(transformers, architecture)
    model, loading = model_class.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"], f"the file lacks {sorted(loading['missing_keys'])[0]}"
    yield

    tokens = torch.arange(20, 44).view(2, 12)
    model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, do_sample=False)
    yield

    states, head_inputs = [], []
    decoder_of(model).register_forward_hook(lambda module, inputs, output: states.append(output[0]))
    if head := model.get_output_embeddings():
        head.register_forward_pre_hook(lambda module, inputs: head_inputs.append(inputs[0]))
    logits = model(input_ids=tokens, use_cache=False).logits
    (state,) = states
    assert torch.autograd.grad(logits.log_softmax(-1)[..., 40].sum(), state)[0].any()
    model.base_model(input_ids=tokens, use_cache=False)
    assert len(states) == 2, "the base model does not call the decoder"
    yield

    assert head_inputs and head_inputs[0].shape == state.shape, "the head has layers of its own"
    assert torch.cosine_similarity(head_inputs[0], state, dim=-1).min() > 0.9999, "the head has layers of its own"
    yield

    spread = logits[logits > -1e4].std()
    assert 0.9 <= spread <= 2, f"the spread is {spread:.2f}"
    for dtype in (torch.bfloat16, torch.float16):
        narrow_model = model_class.from_pretrained(folder, dtype=dtype)
        assert narrow_model(input_ids=tokens, use_cache=False).logits.isfinite().all()
    yield

    for masked in (0, 2):
        model(input_ids=tokens, attention_mask=(torch.arange(12) >= masked).long().repeat(2, 1), use_cache=False)
    attending, ignoring = (state[:, 2:] for state in states[-2:])
    change = (attending - ignoring).norm() / ignoring.norm()
    assert change >= 0.03, f"the change is {change:.1%}"
    yield


def is_decoder(model_type: str) -> bool:
    """Leaves out encoder-decoder models, and the models that can only be a part of another."""
    try:
        return not transformers.AutoConfig.for_model(model_type).is_encoder_decoder
    except Exception:
        return model_type in CAUSAL


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    model_types = sys.argv[1:] or sorted({*CAUSAL, *filter(is_decoder, VISION)})
    passed = dict.fromkeys(model_types, 0)
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for _ in stages(model_type, Path(scratch)):
                    passed[model_type] += 1
            except Exception as error:
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:220]
                print(f"{model_type} does not {STAGES[passed[model_type]]}. {reason}", flush=True)
    print(f"\nOf {len(model_types)} model types in transformers {transformers.__version__}:")
    for index, stage in enumerate(STAGES):
        print(f"{sum(count > index for count in passed.values()):5} {stage}")


if __name__ == "__main__":
    main()
