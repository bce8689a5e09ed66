"""A tiny vision-language checkpoint agrees with its processor, sees its images, and spends few tokens on them."""

from importlib import import_module

import pytest

transformers = pytest.importorskip("transformers")

from tests.checkpoints.models import change, last_state, skip_without  # noqa: E402
from tests.small_files import gemma3_files  # noqa: E402
from trainconform.fixtures.checkpoints.language import files  # noqa: E402
from trainconform.fixtures.checkpoints.language.tokenizer import write_tokenizer  # noqa: E402


def pictures():
    image = pytest.importorskip("PIL.Image")
    return [
        image.new("RGB", size, color)
        for size, color in (((900, 900), "red"), ((900, 900), "blue"), ((1500, 40), "red"))
    ]


def assert_sees_images(folder, encode):
    """Asserts that the model is tiny and that its output depends on the image, which `encode` turns into inputs."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert model.num_parameters(exclude_embeddings=True) < 2_000_000
    red, blue, wide = (last_state(model, **encode(image)) for image in pictures())
    assert max(red.shape[1], wide.shape[1]) < 60
    assert change(blue[:, -1], red[:, -1]) > 0.05


def test_gemma3_has_a_working_processor(store, tmp_path):
    gemma3_files(tmp_path / "real")
    folder = store().tiny("real").folder
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def encode(image):
        chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]}]
        inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
        assert inputs["token_type_ids"].sum() == 4
        return inputs

    assert_sees_images(folder, encode)


def vision_files(folder, model_type, config, image_processor, processor=None):
    """Writes the small files of a vision-language checkpoint whose image token is <image>."""
    skip_without(model_type)
    folder.mkdir()
    markers = ["<image>", "<start>", "<fake_token_around_image>", "<global-img>"]
    markers += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    vocabulary = write_tokenizer(folder, None, markers)
    text = {"vocab_size": len(vocabulary), **config.get("text_config", {})}
    token_ids = dict.fromkeys(("image_token_id", "image_token_index"), vocabulary["<image>"])
    token_ids["vision_start_token_id"] = vocabulary["<start>"]
    files.write(folder / "config.json", {"model_type": model_type, **token_ids, **config, "text_config": text})
    files.write(folder / "preprocessor_config.json", image_processor)
    if processor:
        files.write(folder / "processor_config.json", processor)


def image_processor_of(folder, module, name):
    """Loads a PIL image processor. Without torchvision, transformers 5 offers some only in their own modules."""
    try:
        found = getattr(import_module(f"transformers.models.{module}.image_processing_pil_{module}"), f"{name}Pil")
    except ImportError:
        found = getattr(transformers, name)
    return found.from_pretrained(folder)


CLIP = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
LLAVA = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
GRIDS = {"image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]}


@pytest.mark.parametrize(
    ("model_type", "image_processor", "processor"),
    [
        ("llava", {"image_processor_type": "CLIPImageProcessor", **CLIP}, LLAVA),
        ("llava_next", {"image_processor_type": "LlavaNextImageProcessor", **CLIP, **GRIDS}, LLAVA),
    ],
)
def test_a_processor_and_its_model_agree(model_type, image_processor, processor, store, tmp_path):
    vision_files(tmp_path / "real", model_type, {}, image_processor, processor)
    folder = store().tiny("real").folder
    loaded = transformers.AutoProcessor.from_pretrained(folder)
    assert_sees_images(folder, lambda image: loaded(text="<image> What?", images=[image], return_tensors="pt"))


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
def test_tiles_shrink_with_the_vision_tower(model_type, store, tmp_path):
    config = {"scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}}
    sizes = {"do_image_splitting": True, "size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    vision_files(tmp_path / "real", model_type, config, sizes, {"image_seq_len": 64})
    folder = store().tiny("real").folder
    processor = transformers.Idefics3Processor(
        image_processor_of(folder, "idefics3", "Idefics3ImageProcessor"),
        transformers.AutoTokenizer.from_pretrained(folder),
        **files.read(folder / "processor_config.json"),
    )
    assert_sees_images(folder, lambda image: processor(text="<image> What?", images=[image], return_tensors="pt"))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("qwen2_vl", {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}),
        ("qwen2_5_vl", {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}),
        ("qwen3_vl", {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}),
        ("qwen3_5", {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}),
    ],
)
def test_an_images_area_is_bounded(model_type, sizes, store, tmp_path):
    rope = {"rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
    vision_files(tmp_path / "real", model_type, {"text_config": rope}, {"merge_size": 2, **sizes})
    folder = store().tiny("real").folder
    image_processor = image_processor_of(folder, "qwen2_vl", "Qwen2VLImageProcessor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def encode(image):
        inputs = dict(image_processor(images=[image], return_tensors="pt"))
        count = int(inputs["image_grid_thw"].prod()) // 4
        tokens = tokenizer.encode(f"<start>{'<image>' * count} What?", return_tensors="pt")
        is_image = tokens == tokenizer.convert_tokens_to_ids("<image>")
        return {**inputs, "input_ids": tokens, "mm_token_type_ids": is_image.long()}

    assert_sees_images(folder, encode)


def test_an_images_longest_edge_is_bounded(store, tmp_path):
    vision_files(tmp_path / "real", "mistral3", {}, {"size": {"longest_edge": 1540}, "patch_size": 14})
    folder = store().tiny("real").folder
    image_processor = image_processor_of(folder, "pixtral", "PixtralImageProcessor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def encode(image):
        inputs = image_processor(images=[image], patch_size=28, return_tensors="pt")
        count = inputs["pixel_values"][0, 0].numel() // 28**2
        return {**inputs, "input_ids": tokenizer.encode(f"{'<image>' * count} What?", return_tensors="pt")}

    assert_sees_images(folder, encode)
