"""Tests the stand-in for sglang's diffusion server. What is expected was read in the source of sglang 0.5.17."""

import json
import math
from argparse import ArgumentParser
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from trainconform.contract.errors import NotSupported
from trainconform.contract.launches import Served
from trainconform.contract.policies import CONTRACTS, Declared
from trainconform.contract.trace import Trace
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.hosting import link
from trainconform.fixtures.samplers.buckets import FlattenedTensorBucket
from trainconform.fixtures.samplers.diffusion.serving import EngineSampler, Plan
from trainconform.fixtures.samplers.diffusion.sglang import library
from trainconform.fixtures.samplers.diffusion.sglang.errors import Rejected
from trainconform.fixtures.samplers.diffusion.sglang.servers import Cluster
from trainconform.launches import Engine, Recipe, Request

QUERY, KEY = "transformer_blocks.0.attn.to_q", "transformer_blocks.59.attn.to_k"
DOWN, UP = torch.ones(2, 16), torch.ones(16, 2)
PAIR = {f"{QUERY}.lora_A": DOWN, f"{QUERY}.lora_B": UP}
ASKED = {
    **{"prompt": "a cat", "seed": 7, "num_inference_steps": 4, "guidance_scale": 1.0},
    **{"rollout_sde_step_indices": [1], "rollout_return_denoising_env": True, "rollout_return_dit_trajectory": True},
}


def bucket(tensors):
    flat = FlattenedTensorBucket(list(tensors.items()))
    return {"flattened_tensor": flat.get_flattened_tensor(), "metadata": flat.get_metadata()}


def serialized(payload):
    return library.MultiprocessingSerializer.serialize(payload, output_str=True)


def tensor(wire):
    return safetensors.torch.load(wire["data"])["t"]


class Server:
    """Runs a stand-in server at port 1, behind a router at port 9, with the observer in this process."""

    def __init__(self, folder, monkeypatch):
        declared = Declared("default", {kind: kind() for kind in CONTRACTS.values()})
        plan = Plan(Recipe(prompts=4, group_size=4), declared, {0: "usual"}, ["a cat"], 0)
        self.sampler = EngineSampler(plan, Trace(), print)
        host = SimpleNamespace(code=SimpleNamespace(current_line=lambda: None), without_stand_ins=nullcontext)
        monkeypatch.setattr(link, "call_observer", lambda message, *arguments: self.sampler.answer(message, arguments))
        monkeypatch.setattr(link, "host", lambda: host)
        self.cluster = Cluster(folder)
        self.cluster.start(library.ServerArgs("127.0.0.1", 1, tp_size=2))

    def post(self, route, fields=None, port=1):
        return self.cluster.answer("POST", f"http://127.0.0.1:{port}{route}", json.dumps(fields).encode())

    def generate(self, **fields):
        return self.post("/rollout/generate", {name: value for name, value in (ASKED | fields).items() if value != ...})

    def update(self, tensors, **fields):
        usual = {"serialized_named_tensors": [serialized({"transformer": bucket(tensors)})]}
        return self.post("/update_weights_from_tensor", usual | {"load_format": "flattened_bucket"} | fields)

    def merge(self, tensors, **fields):
        return self.update(tensors, weight_update_mode="lora_merge", **fields)

    def served(self):
        """Requests a sample, and returns the `Served` event, from which the laws learn the server's weights."""
        self.generate(rollout_sde_step_indices=[])
        return list(self.sampler.trace.all(Served))[-1]

    def change_of(self, layer):
        family = diffusion("qwen-image")
        name = family.tiny_name(f"transformer.{layer}.weight")
        return round((self.served().weights.tensors[name] - family.checkpoint(0).tensors[name]).mean().item(), 4)


@pytest.fixture
def server(tmp_path, monkeypatch):
    return Server(tmp_path, monkeypatch)


def test_a_lora_pair_that_comes_in_two_requests_is_skipped(server):
    server.merge(PAIR | {f"{KEY}.lora_A": DOWN})
    server.merge(PAIR | {f"{KEY}.lora_B": UP})
    assert (server.change_of(QUERY), server.change_of(KEY)) == (2, 0)
    assert server.served().ignored[0] == f"transformer.{KEY}.lora_A, whose lora_B was not in the same request"
    server.merge({f"{KEY}.lora_A.default.weight": DOWN, f"{KEY}.lora_B.default.weight": UP})
    assert server.change_of(KEY) == 2


