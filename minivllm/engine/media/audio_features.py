"""AudioFeatureExtractor: computes Whisper's log-mel input, and parses prompts that carry audio."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from minivllm.config.speech import SpeechConfig
from minivllm.engine.media.audio_file import MAX_SAMPLE_RATE, SAMPLE_RATE, resample
from minivllm.engine.media.downmix import Downmix
from minivllm.engine.text.renderer import Renderer
from minivllm.protocol.errors import RequestError
from minivllm.protocol.media import MediaItem

HOP = 160  # audio samples between two spectrogram frames
_FRAME = 400
_HANN = np.hanning(_FRAME + 1)[:-1].astype(np.float32)
_FORM = '{"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": (samples, rate)}}'


class AudioFeatureExtractor:
    """Computes log-mel spectrograms as Whisper's feature extractor does. Thread-safe."""

    def __init__(self, speech: SpeechConfig, renderer: Renderer) -> None:
        self._speech, self._renderer = speech, renderer
        self.window = 2 * speech.num_positions * HOP  # audio samples per encoder input
        sizes = _FRAME // 2 + 1, speech.num_mel_bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE
        filters = mel_filter_bank(*sizes, norm="slaney", mel_scale="slaney").T.astype(np.float32)
        # The mel filters are applied sparsely: a dense matmul would wake BLAS threads, which spin.
        rows, self._bins = filters.nonzero()
        self._weights = filters[rows, self._bins]
        self._firsts = np.searchsorted(rows, np.arange(len(filters)))

    def of(self, samples: NDArray[Any]) -> MediaItem:
        """The features of up to one window of 16 kHz mono audio, as int16 or floats in [-1, 1]."""
        sound = np.zeros(self.window, np.float32)
        sound[: len(samples)] = samples / np.float32(32768 if samples.dtype == np.int16 else 1)
        padded = np.pad(sound, _FRAME // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[:-1:HOP]
        count = (len(samples) + _FRAME) // HOP  # later spectrogram frames cover only padding
        spectrum = np.fft.rfft(frames[:count] * _HANN)
        power = spectrum.real**2 + spectrum.imag**2
        mel = np.zeros((len(frames), len(self._firsts)), np.float32)
        mel[:count] = np.add.reduceat(power[:, self._bins] * self._weights, self._firsts, axis=1)
        level = np.log10(np.maximum(mel, 1e-10))
        level = (np.maximum(level, level.max() - 8) + 4) / 4
        return MediaItem.of({"features": level}, cost=self._speech.num_positions)

    def read_prompt(self, prompt: Any) -> Any:
        """Convert an audio prompt, also in vLLM's encoder-decoder form, to token ids and media."""
        fields = dict(prompt) if isinstance(prompt, Mapping) else {}
        if isinstance(fields.get("encoder_prompt"), Mapping):
            encoder, decoder = fields.pop("encoder_prompt"), fields.pop("decoder_prompt", None)
            if encoder.get("prompt") or encoder.get("prompt_token_ids"):
                raise RequestError("The encoder takes no text. Put it in decoder_prompt.", "prompt")
            key = "prompt" if isinstance(decoder, str) else "prompt_token_ids"
            fields |= {**encoder, **(decoder if isinstance(decoder, Mapping) else {key: decoder})}
        if not fields.get("media"):
            data = fields.pop("multi_modal_data", None)
            if not isinstance(data, Mapping) or list(data) != ["audio"]:
                raise RequestError(
                    f"This model transcribes speech, so a prompt is {_FORM}.", "multi_modal_data"
                )
            fields["media"] = [self.of(self._samples(data["audio"]))]
        if fields.get("prompt_token_ids") is None:  # special tokens would add EOS to the prompt
            ids = self._renderer.encode(fields.get("prompt") or "", add_special_tokens=False)
            fields["prompt_token_ids"] = ids or [self._speech.start]
        return fields

    def _samples(self, audio: Any) -> NDArray[np.float32]:
        audio = audio[0] if isinstance(audio, list) and len(audio) == 1 else audio
        sound, rate = (
            audio if isinstance(audio, tuple) and len(audio) == 2 else (audio, SAMPLE_RATE)
        )
        try:
            samples = np.asarray(sound)
            samples = samples / 32768 if samples.dtype == np.int16 else samples
        except (TypeError, ValueError, RuntimeError):
            samples = np.zeros(0)
        is_sound = samples.dtype.kind == "f" and samples.ndim in (1, 2) and samples.size
        is_rate = isinstance(rate, numbers.Real) and 1 <= float(rate) <= MAX_SAMPLE_RATE
        if not (is_sound and is_rate and np.abs(samples).max() <= 2**15):  # NaN samples are refused
            raise RequestError(
                "audio must be one pair: an array of samples, as int16 or as floats from -1 to 1, "
                "and their rate in Hz.",
                "multi_modal_data",
            )
        samples = np.atleast_2d(samples)
        samples = samples.T if samples.shape[0] <= samples.shape[1] else samples  # [time, channels]
        if len(samples) * SAMPLE_RATE > self.window * rate:
            raise RequestError(
                f"The audio lasts {len(samples) / rate:.2f} seconds, and a prompt holds "
                f"{self.window / SAMPLE_RATE:g}. Cut it, or use /v1/audio/transcriptions.",
                "multi_modal_data",
            )
        seconds = np.array_split(samples, max(1, len(samples) // round(rate)))
        mono = np.concatenate([*map(Downmix(samples.shape[1]), seconds)])
        return resample(mono, round(rate))[: self.window]
