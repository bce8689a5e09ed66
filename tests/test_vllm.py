"""Tests the stand-in for vLLM without a trainer. A fixed list of tokens takes the planner's place."""

import json
import math
import random
from types import SimpleNamespace

import pytest

pytest.importorskip("transformers")

import torch
from PIL import Image
from transformers import AutoProcessor

from tests.small_files import gemma3_files, text_files
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.contract.trace.language import Generated
from trainconform.fixtures.checkpoints.language.store import Checkpoints
from trainconform.fixtures.hosting import link
from trainconform.fixtures.samplers.language.drawing import Drawing
from trainconform.fixtures.samplers.language.mismatch import Mismatch, mismatch_for
from trainconform.fixtures.samplers.language.vllm.arguments import FlexibleArgumentParser, Serve
from trainconform.fixtures.samplers.language.vllm.engines import LLM, Served
from trainconform.fixtures.samplers.language.vllm.requests import SamplingParams
from trainconform.fixtures.samplers.language.vllm.server import Server
from trainconform.fixtures.taps.images import ImageTap
from trainconform.reference import corrections

PROMPT, PLANNED = {"prompt_token_ids": list(range(20, 40))}, (50, 51, 52)
NORM = "model.norm.weight"


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("vllm")
    text_files(root / "model")
    return Checkpoints(root / "tiny", root, 0, {}, None, lambda: None).tiny("./model")[0]


@pytest.fixture(autouse=True)
def heard(checkpoint, monkeypatch):
    """Replaces the observer, and gives the list of the requests and events that reach it."""
    events = []

    def call_observer(message, *arguments):
        events.extend(arguments)
        return (0, [PLANNED] * len(arguments[0].prompts)) if message == "plan" else Mismatch(0.0)

    def refuse(why):
        raise Refused(why)

    monkeypatch.setattr(link, "call_observer", call_observer)
    monkeypatch.setattr(link, "refuse", refuse)
    host = SimpleNamespace(code=SimpleNamespace(current_line=lambda: None))
    monkeypatch.setattr(Served, "drawing", Drawing(host, None, lambda name: checkpoint, lambda: None), raising=False)
    return events


def log_probs(llm, **params):
    (answer,) = llm.generate(PROMPT, SamplingParams(logprobs=0, **params))
    return [place[token].logprob for place, token in zip(answer.outputs[0].logprobs, PLANNED, strict=True)]


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner.model


@pytest.mark.parametrize("params", [{"temperature": 2.5}, {"top_p": 0}, {"n": 2, "temperature": 0}, {"stop": [""]}])
def test_what_vllm_refuses_is_refused(params):
    with pytest.raises(ValueError, match="vLLM takes no"):
        SamplingParams(**params)


def test_a_prompt_must_leave_room():
    assert LLM("model").llm_engine.model_config.max_model_len > 20
    with pytest.raises(ValueError, match="no room"):
        LLM("model", max_model_len=20).generate(PROMPT)


def test_an_engine_processes_an_image_with_its_own_options_and_not_the_trainers(tmp_path, monkeypatch):
    gemma3_files(tmp_path / "gemma")
    folder = Checkpoints(tmp_path / "tiny", tmp_path, 0, {}, None, lambda: None).tiny("./gemma")[0]
    host = SimpleNamespace(
        code=SimpleNamespace(current_line=lambda: None),
        patch=lambda owner, name, value, why: monkeypatch.setattr(owner, name, value),
    )
    monkeypatch.setattr(Served, "drawing", Drawing(host, ImageTap(host), lambda name: folder, lambda: None))
    processor = AutoProcessor.from_pretrained(folder, do_normalize=False)
    image = Image.new("RGB", (40, 30), (200, 30, 90))
    text = f"{processor.boi_token}What is this?"
    processor(text=[text], images=[[image]], add_special_tokens=False)
    tokens = processor.tokenizer.encode(text, add_special_tokens=False)

    def log_prob_under(llm, **options):
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}, "mm_processor_kwargs": options}
        (answer,) = llm.generate(prompt, SamplingParams(logprobs=0))
        return answer.outputs[0].logprobs[0][PLANNED[0]].logprob

    parser = Serve().subparser_init(FlexibleArgumentParser().add_subparsers())
    parsed = parser.parse_args(["model", "--mm_processor_kwargs", '{"do_normalize": false}'])
    usual, unnormalized = LLM("model"), LLM("model", mm_processor_kwargs=parsed.mm_processor_kwargs)
    assert log_prob_under(usual) == log_prob_under(unnormalized, do_normalize=True)
    assert log_prob_under(usual) != log_prob_under(usual, do_normalize=False) == log_prob_under(unnormalized)


