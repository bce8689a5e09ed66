"""Writes folders like the small files of real checkpoints, with real sizes, the built-in tokenizer and no weights."""

from pathlib import Path

import transformers

from trainconform.fixtures.checkpoints.language import files
from trainconform.fixtures.checkpoints.language.tokenizer import CHAT_TEMPLATE, END, PAD, write_tokenizer

_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def text_files(folder, model_type="llama", end_tokens=1, chat_template=None, **config) -> Path:
    """Writes the files of a causal model with its class's default sizes, except for what `config` sets.

    With two `end_tokens`, the generation config also stops at the pad token, as Qwen's does.
    """
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = write_tokenizer(folder, chat_template)
    token_ids = _write_generation_config(folder, vocabulary, end_tokens)
    architecture = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    files.write(
        folder / "config.json",
        {
            "model_type": model_type,
            "architectures": architecture and [architecture],
            "vocab_size": len(vocabulary),
            **token_ids,
            **config,
        },
    )
    return folder


def gemma3_files(folder) -> Path:
    """Writes the files of the Gemma 3 4B vision-language model, whose processor returns `token_type_ids`."""
    folder.mkdir(parents=True, exist_ok=True)
    template = CHAT_TEMPLATE.replace(
        "{{ part.text }}", "{{ '<start_of_image>' if part.type == 'image' else part.text }}"
    )
    vocabulary = write_tokenizer(folder, template, list(_GEMMA3_TOKENS.values()))
    token_ids = _write_generation_config(folder, vocabulary, end_tokens=1)
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 256}
    tokenizer = files.read(folder / "tokenizer_config.json")
    files.write(folder / "tokenizer_config.json", {**tokenizer, "extra_special_tokens": _GEMMA3_TOKENS})
    files.write(folder / "processor_config.json", processor)
    files.write(
        folder / "preprocessor_config.json",
        {**processor, "image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
    )
    files.write(
        folder / "config.json",
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "mm_tokens_per_image": 256,
            **{f"{name}_index": vocabulary[token] for name, token in _GEMMA3_TOKENS.items()},
            "text_config": {
                "model_type": "gemma3_text",
                "vocab_size": len(vocabulary),
                "hidden_size": 2560,
                "intermediate_size": 10240,
                "num_hidden_layers": 34,
                "sliding_window": 1024,
                **token_ids,
            },
            "vision_config": {
                "model_type": "siglip_vision_model",
                "hidden_size": 1152,
                "intermediate_size": 4304,
                "num_attention_heads": 16,
                "num_hidden_layers": 27,
                "image_size": 896,
                "patch_size": 14,
                "vision_use_head": False,
            },
        },
    )
    return folder


def _write_generation_config(folder, vocabulary, end_tokens):
    """Returns the token ids for config.json, which names one end token even where generation stops at two."""
    token_ids = {"bos_token_id": None, "eos_token_id": vocabulary[END], "pad_token_id": vocabulary[PAD]}
    ends = vocabulary[END] if end_tokens == 1 else [vocabulary[END], vocabulary[PAD]]
    files.write(folder / "generation_config.json", {**token_ids, "eos_token_id": ends})
    return token_ids


def qwen_vl_files(folder) -> Path:
    """Writes the files of a Qwen2.5-VL, whose positions have three axes, and whose larger images have more tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    markers = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    markers |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    image = "{vision_start}{image}{vision_end}".format(**markers)
    template = CHAT_TEMPLATE.replace("{{ part.text }}", f"{{{{ '{image}' if part.type == 'image' else part.text }}}}")
    vocabulary = write_tokenizer(folder, template, list(markers.values()))
    token_ids = _write_generation_config(folder, vocabulary, end_tokens=1)
    files.write(
        folder / "preprocessor_config.json",
        {
            "processor_class": "Qwen2_5_VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            **{"patch_size": 14, "merge_size": 2, "min_pixels": 3136, "max_pixels": 12845056},
        },
    )
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    files.write(
        folder / "config.json",
        {
            "model_type": "qwen2_5_vl",
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            **{f"{name}_token_id": vocabulary[token] for name, token in markers.items()},
            "text_config": {"vocab_size": len(vocabulary), "rope_scaling": rope, **token_ids},
            "vision_config": {"out_hidden_size": 8192},
        },
    )
    return folder
