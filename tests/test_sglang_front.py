"""Tests the stand-in for sglang's language server, with a planner in this process in place of the observer."""

import json
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from trainconform.contract.trace.language import Generated, Requested  # noqa: E402
from trainconform.fixtures.checkpoints.language.store import Checkpoints  # noqa: E402
from trainconform.fixtures.hosting import link  # noqa: E402
from trainconform.fixtures.jobs.stand_ins import ipc  # noqa: E402
from trainconform.fixtures.samplers.buckets import FlattenedTensorBucket  # noqa: E402
from trainconform.fixtures.samplers.language.drawing import Drawing  # noqa: E402
from trainconform.fixtures.samplers.language.planner import Planner, SamplingPlan  # noqa: E402
from trainconform.fixtures.samplers.language.sglang import web  # noqa: E402
from trainconform.fixtures.samplers.language.sglang.arguments import ServerArgs  # noqa: E402
from trainconform.fixtures.samplers.language.sglang.broadcasts import Sender  # noqa: E402
from trainconform.fixtures.samplers.language.sglang.router import Router  # noqa: E402
from trainconform.fixtures.samplers.language.sglang.server import Server  # noqa: E402
from trainconform.fixtures.samplers.language.sglang.tensors import MultiprocessingSerializer  # noqa: E402

PROMPT = list(range(20, 44))
NORM = "model.norm.weight"