def test_only_processed_log_probs_follow_the_request():
    raw, processed = LLM("model"), LLM("model", logprobs_mode="processed_logprobs")
    assert log_probs(raw, temperature=0.5, top_p=0.8) == log_probs(processed) != log_probs(processed, temperature=0.5)
    gains = torch.tensor(log_probs(processed, top_p=0.8)) - torch.tensor(log_probs(processed))
    assert gains.tolist() == pytest.approx([-math.log(0.8)] * 3, abs=0.01)


def test_the_likeliest_tokens_come_beside_the_sampled_one():
    llm = LLM("model")
    place = llm.generate(PROMPT, SamplingParams(logprobs=2))[0].outputs[0].logprobs[0]
    assert [entry.rank for entry in place.values()] == [3, 1, 2] and next(iter(place)) == PLANNED[0]
    with pytest.raises(ValueError, match="max_logprobs is 20"):
        llm.generate(PROMPT, SamplingParams(logprobs=21))


@pytest.mark.parametrize("level", [0, 1, 2])
def test_only_the_deepest_sleep_loses_the_weights(level):
    llm = LLM("model", enable_sleep_mode=True)
    before = log_probs(llm)
    llm.sleep(level)
    with pytest.raises(Refused, match="never answers"):
        llm.generate(PROMPT)
    llm.wake_up()
    assert (log_probs(llm) == before) == (level < 2)
    llm.collective_rpc("reload_weights")
    assert log_probs(llm) == before


def test_weights_that_sleep_take_no_others():
    llm = LLM("model", enable_sleep_mode=True)
    llm.sleep(2)
    llm.wake_up(["kv_cache"])
    with pytest.raises(Refused, match="released"):
        model_of(llm).load_weights([(NORM, dict(model_of(llm).named_parameters())[NORM])])


def test_a_prefix_is_stale_until_the_cache_is_reset(heard):
    llm = LLM("model")
    llm.generate(PROMPT)
    model_of(llm).load_weights([(NORM, 2 * dict(model_of(llm).named_parameters())[NORM])])
    llm.generate(PROMPT)
    llm.reset_prefix_cache()
    llm.generate(PROMPT)
    assert [event.has_a_stale_prefix for event in heard if isinstance(event, Generated)] == [False, True, False]


def test_equal_prompts_with_one_seed_share_their_noise(heard):
    LLM("model").generate([PROMPT] * 3, [SamplingParams(seed=1), SamplingParams(seed=1), SamplingParams(seed=2)])
    first, second, third = (event.random_state for event in heard if hasattr(event, "random_state"))
    assert first == second != third


def test_the_server_takes_weights_only_within_an_update(checkpoint):
    server, width = Server("model"), json.loads((checkpoint / "config.json").read_bytes())["hidden_size"]

    def post(route, **body):
        status, answer = server.answer(route, json.dumps(body).encode())
        return json.loads(answer) if status == 200 else status

    def sampled():
        (choice,) = post("/v1/completions", prompt=[PROMPT["prompt_token_ids"]], logprobs=0)["choices"]
        return choice["logprobs"]["token_logprobs"]

    update = {"names": [NORM], "dtype_names": ["float32"], "shapes": [[width]]}
    server.broadcast([(NORM, torch.zeros(width))], None)
    assert post("/update_weights", update_info=update) == 400 and len(set(sampled())) == 3
    post("/start_weight_update")
    post("/update_weights", update_info=update)
    post("/finish_weight_update")
    assert len(set(sampled())) == 1, "without its last norm, the model finds all tokens equally likely"


@pytest.mark.parametrize(("level", "length"), [("token", 8), ("sequence", 8), ("sequence", 160)])
def test_some_importance_weights_lie_beyond_each_bound_and_most_within(level, length):
    recipe, draw = TokenRecipe(correction=level, correction_bounds=(0.5, 3.0)), random.Random(0)
    errors = [mismatch_for(recipe).errors(tuple(draw.choices(range(2000), k=length))) for _ in range(200)]
    weights = [corrections.weights([0.0] * length, sampled, recipe)[0] for sampled in errors]
    assert min(weights.count(0.5), weights.count(3.0)) > 10 and sum(0.5 < weight < 3 for weight in weights) > 90


def test_rounding_may_carry_an_importance_weight_across_its_bound():
    recipe = TokenRecipe(correction="token", correction_bounds=(0.0, 2.0), beyond_bounds="zero")
    within, on_the_edge, beyond = corrections.ranges([0.0, 0.7, 1.0], [0.0] * 3, recipe, 0.1)
    assert within == pytest.approx((0.905, 1.105), abs=1e-3) and on_the_edge == (0.0, 2.0) and beyond == (0.0, 0.0)
