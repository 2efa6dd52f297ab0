"""The server on loopback, through the official client."""

import base64
import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import openai
import pydantic
import pytest
import torch
from huggingface_hub.utils import httpx
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from peft import LoraConfig, get_peft_model
from prometheus_client.parser import text_string_to_metric_families

import tiny
from pixelvl.generation.batches import answer_batch, generate_responses
from pixelvl.loading import load_for_inference, load_model
from pixelvl.serving import serve
from pixelvl.serving.app import create_app
from pixelvl.serving.scheduling import RequestScheduler
from pixelvl.serving.served_models import load_served_models
from pixelvl.serving.server import DrainingServer
from pixelvl.serving.worker import EngineWorker
from pixelvl.tasks import ClassificationTask
from pixelvl.tasks.storage import TASK_FILE, serialize_task
from pixelvl_core.errors import InputError

KEY = "a-key"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
IMAGES = [tiny.create_image(), tiny.create_image(40, 90, 1)]


def to_data_url(image):
    image.save(buffer := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def create_messages(text="What colour is it?", *images):
    urls = [image if isinstance(image, str) else to_data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@contextmanager
def run_app(location, adapters=None, max_backlog=256, **options):
    """Yield a client. Its `ask` creates a completion, and its `step_sizes` has the batch size of each forward pass."""
    worker = EngineWorker(partial(load_served_models, location, "tiny", adapters or {}, {"device": "cpu"}))
    with (
        closing(RequestScheduler(worker, max_backlog)) as scheduler,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = DrainingServer(create_app(scheduler, KEY, 6, 1 << 20, **options), scheduler, 1)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = openai.OpenAI(base_url=f"{root}/v1", api_key=KEY, max_retries=0)
        client.ask, client.root, client.served = (
            partial(client.chat.completions.create, model="tiny"),
            root,
            worker.models,
        )
        client.engine, client.step_sizes = worker.models["tiny"].engine, []
        client.head, client.tokenizer = client.engine.model.model.lm_head, client.engine.model.processor.tokenizer
        client.head.register_forward_hook(lambda _, args, output: client.step_sizes.append(len(output)))
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client(uvu_dir):
    with run_app(uvu_dir) as client:
        yield client


def get_text(completion):
    return completion.choices[0].message.content


@contextmanager
def suppress_stop_token(client):
    """The model never stops, and takes 10 ms for each step."""
    stop_id = torch.tensor(client.tokenizer.eos_token_id)
    with client.head.register_forward_hook(
        lambda _, args, output: time.sleep(0.01) or output.index_fill(-1, stop_id, -1e4)
    ):
        yield


@pytest.mark.parametrize("kind", ["adapter", "haplo_dir", "qwen3_vl", "qwen3_5", "qwen4", "gemma4"])
def test_concurrent_conversations_are_batched_and_match_single_ones(request, stock_dir, tuned_dirs, kind):
    model = tuned_dirs[1] if kind == "adapter" else request.getfixturevalue(kind) if "_dir" in kind else stock_dir(kind)
    turns = [("Hi", IMAGES[:1]), ("What colour is it?", IMAGES[:1]), ("Both?", IMAGES), ("Hello", [])]
    conversations = [tiny.create_conversation(*turn) for turn in turns]
    conversations.append([*tiny.create_conversation("Hi", IMAGES[:1], "red"), *tiny.create_conversation("Sure?")])
    requests = [create_messages(question, *images) for question, images in turns]
    requests.append([*requests[0], {"role": "assistant", "content": "red"}, *create_messages("Sure?")])
    loaded, limits = load_for_inference(model, device="cpu"), [8, 12, 10, 11, 9]
    expected = [
        generate_responses(*loaded, [conversation], max_new_tokens=limit)[0]
        for conversation, limit in zip(conversations, limits, strict=True)
    ]
    with run_app(model) as client, ThreadPoolExecutor(5) as threads:
        client.head.register_forward_hook(lambda *_: time.sleep(0.03))
        actual = list(
            threads.map(lambda messages, limit: client.ask(messages=messages, max_tokens=limit), requests, limits)
        )
    assert max(client.step_sizes) > 1
    for completion, reference, conversation in zip(actual, expected, conversations, strict=True):
        message, usage = completion.choices[0].message, completion.usage
        assert (message.content, getattr(message, "reasoning_content", "")) == (reference.answer, reference.reasoning)
        assert usage.prompt_tokens == tiny.encode_conversations(loaded[1], conversation)["input_ids"].shape[1]
        assert usage.completion_tokens == len(reference.token_ids)


def test_adapters_share_the_base_weights_and_answer_as_if_loaded_alone(tuned_dirs):
    base = json.loads((tuned_dirs[1] / "adapter_config.json").read_text())["base_model_name_or_path"]
    conversation = tiny.create_conversation("Hi", IMAGES[:1])
    expected = {
        name: generate_responses(
            *load_for_inference(location, device="cpu"), [conversation], max_new_tokens=1, logprobs=True
        )
        for name, location in (("tiny", base), ("a", tuned_dirs[1]), ("b", tuned_dirs[1]))
    }
    with run_app(base, {"a": tuned_dirs[1], "b": tuned_dirs[1]}) as client, ThreadPoolExecutor(3) as threads:
        ask = partial(client.ask, messages=create_messages("Hi", IMAGES[0]), max_tokens=1, logprobs=True)
        actual = list(threads.map(lambda name: ask(model=name).choices[0].logprobs.content[0].logprob, expected))
        assert [model.id for model in client.models.list()] == ["tiny", "a", "b"]
        addresses = [
            {weight.data_ptr() for weight in model.engine.model.model.parameters() if weight.ndim > 1}
            for model in client.served.values()
        ]
    assert actual == pytest.approx([completions[0].tokens[0].log_prob for completions in expected.values()], abs=1e-4)
    assert abs(actual[0] - actual[1]) > 1e-3 and addresses[0] <= addresses[1] & addresses[2]


def test_adapter_with_trained_biases_leaves_the_base_unchanged(uvu_dir, tmp_path):
    adapter = get_peft_model(load_model(uvu_dir), LoraConfig(target_modules=["q_proj"], bias="lora_only"))
    for name, weight in adapter.named_parameters():
        if weight.requires_grad and name.endswith("bias"):
            weight.data += 1
    adapter.save_pretrained(tmp_path)
    served = load_served_models(uvu_dir, "base", {"tuned": tmp_path}, {"device": "cpu"})
    torch.testing.assert_close(served["base"].engine.model.model.state_dict(), load_model(uvu_dir).state_dict())


def test_parse_returns_a_pydantic_model_that_can_be_sent_back(client):
    class Receipt(pydantic.BaseModel):
        currency: Literal["EUR", "USD"]
        total: int = pydantic.Field(ge=0, le=999)
        is_paid: bool

    options = {"model": "tiny", "max_tokens": 99, "response_format": Receipt}
    message = client.chat.completions.parse(messages=create_messages(), **options).choices[0].message
    assert isinstance(message.parsed, Receipt)
    for reply in (message, message.model_dump()):
        assert client.chat.completions.parse(messages=[*create_messages(), reply, *create_messages()], **options)


def test_saved_task_supplies_the_prompt_and_the_grammar(uvu_dir, tmp_path):
    task = ClassificationTask(prompt="Which animal?", classes=("cat", "dog"))
    directory = shutil.copytree(uvu_dir, tmp_path / "model")
    (directory / TASK_FILE).write_text(json.dumps(serialize_task(task)))
    image_only = create_messages("", IMAGES[0])
    del image_only[0]["content"][-1]
    with run_app(directory) as client:
        implicit = client.ask(messages=image_only)
        explicit = client.ask(messages=create_messages(task.prompt, IMAGES[0]))
        assert get_text(implicit) == get_text(explicit) in task.classes and implicit.usage == explicit.usage
        assert get_text(client.ask(messages=create_messages("Why?", IMAGES[0]))) not in task.classes
        assert get_text(client.ask(messages=image_only, response_format={"type": "text"})) not in task.classes


def test_json_mode_regex_and_choices_restrict_the_answer(client):
    def ask(**fields):
        return get_text(client.ask(messages=create_messages(), max_tokens=40, extra_body=fields))

    closing_brace = client.tokenizer.convert_tokens_to_ids("}")
    assert json.loads(ask(response_format={"type": "json_object"}, logit_bias={closing_brace: 100})) == {}
    assert ask(structured_outputs={"regex": "[0-9]{3}"}).isdigit()
    assert ask(structured_outputs={"choice": ["cat", "dog"]}) in ("cat", "dog")


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_match_the_models_logits(client, stream):
    model = client.engine.model
    with torch.no_grad():
        logits = model.model(**model.encode_prompt(tiny.create_conversation("Hi")).inputs).logits[0, -1].double()
    logits[model.get_suppressed_token_ids({})] = -torch.inf
    expected = logits.log_softmax(0).topk(3)
    result = client.ask(messages=create_messages("Hi"), logprobs=True, top_logprobs=3, stream=stream)
    tokens = [token for part in (result if stream else [result]) for token in part.choices[0].logprobs.content]
    assert [token.logprob for token in tokens[0].top_logprobs] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert len(tokens) == 6 and tokens[0].logprob == tokens[0].top_logprobs[0].logprob
    answer = get_text(client.ask(messages=create_messages("Hi")))
    assert bytes(byte for token in tokens for byte in token.bytes).decode(errors="replace").strip() == answer


def test_choices_equal_single_requests_with_consecutive_seeds(client):
    ask = partial(client.ask, messages=create_messages("Hi", IMAGES[0]), temperature=1.5)
    expected = [get_text(ask(seed=seed)) for seed in range(5, 15)]  # more than the batch size
    completion, streamed = ask(seed=5, n=10), [""] * 10
    for chunk in ask(seed=5, n=10, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert [choice.message.content for choice in completion.choices] == streamed == expected
    assert len(set(expected)) == 10 and completion.usage.completion_tokens > 50


def test_null_and_default_values_change_nothing(client):
    messages = create_messages("Hi", IMAGES[0])
    expected = get_text(client.ask(messages=messages))
    nulls = dict.fromkeys(CompletionCreateParamsBase.__annotations__.keys() - {"messages"})
    assert get_text(client.ask(messages=messages, extra_body=nulls)) == expected
    messages[0]["name"], messages[0]["content"][0]["image_url"]["detail"] = "ada", "high"
    defaults = {"tools": [], "tool_choice": "auto", "store": False, "top_p": 0, "response_format": {"type": "text"}}
    defaults |= {"n": 1, "logprobs": False, "logit_bias": {}, "presence_penalty": 0, "modalities": ["text"], "stop": []}
    assert get_text(client.ask(messages=messages, **defaults)) == expected


def test_template_variables_switch_the_thinking_mode(stock_dir):
    loaded, conversation = load_for_inference(stock_dir("qwen3_5"), device="cpu"), tiny.create_conversation("Hi")
    with run_app(stock_dir("qwen3_5")) as client:
        for thinking in (True, False):
            expected = generate_responses(*loaded, [conversation], thinking=thinking, max_new_tokens=6)[0]
            variables = {"chat_template_kwargs": {"enable_thinking": thinking, "add_vision_id": False}}
            message = client.ask(messages=create_messages("Hi"), extra_body=variables).choices[0].message
            assert (message.content, getattr(message, "reasoning_content", "")) == (expected.answer, expected.reasoning)
            assert bool(expected.reasoning) == thinking
        for variables in ({"messages": "x"}, {"add_vision_id": "x %}{{ 1 }}"}):
            with pytest.raises(openai.BadRequestError):
                client.ask(messages=create_messages(), extra_body={"chat_template_kwargs": variables})


def test_short_request_overtakes_a_long_one_and_a_full_backlog_gets_429(uvu_dir):
    with run_app(uvu_dir, max_backlog=2) as client, suppress_stop_token(client):
        ask_long = partial(client.ask, messages=create_messages(), max_tokens=5000, stream=True)
        with ask_long():
            assert client.ask(messages=create_messages("Hi"), max_tokens=1).usage.completion_tokens == 1
            with ask_long(), pytest.raises(openai.RateLimitError):
                client.ask(messages=create_messages())
        assert len(client.step_sizes) < 1000
        assert httpx.get(f"{client.root}/health").json() == {"status": "ok"}
        assert httpx.get(f"{client.root}/metrics").status_code == 401
        families = text_string_to_metric_families(httpx.get(f"{client.root}/metrics", headers=HEADERS).text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["pixelvl_errors_total"] == values["pixelvl_request_seconds_count"] == 1


def test_large_images_are_shrunk_to_the_pixel_budget(uvu_dir, monkeypatch):
    monkeypatch.setattr("pixelvl.serving.served_models.MAX_DECODED_PIXELS", 2 * 64 * 64)
    with run_app(uvu_dir) as client:
        large, small = tiny.create_image(256, 256), tiny.create_image(64, 64)
        counts = [
            client.ask(messages=create_messages("Hi", image, image)).usage.prompt_tokens for image in (large, small)
        ]
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_video_of_16_frames_is_answered_as_in_python(haplo_dir, tmp_path):
    file = tiny.write_video(tmp_path / "clip.mp4", 16)
    conversation = tiny.create_conversation("Hi", videos=[str(file)])
    expected = answer_batch(*load_for_inference(haplo_dir, device="cpu"), [conversation], max_new_tokens=6)
    video = {"url": f"data:video/mp4;base64,{base64.b64encode(file.read_bytes()).decode()}"}
    messages = [
        {"role": "user", "content": [{"type": "video_url", "video_url": video}, {"type": "text", "text": "Hi"}]}
    ]
    with run_app(haplo_dir) as client:
        assert [get_text(client.ask(messages=messages))] == expected


def test_models_are_listed(client):
    assert [item.id for item in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


@contextmanager
def force_answer(client, answer):
    """The model writes this, and then its end token."""
    tokenizer = client.tokenizer
    ids = iter([*tokenizer.encode(answer), *[tokenizer.eos_token_id] * 9])
    with client.head.register_forward_hook(
        lambda _, args, output: output.index_fill(-1, output.new_tensor(next(ids)).long(), 1e4)
    ):
        yield len(tokenizer.encode(answer))


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (None, "Né à 5 END.\nRed"),
        ("Red ", "Né à 5 END.\n"),
        ("END", "Né à 5 "),
        (["x", ".\nR"], "Né à 5 END"),
        ("Reds", "Né à 5 END.\nRed"),
    ],
)
def test_stream_equals_the_completion_and_ends_at_a_stop_string(client, stop, expected):
    options = {"messages": create_messages(), "max_completion_tokens": 50, "stop": stop}
    with force_answer(client, " Né à 5 END.\nRed ") as length:
        completion = client.ask(**options)
    with force_answer(client, " Né à 5 END.\nRed "):
        *chunks, last = client.ask(**options, stream=True, stream_options={"include_usage": True})
    assert get_text(completion) == "".join(item.choices[0].delta.content or "" for item in chunks) == expected
    assert completion.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop" and len(chunks) > 3
    assert last.usage == completion.usage and (last.usage.completion_tokens == length + 1) == expected.endswith("Red")
    assert (
        get_text(
            client.ask(messages=[*create_messages(), completion.choices[0].message.model_dump(), *create_messages()])
        )
        is not None
    )


def test_seeded_sample_does_not_depend_on_the_batch(client):
    def sample(seed, **options):
        return get_text(client.ask(messages=create_messages(), **{"temperature": 1.5, "seed": seed, **options}))

    expected = [*map(sample, range(4))]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sample, range(4))) == expected and len(set(expected)) == 4
    assert sample(1, top_p=1e-6) == sample(2, temperature=0) == get_text(client.ask(messages=create_messages()))


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "other"}, 404, "This server has 'tiny'"),
        ({"n": 0}, 400, "n is invalid"),
        ({"logit_bias": {"99999": 1}}, 400, "token id 99999"),
        ({"top_logprobs": 2}, 400, "Set logprobs"),
        ({"store": True}, 400, "store is not supported"),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, 400, "cannot be enforced"),
        ({"extra_body": {"chat_template_kwargs": {"colour": 1}}}, 400, "no variable 'colour'"),
        ({"tools": [{"type": "function"}]}, 400, "tools is not supported"),
        ({"messages": [{"role": "assistant", "content": "Hi"}, *create_messages()]}, 400, "template refuses"),
        ({"extra_body": {"structured_outputs": {"json": {"maximum": 10**30}}}}, 400, "cannot be enforced"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, 400, "last message"),
        ({"messages": create_messages("Hi", "data:image/png;base64,AAAA")}, 400, "not an image file"),
        ({"messages": create_messages("Hi", "data:image/png;base64,AAAA"), "stream": True}, 400, "not an image file"),
        ({"messages": create_messages("Hi", *IMAGES * 17)}, 400, "limit is 32"),
        ({"messages": create_messages("q " * 40_000)}, 400, "context holds"),
        ({"messages": create_messages("q" * (2 << 20))}, 413, "--max-request-mb"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "API key"),
    ],
)
def test_errors_have_openai_format_and_the_server_continues(client, options, status, message):
    with pytest.raises(openai.APIStatusError) as caught:
        client.ask(**{"messages": create_messages(), **options})
    assert caught.value.status_code == status and message in caught.value.body["message"]
    assert client.ask(messages=create_messages()).usage.completion_tokens == 6


