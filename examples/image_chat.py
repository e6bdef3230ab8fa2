"""Ask about an image file: python examples/image_chat.py photo.jpg"""

import sys

from PIL import Image

from minivllm import LLM, SamplingParams

image = Image.open(sys.argv[1]) if sys.argv[1:] else Image.new("RGB", (64, 64), "red")
# Encode the image as one tile instead of up to 17, which is much faster on a CPU.
llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False})

for question in ("What is in this image?", "What is its main colour?"):  # one encoder run for both
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": question}]
    params = SamplingParams(temperature=0, max_tokens=48)
    (result,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    print(question, result.outputs[0].text)
