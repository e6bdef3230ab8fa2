"""SpeechConfig: the sizes of a Whisper model's input, and the tokens that steer its output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minivllm.config.family import family_of_config
from minivllm.config.model_registry import find_model_class
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.option import flag
from minivllm.protocol.errors import ConfigError

_NUM_TIMESTAMPS = 1501  # Whisper's vocabulary ends with timestamp tokens for 0 to 30 seconds
_MULTILINGUAL_VOCAB_SIZE = 51865


@dataclass(frozen=True)
class SpeechConfig:
    """Every Whisper vocabulary ends with the same special tokens, so two ids give all the others.

    Their order is: end of text, start of transcript, the languages, translate, transcribe, an
    unused token, previous text, no speech, no timestamps, and the timestamps.
    """

    num_mel_bins: int
    num_positions: int  # each encoder position is two frames of features, and one timestamp
    is_multilingual: bool
    start: int
    no_timestamps: int
    max_initial_timestamp: int  # measured in encoder positions
    suppressed: list[int]
    suppressed_first: list[int]

    @classmethod
    def read(
        cls, args: EngineOptions, fields: dict[str, Any], generation: dict[str, Any]
    ) -> SpeechConfig | None:
        """None for a model that does not transcribe speech."""
        if not family_of_config(fields).is_speech:
            if args.task == "transcription":
                raise ConfigError("--task transcription needs a Whisper model. Leave it out.")
            return None
        for name in ("enable_lora", "speculative_config"):
            if getattr(args, name):
                raise ConfigError(f"Whisper models do not support {flag(name)}. Leave it out.")
        if args.model_impl == "transformers" or find_model_class(fields) is None:
            raise ConfigError(
                "Whisper runs only as minivllm's own WhisperForConditionalGeneration. Choose such "
                "a checkpoint, and leave --model-impl out."
            )
        given = {k: v for k, v in (*fields.items(), *generation.items()) if v is not None}
        size = given.get("vocab_size", _MULTILINGUAL_VOCAB_SIZE)
        config = cls(
            num_mel_bins=given.get("num_mel_bins", 80),
            num_positions=given.get("max_source_positions", 1500),
            is_multilingual=given.get("is_multilingual", size >= _MULTILINGUAL_VOCAB_SIZE),
            start=given.get("decoder_start_token_id", -1),
            no_timestamps=given.get("no_timestamps_token_id", size - _NUM_TIMESTAMPS - 1),
            max_initial_timestamp=given.get("max_initial_timestamp_index", _NUM_TIMESTAMPS),
            suppressed=given.get("suppress_tokens", []),
            suppressed_first=given.get("begin_suppress_tokens", []),
        )
        ids = [config.start, config.no_timestamps, *config.suppressed, *config.suppressed_first]
        if not all(isinstance(token, int) and 0 <= token < size for token in ids):
            raise ConfigError(
                "The model's decoder_start_token_id, no_timestamps_token_id, suppress_tokens and "
                "begin_suppress_tokens must be ids of its vocabulary. Fix generation_config.json."
            )
        return config

    @property
    def end(self) -> int:
        return self.start - 1

    @property
    def languages(self) -> range:
        return range(self.start + 1, self.no_timestamps - 5)

    @property
    def tasks(self) -> dict[str, int]:
        return {"translate": self.no_timestamps - 5, "transcribe": self.no_timestamps - 4}

    @property
    def previous_text(self) -> int:
        return self.no_timestamps - 2

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1
