"""Ask about an image file: python examples/image_chat.py photo.jpg"""

import sys

from PIL import Image

from minivllm import LLM, SamplingParams

image = Image.open(sys.argv[1]) if sys.argv[1:] else Image.new("RGB", (64, 64), "red")
# The whole image as one tile, in place of up to 17: much quicker on a CPU.
llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False})

for question in ("What is in this image?", "What is its main colour?"):  # it is encoded once
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": question}]
    params = SamplingParams(temperature=0, max_tokens=48)
    (result,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    print(question, result.outputs[0].text)
