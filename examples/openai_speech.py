"""Transcribe a recording on a running server, as text and as subtitles.

minivllm serve openai/whisper-tiny
espeak-ng -w speech.wav "Hello, this is a test."
python examples/openai_speech.py speech.wav
"""

import os
import sys
from pathlib import Path

from openai import OpenAI

# Use OPENAI_API_KEY only with OPENAI_BASE_URL, so a real OpenAI key is not sent to localhost.
KEY_VARIABLE = "OPENAI_API_KEY" if "OPENAI_BASE_URL" in os.environ else "MINIVLLM_API_KEY"

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get(KEY_VARIABLE, "none"),
)
model, file = client.models.list().data[0].id, Path(sys.argv[1])

print(client.audio.transcriptions.create(model=model, file=file).text)
print(client.audio.transcriptions.create(model=model, file=file, response_format="srt"))
