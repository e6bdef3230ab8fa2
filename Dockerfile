# docker build -t minivllm .
# docker run --gpus all --shm-size 1g -p 127.0.0.1:8000:8000 -v minivllm:/home/minivllm/.cache \
#   minivllm HuggingFaceTB/SmolLM2-135M-Instruct --allowed-hosts localhost
#
# The image runs on a CPU too: leave out --gpus. docs/install.md has the rest.
FROM python:3.12-slim

# The compiler stays in the image: Triton needs one at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# torch is most of the image, so it has a layer that a change to the source leaves alone.
ARG PIP_EXTRA_INDEX_URL
COPY constraints.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt torch

COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[all]' \
    && rm -rf /src \
    && python -c "from minivllm.kernels.cpu import available_isas; assert available_isas()"

RUN useradd --create-home --uid 1000 minivllm && install -d -o minivllm /home/minivllm/.cache
USER 1000
WORKDIR /home/minivllm
EXPOSE 8000
ENTRYPOINT ["minivllm", "serve", "--host", "0.0.0.0"]
