"""No grammar takes memory without a bound, or holds up the grammars of others."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from minivllm import LLM, RequestError, SamplingParams
from minivllm.core import grammar_cache
from minivllm.core.grammar import GrammarCompiler
from minivllm.engine.text.structured import trial
from minivllm.engine.text.structured.json_schema import JsonStyle
from minivllm.protocol.core import Constraint, TokenTable
from minivllm.sampling_params import StructuredOutputsParams
from tests.engine.text.structured.conftest import choices, texts

TABLE = TokenTable([bytes([byte]) for byte in range(128)], [0], [0])
STYLE = JsonStyle("", False)


def lark(body):
    return Constraint(f'start: {body}\n%llguidance {{"no_forcing": true}}', None, None)


def slow_ebnf(name):
    """Converting it takes quadratic time: minutes."""
    rules = "".join(f'r{i} ::= "{name}" r{i + 1}\n' for i in range(20000))
    return f'root ::= r0\n{rules}r20000 ::= "a"'


def test_the_cache_keeps_many_short_grammars_and_few_long_ones():
    compiler = GrammarCompiler(TABLE)

    def num_kept(length):
        grammars = [lark(f'"{number}{"a" * length}"') for number in range(20)]
        first = [compiler.start(each, []).start for each in grammars]
        again = (compiler.start(each, []).start for each in reversed(grammars))
        return sum(a is b for a, b in zip(reversed(first), again, strict=True))

    assert (num_kept(10), num_kept(200_000), num_kept(700_000)) == (20, 3, 1)


def test_a_cached_grammar_that_grows_with_use_is_compiled_anew(monkeypatch):
    monkeypatch.setattr(grammar_cache, "MAX_BYTES", 2**22)
    compiler, growing = GrammarCompiler(TABLE), lark("/[ab]*a[ab]{40}/")
    cursor = compiler.start(growing, [])
    assert compiler.start(growing, []).start is cursor.start
    for bit in f"{3**5000:b}":  # each token makes new states of the lexer
        assert compiler.compute_masks([cursor])[1] == {}
        cursor.follow([ord("a") + int(bit)])
    assert compiler.start(growing, []).start is not cursor.start


def test_choices_that_wait_share_one_matcher(model):
    engine = LLM(model, max_num_seqs=2).llm_engine
    structured = StructuredOutputsParams(regex="a{50}")
    engine.add_request("many", "the", SamplingParams(n=100, structured_outputs=structured))
    cursors = engine._core.constraints.cursors
    while len(cursors) < 100 or not any(cursor.num_tokens for cursor in cursors.values()):
        engine.step()
    assert len({id(cursor._matcher) for cursor in cursors.values()}) <= 3


@pytest.mark.slow
def test_a_quick_grammar_overtakes_slow_ones_and_no_refusal_restarts_the_child(monkeypatch):
    monkeypatch.setattr(trial, "MAX_SECONDS", 1)
    trials = trial.GrammarTrials(TABLE, {}, {})
    assert trials.check("regex", "a", STYLE)[1] == ""
    child, is_slow, try_once = trials._child, threading.Event(), trials._try

    def watching(question, seconds):
        if seconds == 1:
            is_slow.set()
        return try_once(question, seconds)

    monkeypatch.setattr(trials, "_try", watching)
    with ThreadPoolExecutor() as threads:
        slow = [threads.submit(trials.check, "grammar", slow_ebnf(n), STYLE) for n in "xy"]
        assert is_slow.wait(60)
        assert trials.check("regex", "b", STYLE)[1] == ""
        assert not any(each.done() for each in slow)
    assert all("more than 1 seconds" in each.result()[1] for each in slow)
    assert trials._child is child


def test_a_killed_child_is_replaced():
    trials = trial.GrammarTrials(TABLE, {}, {})
    trials.check("regex", "a", STYLE)
    os.kill(trials._child[0].process.pid, signal.SIGKILL)
    assert "/b/" in trials.check("regex", "b", STYLE)[0]


def test_verdicts_are_shared_and_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(trial, "_MAX_CACHE_BYTES", 50_000)
    trials = trial.GrammarTrials(TABLE, {}, {})
    first, second = (trials.check("choice", ["a" * 10_000], STYLE)[0] for _ in range(2))
    assert first is second
    for number in range(12):
        trials.check("choice", [f"{number}" + "a" * 10_000], STYLE)
        assert sum(map(len, itertools.chain(*filter(None, trials._verdicts.values())))) < 50_000


@pytest.mark.slow
def test_a_short_tag_that_expands_without_a_bound_is_refused(llm):
    triggers = [f"{number}:{'x' * 200}" for number in range(2000)]
    content = {"type": "const_string", "value": "a"}
    tags = [{"begin": trigger, "content": content, "end": ";"} for trigger in triggers]
    root = {"type": "triggered_tags", "triggers": triggers, "tags": tags}  # 800 MB in Lark
    with pytest.raises(RequestError, match="too many parts"):
        choices(llm, {"structural_tag": {"type": "structural_tag", "format": root}})


@pytest.mark.parametrize("opening", ['"', "/"])
def test_an_unclosed_literal_is_refused_for_its_syntax(llm, opening):
    with pytest.raises(RequestError, match=r"cannot be enforced\. (?!Compiling it takes)"):
        choices(llm, {"grammar": f"start: {opening}" + f"\\{opening}" * 100_000})


@pytest.mark.slow
def test_an_ambiguous_grammar_is_refused_before_it_slows_the_steps(tiny_llama):
    llm = LLM(tiny_llama)
    with pytest.raises(RequestError, match="so ambiguous"):
        choices(llm, {"grammar": "start: s\ns: s s | /./"})
    assert texts(llm, {"grammar": 'start: s\ns: s "+" s | "1"'}, n=1, logit_bias={2: 100}) == ["1"]


def test_a_grammar_that_fails_far_along_says_why_and_what_to_do():
    compiler = GrammarCompiler(TABLE)
    cursor = compiler.start(lark('s\ns: "a" s | "a" s "b" | "a"'), [])
    cursor.follow([ord("a")] * 3000)
    (error,) = compiler.compute_masks([cursor])[1].values()
    assert "too complex" in error
    assert "Make it simpler" in error


def test_a_schema_of_long_numbers_is_refused_before_it_is_written(llm):
    with pytest.raises(RequestError, match="too many numbers"):
        choices(llm, {"json": {"enum": [10**4000] * 400}})
