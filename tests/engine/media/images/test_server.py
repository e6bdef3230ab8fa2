"""Images and embeddings through the front door."""

import base64
import json
import subprocess
import sys

import pytest
import torch

from benchmarks.servers import serve, wait_for
from tests.engine.media.images.models import data_url, file_of, picture, saved_tensor
from tests.server.conftest import refusal

CHAT, PNG = "/v1/chat/completions", file_of(picture(0))
FLAGS = ("--device", "cpu", "--num-gpu-blocks-override", "160", "--served-model-name", "tiny")


@pytest.fixture(scope="module")
def server(qwen):
    flags = ("--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", qwen)
    flags += ("--hf-overrides.max_position_embeddings", "2500")
    with serve(
        qwen, *FLAGS, *flags, "--enable-prompt-embeds", "--max-image-bytes", "1M"
    ) as running:
        yield running
        assert "Traceback" not in running.log


def chat(url, text="What?", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    messages = [{"role": "user", "content": parts}]
    return {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 6} | fields


def answer(server, body):
    reply = server.post(CHAT, body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def test_every_api_and_source_gives_the_same_answer(server, host, qwen):
    body = chat(data_url(PNG))
    reply = server.client().chat.completions.create(**body)
    text, count = reply.choices[0].message.content, reply.usage.prompt_tokens
    assert text != answer(server, chat(data_url(file_of(picture(1)))))
    picture(0).save(f"{qwen}/a.png")
    assert (
        text
        == answer(server, chat(f"{host.url}/a"))
        == answer(server, chat(f"file://{qwen}/a.png"))
    )
    assert server.post("/tokenize", body).json()["count"] == count

    parts = [{"type": "input_image", "image_url": data_url(PNG), "detail": "auto"}]
    turn = {"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}
    options = {"model": "tiny", "temperature": 0, "max_output_tokens": 6}
    response = server.client().responses.create(input=[turn], **options)
    assert (response.output_text, response.usage.input_tokens) == (text, count)
    later = server.client().responses.create(
        input="So?", previous_response_id=response.id, **options
    )
    assert later.usage.input_tokens > count

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    body["messages"][0]["content"][0] = {"type": "image", "source": source}
    assert server.post("/v1/messages", body).json()["content"][0]["text"] == text
    assert server.post("/v1/messages/count_tokens", body).json() == {"input_tokens": count}


def test_low_detail_takes_fewer_tokens(server):
    body = chat(data_url(file_of(picture(0, 700, 700))), mm_processor_kwargs={"max_pixels": 10**6})
    assert server.post("/tokenize", body).json()["tokens"].count(49152) == 25**2
    body["messages"][0]["content"][0]["image_url"]["detail"] = "low"
    assert server.post("/tokenize", body).json()["tokens"].count(49152) == 18**2


@pytest.mark.full
def test_language_model_only_refuses_an_image(qwen3):
    with serve(qwen3("qwen3_5"), *FLAGS, "--language-model-only") as server:
        body = chat(data_url(PNG))
        reply = server.post(CHAT, body)
        assert (reply.status_code, "Send only text" in reply.text) == (400, True)
        del body["messages"][0]["content"][0]
        assert answer(server, body)


def test_bad_images_are_refused(server, host):
    for body, cause in [
        (chat(data_url(PNG[:300])), "Image 1 is damaged"),
        (chat("data:image/png;base64,A"), "base64"),
        (chat(None), "needs a URL"),
        (chat(f"{host.url}/endless"), "--max-image-bytes"),
        (chat(f"http://localhost:{host.server_port}/unlisted"), "--allowed-media-domains"),
        (chat(f"file://{__file__}"), "--allowed-local-media-path"),
        (chat(data_url(PNG), "<|image_pad|>"), "in its text"),
        (chat(data_url(PNG), mm_processor_kwargs={"max_pixels": "all"}), "max_pixels must"),
        (chat(data_url(PNG), media_io_kwargs={"image": {"a": 1}}), "Leave media_io_kwargs out"),
        (chat(data_url(PNG), multi_modal_data={"image": "a"}), "Leave multi_modal_data out"),
    ]:
        assert cause in refusal(server.post(CHAT, body))["message"]
    assert host.paths == ["/endless"]


def test_prompt_embeds(server):
    first, second = map(saved_tensor, torch.randn(2, 20, 64).bfloat16())
    options = {"model": "tiny", "prompt": "", "temperature": 0, "max_tokens": 4}
    reply = server.client().completions.create(
        **options, extra_body={"prompt_embeds": [first, second, first]}
    )
    a, b, c = (choice.text for choice in reply.choices)
    assert (a == c, a == b, reply.usage.prompt_tokens) == (True, False, 60)
    for fields in ({"prompt_embeds": "AAAA"}, {"prompt_embeds": first, "echo": True}):
        refusal(server.post("/v1/completions", options | fields))


@pytest.mark.full
def test_a_stream_survives_a_restart_of_the_core(server):
    body = chat(data_url(PNG), max_tokens=2400, extra_body={"ignore_eos": True})
    expected = server.client().chat.completions.create(**body).choices[0].message.content
    (core,) = (p for p in server.processes() if p.pid != server.process.pid)
    stream = server.client().chat.completions.create(**body, stream=True)
    next(stream)
    core.kill()
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected
    wait_for(lambda: server.metric("engine_core_restarts_total") == 1)


@pytest.mark.full
def test_run_batch(server, qwen, tmp_path):
    bodies = [chat(data_url(PNG)), chat(data_url(b"none"))]
    lines = [
        {"custom_id": str(i), "method": "POST", "url": CHAT, "body": b}
        for i, b in enumerate(bodies)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
    subprocess.run(
        [sys.executable, "-m", "minivllm", "run-batch", "--model", qwen, *files, *FLAGS],
        check=False,
    )
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    good, bad = (row["response"] for row in sorted(rows, key=lambda row: row["custom_id"]))
    assert good["body"]["choices"][0]["message"]["content"] == answer(server, bodies[0])
    assert bad["status_code"] == 400