def test_the_public_engine_takes_the_halves_one_by_one(server):
    for name, half in PAIR.items():
        Engine("at port 1").load({f"{name}.weight": half}, lora_scale=3.0)
    assert server.change_of(QUERY) == 6
    assert len(Engine().sample(Request(prompt="a cat", seeds=[1, 2], sde_steps=[]))) == 2


@pytest.mark.parametrize(
    ("fields", "change"), [({}, 2), ({"lora_alpha": 6}, 6), ({"lora_alpha": 6, "lora_rank": 6}, 6)]
)
def test_loras_scale_is_alpha_over_the_rank_of_the_tensors(fields, change, server):
    server.merge(PAIR, **fields)
    assert server.change_of(QUERY) == change


def test_a_plain_weight_is_taken_in_a_list_too_but_no_more_once_lora_is_merged(server):
    weight = diffusion("qwen-image").checkpoint(0).tensors[f"transformer.{QUERY}.weight"]
    server.post("/release_memory_occupation")
    server.update(PAIR, load_format=None, serialized_named_tensors=[serialized([(f"{QUERY}.weight", weight + 1)])])
    server.post("/resume_memory_occupation")
    assert server.change_of(QUERY) == 1
    server.merge(PAIR)
    server.update({f"{QUERY}.weight": weight})
    assert server.change_of(QUERY) == 3


@pytest.mark.parametrize(
    ("tensors", "fields", "words"),
    [
        (PAIR, {"load_format": None}, "a list of named tensors, and not a dict"),
        (PAIR, {"target_modules": ["transformer_2"]}, "transformer_2 is not among transformer"),
        (PAIR, {"target_modules": []}, "at least one module"),
        (PAIR, {"serialized_named_tensors": []}, "at least 1 item"),
        (PAIR, {"serialized_named_tensors": ["AAAA"]}, "cannot be read"),
        (PAIR, {"serialized_named_tensors": [serialized(bucket(PAIR))]}, "not the target module transformer"),
        (PAIR, {"serialized_named_tensors": [serialized([])] * 3}, "3 entries, and the server has 2 ranks"),
        (
            PAIR,
            {"load_format": None, "serialized_named_tensors": [serialized([("a", UP * n)]) for n in (1, 2)]},
            "different weights",
        ),
        ({f"{QUERY}.weight": DOWN}, {}, r"has the shape \(2, 16\)"),
        ({f"{QUERY}.lora_B": UP}, {"weight_update_mode": "lora_merge"}, "updates no LoRA layer"),
        ({"peft.q.lora_A": DOWN, "peft.q.lora_B": UP}, {"weight_update_mode": "lora_merge"}, "updates no LoRA layer"),
        (dict(zip(PAIR, (UP, DOWN), strict=True)), {"weight_update_mode": "lora_merge"}, "does not fit"),
    ],
)
def test_an_update_that_sglang_rejects(tensors, fields, words, server):
    with pytest.raises(Rejected, match=words):
        server.update(tensors, **fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"seed": -1}, "seed"),
        ({"seed": ...}, "seed"),
        ({"seed": [1]}, "seed"),
        ({"prompt": ...}, "prompt"),
        ({"height": 0}, "height"),
        ({"guidance_scale": -1}, "guidance_scale"),
        ({"num_outputs_per_prompt": 0}, "num_outputs_per_prompt"),
        ({"rollout_sde_type": "flow"}, "rollout_sde_type"),
        ({"rollout_noise_level": None}, "rollout_noise_level"),
        ({"rollout_noise_level": 0}, "draws no noise"),
        ({"extra_sampling_params": {"guidance_scale2": 3}}, "guidance_scale2"),
        ({"extra_sampling_params": {"seed": [1, 2]}}, "2 seeds for 1 outputs"),
    ],
)
def test_a_request_that_sglang_rejects(fields, words, server):
    with pytest.raises(Rejected, match=words):
        server.generate(**fields)


