"""Converts Generate's protobuf request to a request body, and its pieces to protobuf responses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as pb

from minivllm.protocol.outputs import Logprob
from minivllm.server.errors import Refusal, validated
from minivllm.server.fields import GenerationBody
from minivllm.server.generation import Generation

_UNSUPPORTED = {
    "mm_inputs": "images",
    "extra_mm_inputs": "images",
    "media_refs": "images",
    "kv_transfer_params": "KV transfer",
    "kv_transfer_params_json": "KV transfer",
}
_CONSTRAINTS = {"json_schema": "json"}  # protobuf field -> structured_outputs key


class GenerateBody(GenerationBody):
    """A GenerateRequest's options, so that they get the validation and limits of HTTP requests."""

    max_tokens: int | None = None
    logprobs: int | None = None
    grammar_from_first_token: bool = False

    @classmethod
    def from_message(cls, request: Any) -> GenerateBody:
        for field, value in request.ListFields():
            if value and (feature := _UNSUPPORTED.get(field.name)):
                message = f"minivllm does not support {feature} over gRPC. Leave {field.name} out."
                raise Refusal(501, message)
        sampling = request.sampling_params
        # Protobuf omits zero values. Where zero is a valid setting, a missing field means zero.
        fields: dict[str, Any] = {"top_k": 0, "min_p": 0.0, "skip_special_tokens": False}
        fields |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
        fields |= {field.name: value for field, value in sampling.ListFields()}
        fields |= {"stop": list(sampling.stop), "stop_token_ids": list(sampling.stop_token_ids)}
        fields["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
        if kind := sampling.WhichOneof("constraint"):
            value = fields.pop(kind)
            value = list(value.choices) if kind == "choice" else value
            if value is not False:
                fields["structured_outputs"] = {_CONSTRAINTS.get(kind, kind): value}
        return validated(cls, fields)


async def responses(
    generation: Generation, body: GenerateBody, is_streamed: bool
) -> AsyncIterator[Any]:
    """A chunk for each piece of a stream, and a `complete` message for each choice."""
    wholes: defaultdict[int, Any] = defaultdict(pb.GenerateComplete)
    prompt: Any = None  # the prompt's logprobs, as a protobuf message
    async for piece in generation:
        new, request, whole = piece.new, piece.request, wholes[piece.index]
        counts = {
            "index": piece.index,
            "prompt_tokens": len(request.prompt_token_ids),
            "completion_tokens": piece.num_tokens,
            "cached_tokens": request.num_cached_tokens,
        }
        chunk = pb.GenerateStreamChunk(token_ids=new.token_ids, **counts)
        whole.output_ids.extend(new.token_ids)
        if new.logprobs:
            values, tops = _logprobs(new.token_ids, new.logprobs, body.logprobs)
            part = pb.OutputLogProbs(
                token_ids=new.token_ids, token_logprobs=values, top_logprobs=tops
            )
            chunk.output_logprobs.CopyFrom(part)
            whole.output_logprobs.MergeFrom(part)
        if request.prompt_logprobs and prompt is None:  # choices share the prompt logprobs
            ids = request.prompt_token_ids
            values, tops = _logprobs(ids, request.prompt_logprobs, body.prompt_logprobs)
            wrapped = [pb.InputTokenLogProb(value=value) for value in values]
            prompt = pb.InputLogProbs(token_ids=ids, token_logprobs=wrapped, top_logprobs=tops)
        if piece.is_first and prompt is not None:
            chunk.input_logprobs.CopyFrom(prompt)
        if is_streamed and new.token_ids:
            yield pb.GenerateResponse(chunk=chunk)
        if new.finish_reason:
            stop = "matched_stop_str" if isinstance(new.stop_reason, str) else "matched_token_id"
            end = {"finish_reason": new.finish_reason, stop: new.stop_reason}
            whole.MergeFrom(pb.GenerateComplete(**counts, **end))
            if prompt is not None:  # only a finished choice holds a copy of the prompt logprobs
                whole.input_logprobs.CopyFrom(prompt)
            yield pb.GenerateResponse(complete=wholes.pop(piece.index))


def _logprobs(
    token_ids: Sequence[int], positions: Sequence[dict[int, Logprob] | None], count: int | None
) -> tuple[list[float | None], list[Any]]:
    """For each position, its token's logprob and the `count` likeliest tokens."""
    values, tops = [], []
    for token, entries in zip(token_ids, positions, strict=True):
        values.append(entries[token].logprob if entries else None)
        ranked = sorted((entries or {}).items(), key=lambda entry: entry[1].rank or 0)
        best = dict(ranked[: None if count == -1 else count])
        tops.append(pb.TopLogProbs(token_ids=best, values=[e.logprob for e in best.values()]))
    return values, tops
