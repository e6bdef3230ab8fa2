"""The stage `speculation`: drafts must change no answer, and checking them must cost little."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from minivllm.spec_decode.proposer import Draft, Proposer
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.model_speed import Model
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.running import Engine
from minivllm.tools.check_gpu.stage import Failure, Skip, StageContext

_DRAFTS = 3
FIXED = {"num_speculative_tokens": _DRAFTS, "adaptive": False}
REPEATING = FIXED | {"method": "custom_class", "model": f"{__name__}.RepeatingProposer"}
# Each token is the toss of a coin that the model only tilts. So any proposer is sometimes right.
COIN = {"allowed_token_ids": [7, 8], "temperature": 2.0}


class RepeatingProposer(Proposer):
    """Drafts the last token that the host knows. That costs nothing, and needs no newer one."""

    is_on_device = True

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            for _ in range(draft.room):
                draft.add(draft.context[-1])


def check_speculation(stage: StageContext) -> None:
    check_answers(stage)
    plan = stage.plan
    batches = plan.batches[:2]
    plain = Model(stage, plan.llama, max_num_seqs=batches[-1]).measure_alone("plain", batches)
    model = Model(stage, plan.llama, max_num_seqs=batches[-1], speculative_config=REPEATING)
    if engine := model.start("with drafts: start-up"):
        with engine:
            for batch in batches:
                target = "drafts" if batch == 1 else None
                with stage.row(f"checking {_DRAFTS} drafts, batch {batch}", target) as row:
                    if not (rate := plain[batch].value if plain else None):
                        raise Skip("needs the time of a plain step")
                    seconds = _check_seconds(stage, engine, batch)
                    row.value, row.unit = seconds * rate / batch, "plain steps"
                    row.note = f"{1000 * seconds:.2f} ms"


def check_answers(stage: StageContext) -> None:
    checkpoint = Checkpoint(stage, stage.plan.qwen)
    itself = own_drafts(checkpoint)
    with stage.row("Qwen3 matches transformers: its own drafts") as row:
        check_drafts(row, checkpoint, itself, are_good=True)
    with stage.row("Qwen3 matches transformers: some drafts accepted") as row:
        check_drafts(row, checkpoint, REPEATING, are_good=False)
    with stage.row("Qwen3 matches transformers: drafts from the host") as row:
        ngram = FIXED | {"method": "ngram", "prompt_lookup_min": 1}
        check_drafts(row, checkpoint, ngram, are_good=False)
    with stage.row("--batch-invariant: drafts change no bit"):
        answers = []
        for drafts in (None, itself, REPEATING):
            with checkpoint.start(batch_invariant=True, speculative_config=drafts) as engine:
                answers.append(engine.generate(checkpoint.requests(2 * _DRAFTS, **COIN)))
        if any(each != answers[0] for each in answers):
            raise Failure("Requests get other bits with drafts than without.")


def own_drafts(checkpoint: Checkpoint) -> dict[str, Any]:
    return FIXED | {"method": "draft_model", "model": str(checkpoint.folder)}


def check_drafts(
    row: Row,
    checkpoint: Checkpoint,
    drafts: dict[str, Any],
    start: Callable[..., Engine] | None = None,
    *,
    are_good: bool,
) -> None:
    """Most good drafts must be accepted. Of the others, some must be and some not."""
    requests = checkpoint.requests(2 * _DRAFTS, **{} if are_good else COIN)
    with (start or checkpoint.start)(speculative_config=drafts) as engine:
        answers = engine.generate(requests)
    checkpoint.compare(row, answers)
    counts = f"{engine.num_accepted} of {engine.num_drafted} draft tokens were accepted"
    share = engine.num_accepted / max(1, engine.num_drafted)
    if not (share > 0.5 if are_good else 0 < share < 1):
        raise Failure(f"{counts}, where {'most' if are_good else 'some'} should be.")
    row.note += f"; {counts}"


def _check_seconds(stage: StageContext, engine: Engine, batch: int) -> float:
    steps = stage.plan.decode_steps
    with engine.decoding(batch, stage.plan.prompt_len):
        for _ in range(2):  # the step after a prefill has no drafts, and results come a step late
            engine.step()
        before, started = engine.num_drafted, time.perf_counter()
        for _ in range(steps):
            engine.step()
        seconds, drafted = time.perf_counter() - started, engine.num_drafted - before
    if drafted != _DRAFTS * batch * steps:
        raise Failure(f"{steps} steps of {batch} requests checked {drafted} draft tokens.")
    return seconds / steps