def test_a_parameter_that_the_engine_cannot_follow_is_not_ignored(server):
    with pytest.raises(NotSupported, match="guidance_rescale"):
        server.generate(extra_sampling_params={"guidance_rescale": 0.7})


@pytest.mark.parametrize(
    ("fields", "absent"),
    [
        ({}, set()),
        ({"rollout_return_denoising_env": False}, {"denoising_env"}),
        ({"rollout_return_dit_trajectory": ...}, {"dit_trajectory"}),
        ({"rollout_debug_mode": False}, {"rollout_debug_tensors"}),
        ({"rollout": False}, {"denoising_env", "dit_trajectory", "rollout_debug_tensors", "rollout_log_probs"}),
    ],
)
def test_a_response_has_only_what_was_asked_for(fields, absent, server):
    (response,) = server.generate(**fields)
    assert {name for name, value in response.items() if value is None} - {
        "inference_time_s",
        "peak_memory_mb",
    } == absent


def test_the_trajectory_ends_at_time_0_and_is_cut_to_the_steps_that_are_asked_for(server):
    whole, cut = (server.generate(rollout_return_step_indices=kept)[0] for kept in (None, [1, 2]))
    times = tensor(whole["dit_trajectory"]["timesteps"])
    assert (len(times), times[-1]) == (5, 0)
    assert tensor(cut["dit_trajectory"]["timesteps"]).equal(times[1:3])
    assert [len(tensor(wire)) for wire in (cut["dit_trajectory"]["latents"], cut["rollout_log_probs"])] == [2, 4]


def test_what_a_request_leaves_out_is_the_models_default_and_extra_parameters_win(server):
    server.generate(guidance_scale=..., guidance_scal=1.0, extra_sampling_params={"rollout_noise_level": 0.2})
    request = server.sampler.trace.first(Served).request
    assert (request.guidance_scale, request.noise_level) == (4.0, 0.2)


@pytest.mark.parametrize("kind", ["sde", "cps"])
@pytest.mark.parametrize("no_const", [True, False])
def test_the_log_prob_is_a_bare_square_under_no_const_and_else_a_density(kind, no_const, server):
    (response,) = server.generate(rollout_sde_type=kind, rollout_log_prob_no_const=no_const)
    debug = {name: tensor(wire)[1] for name, wire in response["rollout_debug_tensors"].items()}
    std, move = debug["rollout_noise_std_devs"].item(), tensor(response["dit_trajectory"]["latents"])[2]
    square = (move - debug["rollout_prev_sample_means"]).square().mean().item()
    expected = -square if no_const else -square / (2 * std**2) - math.log(std * math.sqrt(2 * math.pi))
    assert tensor(response["rollout_log_probs"])[1].item() == pytest.approx(expected, rel=1e-5)


def test_the_router_needs_a_server_that_is_added_and_awake(server):
    with pytest.raises(Rejected, match="no server was added"):
        server.post("/rollout/generate", ASKED, port=9)
    server.post("/add_worker?url=http://127.0.0.1:1", port=9)
    assert len(server.post("/rollout/generate", ASKED, port=9)) == 1
    with pytest.raises(Rejected, match="no route POST /update_weight"):
        server.post("/update_weight")
    server.post("/release_memory_occupation")
    with pytest.raises(Rejected, match="memory is released"):
        server.post("/rollout/generate", ASKED, port=9)


@pytest.mark.usefixtures("server")
def test_an_option_is_the_servers_only_if_a_release_or_the_installed_sglang_has_it(tmp_path, monkeypatch):
    (folder := tmp_path / "sglang/multimodal_gen").mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("raise RuntimeError('needs a GPU')")
    (folder / "server_args.py").write_text('parser.add_argument("--of-a-fork")')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "sys.argv", ["train.py", "--sglang-dit-precision", "--sglang-dit-presicion", "--sglang-of-a-fork"]
    )
    library.ServerArgs.add_cli_args(parser := ArgumentParser())
    parsed, rejected = parser.parse_known_args(["--dit-precision", "bf16", "--of-a-fork", "--dit-presicion"])
    assert (parsed.dit_precision, parsed.of_a_fork, rejected) == ("bf16", True, ["--dit-presicion"])
