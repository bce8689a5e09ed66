"""Tests the models that only a trainer's own sampler can drive: those with input images, Z-Image, and a user's own."""

import shutil

import pytest
import torch

from tests.commands import ROOT, checkout_to_launch, trainconform
from tests.forks import example_fixture
from tests.test_launches import launched
from trainconform.contract.errors import CannotRun, NotSupported
from trainconform.fixtures.checkpoints.diffusion import input_images
from trainconform.fixtures.checkpoints.families import diffusion, of_checkpoint

pytest.importorskip("peft")

SD3_TEXT = """    embeds, _, pooled, _ = pipeline.encode_prompt(prompts, None, None, do_classifier_free_guidance=False)
    text = {"encoder_hidden_states": embeds, "pooled_projections": pooled}
"""
FORWARD = "model(hidden_states=x, timestep=times, return_dict=False, **text)[0]"


def with_model(checkpoint, pipeline, text, forward=FORWARD):
    return [
        ("train.sh", "stabilityai/stable-diffusion-3.5-medium", checkpoint),
        ("train.py", "import StableDiffusion3Pipeline", f"import {pipeline} as StableDiffusion3Pipeline"),
        ("train.py", SD3_TEXT, text),
        ("train.py", FORWARD, forward),
    ]


WAN = [
    *with_model(
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        "WanImageToVideoPipeline",
        """    images = [Image.open(args.prompt_file.parent / f"{prompt}.png") for prompt in prompts]
    pixels = pipeline.video_processor.preprocess(images, args.size, args.size)[:, :, None].to(device)
    encoded = pipeline.vae.encode(pixels).latent_dist.mode()
    tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids.to(device)
    text = {
        "encoder_hidden_states": pipeline.text_encoder(tokens)[0],
        "encoder_hidden_states_image": pipeline.encode_image(images, device),
        "image": torch.cat([torch.ones_like(encoded).repeat(1, 2, 1, 1, 1), encoded], 1),
    }
""",
        'model(torch.cat([x[:, :, None], text.pop("image")], 1), times, return_dict=False, **text)[0][:, :, 0]',
    ),
    ("train.py", "lora = get", "pipeline.scheduler = FlowMatchEulerDiscreteScheduler(shift=3)\nlora = get"),
    ("train.py", "from peft", "from diffusers import FlowMatchEulerDiscreteScheduler\nfrom peft"),
    ("train.py", "    times =", "    text = dict(text)\n    times ="),
    ("train.py", "import torch\n", "import torch\nfrom PIL import Image\n"),
    ("train.py", "lora.config.in_channels", "lora.config.out_channels"),
    ("train.py", "decode(latents[-1].float())", "decode(latents[-1][:, :, None].float())"),
    ("train.py", ".sample, prompts)", ".sample[:, :, 0], prompts)"),
    ("adapter.py", "import Launcher,", "import write_input_image, Launcher,"),
    (
        "adapter.py",
        '        return {"--pro',
        "        for prompt in run.prompts:\n"
        '            write_input_image(prompt, run.folder).rename(run.folder / f"{prompt}.png")\n'
        '        return {"--pro',
    ),
]
Z_IMAGE = with_model(
    "Tongyi-MAI/Z-Image-Turbo",
    "ZImagePipeline",
    "    text = pipeline.encode_prompt(list(prompts), device, do_classifier_free_guidance=False)[0]\n",
    "-torch.stack(model(list(x[:, :, None]), 1 - times / 1000, text, return_dict=False)[0])[:, :, 0]",
)
# This model cannot run under autocast with its own weights in fp32.
Z_IMAGE += [("train.sh", "--precision bf16", "--precision no")]
AURA_FLOW = with_model(
    "fal/AuraFlow-v0.3",
    "AuraFlowPipeline",
    '    text = {"encoder_hidden_states": pipeline.encode_prompt(prompts, None, False)[0]}\n',
    FORWARD.replace("=times", "=times / 1000"),
)
IN_TRAINING = "transition(latents[step], step, text)"


toy = example_fixture("toy_sampler")


@pytest.mark.parametrize(
    ("checkpoint", "family"),
    [
        ("black-forest-labs/FLUX.1-dev", "flux"),
        ("black-forest-labs/FLUX.1-Kontext-dev", "flux-kontext"),
        ("black-forest-labs/FLUX.2-dev", "flux2"),
        ("black-forest-labs/FLUX.2-klein-base-4B", "flux2-klein"),
        ("Qwen/Qwen-Image-2512", "qwen-image"),
        ("Qwen/Qwen-Image-Edit-2509", "qwen-image-edit"),
        ("Tongyi-MAI/Z-Image-Turbo", "z-image"),
        ("Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", "wan21-i2v"),
        ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", "wan22"),
        ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", "wan22-i2v"),
    ],
)
def test_a_checkpoint_tells_its_family(checkpoint, family):
    assert of_checkpoint(checkpoint) == family


