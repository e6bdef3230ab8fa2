"""`--trace`: what the file says of steps and requests, and that it stays whole."""

import asyncio
import errno
import itertools
import json
import os
import re

import pytest

from minivllm import LLM, AsyncEngineArgs, ConfigError, EngineArgs, SamplingParams
from minivllm.cli.dry_run import dry_run
from minivllm.engine.observability.timeline import Timeline

PARAMS = SamplingParams(max_tokens=5, ignore_eos=True)


def slices(path):
    """By the names of process and thread. Any two are nested or apart, as Perfetto needs."""
    events = json.loads(path.read_text())
    names = {(e["name"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = {}
    for event in (event for event in events if event["ph"] == "X"):
        key = names["process_name", event["pid"]], names["thread_name", event["tid"]]
        tracks.setdefault(key, []).append(event)
    for track in tracks.values():
        for a, b in itertools.combinations(track, 2):
            end = a["ts"] + a["dur"]
            assert end <= b["ts"] or a["ts"] <= b["ts"] <= b["ts"] + b["dur"] <= end
    return tracks


def total(track, name):
    return sum(event["args"][name] for event in track)


async def ask(engine, name, rank=None):
    outputs = engine.generate(
        {"prompt_token_ids": [1, 2, 3]}, PARAMS, name, data_parallel_rank=rank
    )
    return [output async for output in outputs][-1]


def test_file_accounts_for_every_token_and_request_and_holds_no_text(tiny_llama, tmp_path):
    path = tmp_path / "trace.json"
    llm = LLM(tiny_llama, trace=path, max_model_len=64, max_num_seqs=2, enable_prefix_caching=False)

    results = llm.generate(["a secret", "b", "c"], PARAMS) + llm.generate("d", PARAMS)

    tracks = slices(path)
    steps = tracks.pop(("Engine 0", "Steps"))
    assert total(steps, "new_tokens") == 20
    assert total(steps, "computed_tokens") == sum(len(r.prompt_token_ids) + 4 for r in results)
    assert sorted(tracks) == [("Requests", f"Lane {n}") for n in (1, 2, 3)]
    events = [event for track in tracks.values() for event in track]
    assert [event["name"] for event in events if "args" not in event] == 4 * [
        "queued",
        "prefill",
        "decode",
    ]
    assert {e["name"] for e in events if "args" in e} == {r.request_id for r in results}
    assert "secret" not in path.read_text()


def test_each_replica_has_a_track_and_an_abort_is_a_request(start_rigged, tmp_path):
    path = tmp_path / "trace.json"
    engine = start_rigged(trace=path, data_parallel_size=2)

    async def main():
        await asyncio.gather(ask(engine, "a", 0), ask(engine, 'b"\n\ud800', 1))
        (await engine.add_request("c", {"prompt_token_ids": [1]}, PARAMS)).abort()

    asyncio.run(main())

    tracks = slices(path)
    assert [total(tracks.pop((f"Engine {n}", "Steps")), "new_tokens") for n in (0, 1)] == [5, 5]
    ends = {
        e["name"]: e["args"]["finish_reason"] for t in tracks.values() for e in t if "args" in e
    }
    assert ends == {"a": "length", 'b"\n?': "length", "c": "abort"}


def test_full_disk_ends_the_trace_and_not_the_request(start_rigged, tmp_path, monkeypatch, log):
    path, write = tmp_path / "trace.json", os.pwrite
    engine = start_rigged(trace=path)
    asyncio.run(ask(engine, "a"))
    before, limit = slices(path), path.stat().st_size + 10

    def write_up_to_the_limit(fd, data, offset):
        if offset >= limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[: limit - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_up_to_the_limit)

    assert asyncio.run(ask(engine, "b")).outputs[0].finish_reason == "length"
    assert slices(path) == before
    assert len({record for record in log.records if "The trace ends here" in record.msg}) == 1


@pytest.mark.parametrize("name", ["", "absent/trace.json"])
def test_bad_path_is_refused(tiny_llama, tmp_path, name):
    with pytest.raises(ConfigError, match="Cannot write --trace"):
        LLM(tiny_llama, trace=tmp_path / name)
    with pytest.raises(ConfigError, match="Cannot write --trace"):
        dry_run(EngineArgs(tiny_llama, trace=tmp_path / name).create_engine_config())


def test_trace_replaces_only_a_trace_that_has_ended(tiny_llama, tmp_path):
    (path := tmp_path / "trace.json").write_text('[\n{"my": "data"}]')
    with pytest.raises(ConfigError, match="--trace did not write it"):
        LLM(tiny_llama, trace=path)
    assert path.read_text() == '[\n{"my": "data"}]'
    path.unlink()

    llm = LLM(tiny_llama, trace=path, max_model_len=64)
    llm.generate("a", PARAMS)
    with pytest.raises(ConfigError, match="Another minivllm is writing"):
        Timeline(str(path))
    assert slices(path)
    llm.llm_engine.shutdown()
    Timeline(str(path)).close()
    assert not slices(path)


def test_dry_run_keeps_the_last_trace_and_plans_one_replica(
    tiny_llama, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("minivllm.worker.host.usable_cores", lambda: 2)
    Timeline(str(path := tmp_path / "trace.json")).close()
    last = path.read_text()
    args = AsyncEngineArgs(tiny_llama, trace=path, data_parallel_size=2, device="cpu")

    assert dry_run(args.create_engine_config()) == 0

    assert path.read_text() == last
    assert re.search(r"(?s)Replicas: +2;.* 1 thread\)", capsys.readouterr().out)
