"""Transcribe clips at once through `minivllm serve`, and in turn with transformers.

espeak-ng speaks the clips, of 5 to 25 seconds, at another pace in each round, so that no cache
helps. Both sides are told the language. transformers runs in this process, at the dtype that was
fastest on a first clip, and is handed samples, where the server gets files.
"""

from __future__ import annotations

import argparse
import io
import shutil
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.compare import positive
from benchmarks.report import markdown
from benchmarks.servers import SERVE, running
from benchmarks.worker import BenchmarkError, exit_status
from minivllm.engine.media.audio_file import SAMPLE_RATE, decode

Sound = NDArray[np.int16]


def speak(text: str, voice: str = "en-us", words_a_minute: int = 150) -> Sound:
    command = ["espeak-ng", "--stdout", "--stdin", "-v", voice, "-s", str(words_a_minute)]
    spoken = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return decode(spoken.stdout, 3600)


def wav(sound: Sound) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(sound.tobytes())
    return file.getvalue()


def their_transcriber(name: str, dtype: str = "float32") -> Callable[..., str]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor: Any = WhisperProcessor.from_pretrained(name)
    model: Any = WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype)

    def transcribe(sound: Sound, **options: Any) -> str:
        inputs = processor(
            sound / np.float32(32768), sampling_rate=SAMPLE_RATE, return_tensors="pt"
        )
        tokens = model.generate(inputs.input_features.to(model.dtype), **options)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    return transcribe


def _clips(count: int, words_a_minute: int) -> list[Sound]:
    words = iter(Path(__file__).with_name("opticks.txt").read_text().split() * count)
    lengths = np.linspace(12, 60, count).astype(int)
    texts = [" ".join(next(words) for _ in range(length)) for length in lengths]
    return [speak(text, "en-us", words_a_minute)[: 30 * SAMPLE_RATE] for text in texts]


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def report(model: str, count: int, repeats: int, dtypes: list[str]) -> None:
    from openai import OpenAI

    if not shutil.which("espeak-ng"):
        raise BenchmarkError("Install espeak-ng, which speaks the clips.")
    (first,) = _clips(1, 149)
    peers = {dtype: partial(their_transcriber(model, dtype), language="en") for dtype in dtypes}
    peers[dtypes[0]](first)  # pays for what torch does only once
    trials = {dtype: _timed(partial(peer, first))[0] for dtype, peer in peers.items()}
    best = min(trials, key=trials.__getitem__)
    rows = [["Speech, s", "minivllm, s", f"transformers {best}, s", "Ratio", "Equal transcripts"]]
    with running([*SERVE, model]) as server, ThreadPoolExecutor(count) as threads:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def ask(sound: Sound) -> str:
            file = ("clip.wav", wav(sound))
            return client.audio.transcriptions.create(model=model, file=file, language="en").text

        def in_turn(clips: list[Sound]) -> list[str]:
            return [peers[best](clip) for clip in clips]

        ask(first)
        ratios = []
        for number in range(repeats):
            clips = _clips(count, 150 + number)
            ours, texts = _timed(partial(lambda c: list(threads.map(ask, c)), clips))
            theirs, expected = _timed(partial(in_turn, clips))
            ratios.append(theirs / ours)
            equal = sum(a == b for a, b in zip(texts, expected, strict=True))
            figures = sum(map(len, clips)) / SAMPLE_RATE, ours, theirs, ratios[-1]
            rows.append([*(f"{figure:.2f}" for figure in figures), f"{equal} of {count}"])
    tried = ", ".join(f"{dtype} {seconds:.2f} s" for dtype, seconds in trials.items())
    print(f"{markdown(rows)}\n\nMedian ratio: {median(ratios):.2f}×. Their first clip: {tried}.")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    add = parser.add_argument
    add("--model", default="openai/whisper-tiny", help="default: %(default)s")
    add("--clips", type=positive, default=8, help="default: %(default)s")
    add("--repeats", type=positive, default=3, help="default: %(default)s")
    add("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of transformers, to try")
    args = parser.parse_args(argv)
    return exit_status(lambda: report(args.model, args.clips, args.repeats, args.dtypes))


if __name__ == "__main__":
    sys.exit(main())