@pytest.mark.parametrize("checkpoint", ["Lightricks/LTX-2", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"])
def test_another_model_is_named_in_one_line(checkpoint):
    with pytest.raises(NotSupported, match=f"^[^\n]*no tiny model for the checkpoint {checkpoint}.*job.family[^\n]*$"):
        of_checkpoint(checkpoint)


@pytest.mark.parametrize("prompt", ["prompt 0", "prompt 63", "prompt 199", "prompt 4094"])
def test_an_image_is_known_after_a_resize_an_encoding_and_a_cast(prompt, tmp_path):
    from diffusers.image_processor import VaeImageProcessor
    from PIL import Image

    pixels = VaeImageProcessor().preprocess(Image.open(input_images.write_input_image(prompt, tmp_path)), 24, 40)
    (encoding,) = input_images.encoded(pixels.bfloat16(), (2, 4, 4))
    assert input_images.prompt_of_image(encoding.bfloat16().flatten().flip(0)) == prompt
    assert input_images.prompt_of_image(torch.zeros(3)) is input_images.prompt_of_image(encoding / 4) is None


@pytest.mark.parametrize("edits", [WAN, Z_IMAGE], ids=["wan21-i2v", "z-image"])
def test_a_right_trainer_passes_on_its_gradient(edits, toy):
    (launch,), found = launched(toy(*edits))
    assert (launch.outcome, found) == ("passed", {}) and "launch.gradient" in launch.held, launch.reason


@pytest.mark.parametrize(
    ("old", "new", "law", "words"),
    [
        ("preprocess(images,", "preprocess(images[::-1],", "groups", "its own input image"),
        ("encode_image(images,", "encode_image(images[:1] * len(images),", "groups", "its own input image"),
        (
            IN_TRAINING,
            'transition(latents[step], step, text | {"image": text["image"].flip(0)})',
            "on-policy",
            "it has the input image of",
        ),
        (
            IN_TRAINING,
            'transition(latents[step], step, text | {"encoder_hidden_states_image": None})',
            "on-policy",
            "no input image",
        ),
    ],
    ids=["sampled from another", "encoded from another", "trained on another", "trained without"],
)
def test_each_sample_must_keep_its_own_image(old, new, law, words, toy):
    _, found = launched(toy(*WAN, ("train.py", old, new)))
    assert words in found[f"launch.{law}"].model_dump_json()


def test_a_velocity_of_the_wrong_sign_fails(toy):
    (launch,), _ = launched(toy(*Z_IMAGE, ("train.py", "-torch.stack(model", "torch.stack(model")))
    assert launch.outcome == "failed"


def with_own_family(folder, text=None):
    shutil.copy(ROOT / "examples/own_family/aura_flow.py", folder)
    if text is not None:
        (folder / "aura_flow.py").write_text(text)
    (folder / "trainconform.toml").write_text('adapter = "adapter.py:Toy"\nsource = "."\njob.family = "aura_flow.py"')
    return trainconform("run", "--select", "launch.runs,launch.options,launch.gradient", "-n", "1", cwd=folder)


@pytest.mark.parametrize(("loss", "failed"), [("loss = -torch", set()), ("loss = torch", {"launch.gradient"})])
def test_a_family_of_the_users_own_is_judged_on_its_gradient(loss, failed, toy):
    done = with_own_family(toy(*AURA_FLOW, ("train.py", "loss = -torch", loss)))
    assert done.ids("failed") == failed and len(done.ids("passed")) == 3 - len(failed), done
    assert len((ROOT / "examples/own_family/aura_flow.py").read_text().splitlines()) <= 40


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("FAMILY = AuraFlow()", "", "must end in FAMILY"),
        ("    latent_shape = (2, 4, 4)\n", "", "must give latent_shape"),
        ("sample_size=4", "sample_size=four", "family.py:16: no model family: NameError"),
        ('r"auraflow"', 'r"aura("', "no model family: .*unterminated"),
    ],
)
def test_a_bad_family_is_named_with_its_cause(old, new, words, tmp_path):
    text = (ROOT / "examples/own_family/aura_flow.py").read_text()
    (file := tmp_path / "family.py").write_text(text.replace(old, new))
    with pytest.raises(CannotRun, match=words):
        diffusion(str(file))


@pytest.mark.parametrize(
    "example", ["grpo/lora/flux2/i2i", "nft/lora/flux2_klein_base/default", "grpo/lora/qwen_image_edit_plus/default"]
)
def test_flow_factorys_editing_models_pass_and_fail_on_one_image_for_all(example, tmp_path):
    fork = shutil.copytree(checkout_to_launch("Flow-Factory-a0b2bc5"), tmp_path / "fork")
    options = "--select", "launch.groups,launch.on-policy", "--launch", f"examples/{example}.yaml"
    assert len(trainconform("run", "--source", fork, *options, cwd=tmp_path).ids("passed")) == 2
    data = fork / "src/flow_factory/data_utils/dataset.py"
    right, wrong = "for img_paths in img_paths_list:", "for img_paths in img_paths_list[:1] * len(img_paths_list):"
    data.write_text(data.read_text("utf-8").replace(right, wrong), "utf-8")
    assert "launch.groups" in trainconform("run", "--source", fork, *options, cwd=tmp_path).ids("failed")
