"""The examples, and so the real clients, against real models."""

import asyncio
import runpy

import pytest
from openai import AsyncOpenAI
from openai.types.responses import Response
from pydantic import BaseModel, Field

from benchmarks.servers import serve
from tests import ROOT
from tests.server.agents.conftest import KEY, OSLO, ROME, THOUGHT

EXAMPLES = ROOT / "examples"
FLAGS = ("--api-key", KEY, "--max-model-len", 1024)


class Capital(BaseModel):
    city: str = Field(max_length=12)


@pytest.fixture(scope="module")
def server(smollm):
    with serve(smollm, *FLAGS) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, server):
        variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "MINIVLLM_URL": server.url}
        variables |= {"OPENAI_API_KEY": KEY, "MINIVLLM_API_KEY": KEY}
        variables |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING_V2": "false"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        runpy.run_path(str(EXAMPLES / example))
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.slow
def test_responses(run, server):
    first, second, *_ = run("openai_responses.py", server)
    assert "Paris" in first
    assert "Paris" in second or "Eiffel" in second  # which only the stored turn names


@pytest.mark.full
def test_anthropic(run, server):
    _, answer, *_, call = run("anthropic_messages.py", server)
    assert "Paris" in answer
    assert call.startswith("look_up {'city': ")


@pytest.mark.slow
def test_parse_in_both_of_openais_apis_with_logprobs(server):
    asked = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    with server.client(KEY) as client:
        settings = {"model": "", "temperature": 0}
        chat = client.chat.completions.parse(messages=asked, response_format=Capital, **settings)
        reply = client.responses.parse(input=asked, text_format=Capital, top_logprobs=2, **settings)
        raw = client.responses.with_raw_response.retrieve(reply.id).http_response.json()
    assert chat.choices[0].message.parsed == reply.output_parsed == Capital(city="Paris")
    (part,) = Response.model_validate(raw, strict=True).output[0].content
    assert "".join(entry.token for entry in part.logprobs) == f"{part.text}<|im_end|>"
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


@pytest.mark.full
def test_langchain(run, server):
    by_schema, by_call = run("langchain_structured.py", server)
    assert by_schema == "Capital(city='Paris')"
    assert by_call.startswith("Capital(city=")


@pytest.mark.full
def test_an_agent_streams_reasoning_and_parallel_calls_and_sends_them_back(scripted):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    async def run_agent():
        settings = agents.ModelSettings(extra_body=scripted.says(f"{THOUGHT}{OSLO}\n{ROME}"))

        @agents.function_tool
        def weather(city: str) -> str:
            cities.append(city)
            agent.model_settings = agents.ModelSettings(extra_body=answer)  # for the next turn
            return "rain"

        answer = scripted.says('{"city": "Oslo"}')
        async with AsyncOpenAI(base_url=f"{scripted.server.url}/v1", api_key=KEY) as client:
            options = {"model": agents.OpenAIResponsesModel("m", client), "output_type": Capital}
            agent = agents.Agent("A", tools=[weather], model_settings=settings, **options)
            result = agents.Runner.run_streamed(agent, "Where does it rain?")
            return [event async for event in result.stream_events()], result.final_output

    events, output = asyncio.run(run_agent())
    assert (sorted(cities), output) == (["Oslo", "Rome"], Capital(city="Oslo"))
    assert "reasoning_item_created" in [getattr(event, "name", None) for event in events]


@pytest.mark.full
def test_a_model_that_chooses_to_call_a_tool(run):
    with serve("HuggingFaceTB/SmolLM2-1.7B-Instruct", *FLAGS) as server:
        call, answer, parsed = run("openai_tools.py", server)
        assert call == 'Call: get_weather({"city": "Paris"})'
        assert "18" in answer
        assert "sunny" in answer
        assert parsed == "Capital(city='Paris')"

        agents_call, agents_answer = run("agent.py", server)
        assert agents_call == "Call: get_weather('Paris')"
        assert "18" in agents_answer
    print(call, answer, agents_call, agents_answer, sep="\n")