def test_a_body_without_a_length_is_limited_too(client):
    assert (
        httpx.post(
            f"{client.base_url}chat/completions", content=iter([b" " * (1 << 20)] * 2), headers=HEADERS
        ).status_code
        == 413
    )


def test_no_path_is_read_and_no_url_fetched_unless_allowed(client, uvu_dir, tmp_path):
    IMAGES[0].save(file := tmp_path / "a.png")
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/a.png"
        with run_app(uvu_dir, allow_urls=True) as allowing:
            for used_client, name in (
                (client, url),
                (client, str(file)),
                (allowing, str(file)),
                (allowing, file.as_uri()),
            ):
                with pytest.raises(openai.BadRequestError, match="not a data URL"):
                    used_client.ask(messages=create_messages("Hi", name))
            assert not requested_paths
            assert get_text(allowing.ask(messages=create_messages("Hi", url))) == get_text(
                client.ask(messages=create_messages("Hi", IMAGES[0]))
            )
        files.shutdown()


def test_failed_request_does_not_affect_others(client):
    expected = get_text(client.ask(messages=create_messages()))
    with ThreadPoolExecutor(2) as threads:
        bad, good = (
            threads.submit(client.ask, messages=item) for item in (create_messages("Hi", "data:,x"), create_messages())
        )
    assert isinstance(bad.exception(), openai.BadRequestError) and get_text(good.result()) == expected
    with (
        client.head.register_forward_hook(lambda *_: {}["/secret"]),
        pytest.raises(openai.InternalServerError) as caught,
    ):
        client.ask(messages=create_messages())
    assert "secret" not in str(caught.value) and get_text(client.ask(messages=create_messages())) == expected