class Ended(BaseException):
    """This is raised, with the outcome, where a real run would have been ended."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tiny")
    return Checkpoints(scratch, scratch, 0, {}, None, lambda: None).tiny("/absent/model").folder


@pytest.fixture(scope="module")
def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def planner(monkeypatch, tmp_path):
    made, lock = Planner(SamplingPlan(0, 1)), threading.Lock()
    made.all_are_waiting, made.before_delivering = True, lambda: None

    def call_observer(message, *arguments):
        if message == "deliver":
            made.before_delivering()
        with lock:
            return (
                SimpleNamespace(errors=lambda tokens: [0.0] * len(tokens))
                if message == "mismatch"
                else made.answer(message, arguments)
            )

    def end(outcome):
        raise Ended(str(outcome))

    made.host = SimpleNamespace(
        code=SimpleNamespace(current_line=lambda: None),
        patch=lambda owner, name, value, why: monkeypatch.setattr(owner, name, value),
    )
    for name, value in {"call_observer": call_observer, "end": end, "host": lambda: made.host}.items():
        monkeypatch.setattr(link, name, value)
    ipc.install(made.host, tmp_path)
    return made


@pytest.fixture
def start(planner, folder):
    def start(**options):
        drawing = Drawing(planner.host, None, lambda name: folder, lambda: None)
        server = Server(drawing, ServerArgs(dtype="float32", **options))

        def post(route, **body):
            return server.answer(web.Call("POST", route, body))

        post.server = server
        return post

    return start


def generate(post, **params):
    return post("/generate", input_ids=PROMPT, sampling_params={"max_new_tokens": 12, **params}, return_logprob=True)


def is_drawn_from(answer, folder, weights, temperature=1.0):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict(weights)
    tokens = answer["output_ids"]
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    right = (logits / temperature).log_softmax(1)[range(len(tokens)), tokens]
    got = torch.tensor([value for value, _, _ in answer["meta_info"]["output_token_logprobs"]])
    return torch.allclose(got, right, atol=1e-4)


def packed(named):
    bucket = FlattenedTensorBucket(named_tensors=list(named.items()))
    return {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}


def send(post, *by_worker, **more):
    sent = [MultiprocessingSerializer.serialize(packed(named), output_str=True) for named in by_worker]
    post("/update_weights_from_tensor", serialized_named_tensors=sent, load_format="flattened_bucket", **more)


def test_log_probs_are_at_the_temperature_and_before_top_p(start, planner, folder, weights):
    answer = generate(start(), temperature=0.6, top_p=0.5)
    assert is_drawn_from(answer, folder, weights, 0.6) and not is_drawn_from(answer, folder, weights)
    decoding = planner.trace.first(Requested).decoding
    assert (decoding.temperature, decoding.top_p, decoding.top_k) == (0.6, 0.5, 0)


def test_a_sample_ends_at_its_end_token_or_its_budget(start, folder):
    tokenizer, post = transformers.AutoTokenizer.from_pretrained(folder), start()
    by_ending = {answer["meta_info"]["finish_reason"]["type"]: answer for answer in generate(post, n=8)}
    assert len(by_ending["length"]["output_ids"]) == 12
    assert by_ending["stop"]["output_ids"][-1] == tokenizer.eos_token_id
    untrimmed = generate(post, n=8, no_stop_trim=True, skip_special_tokens=False)
    assert any(answer["text"].endswith(tokenizer.eos_token) for answer in untrimmed)
    assert all(tokenizer.eos_token not in one["text"] for one in generate(post, n=8, skip_special_tokens=False))


@pytest.mark.parametrize(
    "params", [{"top_p": 0}, {"top_k": 0}, {"temperature": -1}, {"max_tokens": 5}, {"max_new_tokens": 41}]
)
def test_what_sglang_rejects_is_rejected_and_ends_a_job_that_keeps_asking(params, start):
    post = start(context_length=64)
    for _ in range(2):
        with pytest.raises(web.Rejected):
            generate(post, **params)
    with pytest.raises(Ended, match="again and again"):
        generate(post, **params)


def test_an_abort_keeps_the_tokens_so_far_and_nothing_is_flushed_or_released_meanwhile(start, planner):
    post = start()

    def meanwhile():
        assert post("/v1/loads")["loads"][0]["num_running_reqs"] == 1
        with pytest.raises(web.Rejected):
            post("/flush_cache")
        with pytest.raises(Ended, match="under way"):
            post("/release_memory_occupation")
        post("/abort_request", abort_all=True)

    planner.before_delivering = meanwhile
    answer = generate(post, min_new_tokens=10)
    assert answer["meta_info"]["finish_reason"]["type"] == "abort" and 0 < len(answer["output_ids"]) < 10
    assert post("/v1/loads")["loads"][0]["num_running_reqs"] == 0


def test_a_paused_server_holds_requests_back(start):
    post = start()
    post("/pause_generation")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generate, post)
        with pytest.raises(TimeoutError):
            answer.result(0.2)
        post("/continue_generation")
        assert answer.result(60)["output_ids"]


@pytest.mark.parametrize("keeps_a_copy", [False, True])
def test_released_weights_are_gone_until_they_are_sent_again(keeps_a_copy, start, folder, weights):
    post = start(enable_memory_saver=True, enable_weights_cpu_backup=keeps_a_copy)
    post("/release_memory_occupation")
    with pytest.raises(Ended, match="released"):
        send(post, weights)
    post("/resume_memory_occupation", tags=["weights"])
    with pytest.raises(Ended, match="released"):
        generate(post)
    with pytest.raises(Ended, match="has not released"):
        post("/resume_memory_occupation", tags=["weights"])
    post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert is_drawn_from(generate(post), folder, weights) == keeps_a_copy
    send(post, weights)
    assert is_drawn_from(generate(post), folder, weights)


def test_each_worker_takes_its_share_from_what_it_is_sent(start, folder, weights):
    post, doubled = start(tp_size=2), {NORM: 2 * weights[NORM]}
    send(post, doubled, {"no.such.weight": weights[NORM]})
    half = torch.cat([doubled[NORM][:16], weights[NORM][16:]])
    assert is_drawn_from(generate(post), folder, weights | {NORM: half})
    with pytest.raises(Ended, match="2 workers"):
        send(post, doubled)
    with pytest.raises(Ended, match="shape"):
        send(post, *[{NORM: weights[NORM][:-1]}] * 2)


def test_a_tensor_is_read_when_the_server_is_asked_and_not_when_it_was_packed(start, folder, weights):
    post, tensor = start(), weights[NORM].clone()
    sent = MultiprocessingSerializer.serialize([(NORM, tensor)], output_str=True)
    tensor *= 3
    post("/update_weights_from_tensor", serialized_named_tensors=[sent])
    assert is_drawn_from(generate(post), folder, weights | {NORM: tensor})


@pytest.mark.parametrize("flushes", [False, True])
def test_a_prefix_outlives_its_weights_unless_the_cache_is_flushed(flushes, start, planner, weights):
    generate(post := start())
    send(post, {NORM: 2 * weights[NORM]}, flush_cache=flushes)
    generate(post)
    assert [event.has_a_stale_prefix for event in planner.trace.all(Generated)] == [False, not flushes]


def test_weights_arrive_by_broadcast_and_must_be_as_announced(start, folder, weights):
    post, doubled = start(tp_size=2), 2 * weights[NORM]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    announced = {"names": [NORM], "dtypes": ["float32"], "shapes": [[32]], "group_name": "sync"}
    with pytest.raises(Ended, match="has not joined"):
        post("/update_weights_from_distributed", **announced)
    with ThreadPoolExecutor() as pool:
        pool.submit(
            post, "/init_weights_update_group", master_port=port, rank_offset=1, world_size=3, group_name="sync"
        )
        sender = Sender(port, "sync", 3)
    sender.broadcast([doubled], None)
    post("/update_weights_from_distributed", **announced)
    assert is_drawn_from(generate(post), folder, weights | {NORM: doubled})
    sender.broadcast([doubled.bfloat16()], None)
    with pytest.raises(Ended, match="is announced as"):
        post("/update_weights_from_distributed", **announced)


def test_the_checker_finds_a_weight_that_was_not_sent_and_a_folder_brings_it(start, weights, tmp_path):
    post = start()
    for action in ("snapshot", "reset_tensors"):
        post("/weights_checker", action=action)
    send(post, {name: tensor for name, tensor in weights.items() if name != NORM})
    with pytest.raises(web.Rejected, match=NORM):
        post("/weights_checker", action="compare")
    save_file({NORM: weights[NORM]}, tmp_path / "part.safetensors")
    post("/update_weights_from_disk", model_path=str(tmp_path), weight_version="7")
    assert post("/weights_checker", action="compare")["success"] and post("/model_info")["weight_version"] == "7"


def test_the_router_deals_requests_to_every_server_over_http(start):
    def ask(url, body):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, json.dumps(body).encode()) as reply:
            return json.load(reply)

    with ExitStack() as stack:

        def listening(answer):
            listener = stack.enter_context(web.Listener(0, answer))
            threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
            stack.callback(listener.shutdown)
            return f"http://127.0.0.1:{listener.server_address[1]}"

        router, request = listening(Router().answer), {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 12}}
        with pytest.raises(HTTPError, match="503"):
            ask(f"{router}/generate", request)
        for version in "ab":
            ask(f"{router}/workers", {"url": listening(start(weight_version=version).server.answer)})
        assert {ask(f"{router}/generate", request)["meta_info"]["weight_version"] for _ in "ab"} == {"a", "b"}
        with pytest.raises(HTTPError, match="400"):
            ask(f"{router}/generate", request | {"sampling_params": {"top_p": 2}})