@pytest.mark.parametrize("stream", [True, False])
def test_disconnect_aborts_the_request(client, stream):
    with suppress_stop_token(client):
        client.step_sizes.clear()
        if stream:
            with client.ask(messages=create_messages(), max_tokens=5000, stream=True) as chunks:
                next(chunks)
        else:
            with pytest.raises(openai.APITimeoutError):
                client.ask(messages=create_messages(), max_tokens=5000, timeout=0.3)
        while client.engine.unfinished_count:
            time.sleep(0.01)
    assert len(client.step_sizes) < 1000


def test_another_address_than_loopback_needs_a_key(uvu_dir, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)  # so that nothing listens, whatever happens
    with pytest.raises(InputError, match="PIXELVL_API_KEY"):
        serve(uvu_dir, host="0.0.0.0")


@pytest.mark.slow
def test_command_serves_an_adapter_and_drains_on_sigterm(tuned_dirs):
    command = [sys.executable, "-m", "pixelvl", "serve", tuned_dirs[1], "--port", "0", "--max-new-tokens", "3"]
    command += ["--drain-seconds", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "Serving" in line).split()[3].rstrip(".")
            assert url.startswith("http://127.0.0.1:")
            answer = httpx.post(f"{url}/chat/completions", json={"messages": create_messages("Hi", IMAGES[0])}).json()
            assert answer["usage"]["completion_tokens"] == 3 and json.dumps(answer["model"]) == '"lora"'
            assert httpx.get(f"{url}/models", headers={"Host": "other.example"}).status_code == 400
            assert httpx.post(f"{url}/chat/completions", content=b"{}").status_code == 415
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            options = {"model": "lora", "messages": create_messages(), "logit_bias": {"100": 100}, "stream": True}
            endless = client.chat.completions.create(max_tokens=4000, n=128, **options)
            process.terminate()
            with pytest.raises(openai.APIError, match="server stopped"):
                for _ in endless:
                    pass
            assert process.wait() == -signal.SIGTERM and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_shutdown_lets_a_running_request_finish(uvu_dir):
    with ThreadPoolExecutor(1) as threads, run_app(uvu_dir) as client:
        client.head.register_forward_hook(lambda *_: time.sleep(0.05))
        chunks = threads.submit(list, client.ask(messages=create_messages(), stream=True))
    assert chunks.result()[-1].choices[0].finish_reason == "length"
