# minivllm serve --config examples/serve.yaml
# Keys are the flags of docs/flags.md. A flag on the command line overrides its key here.
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: [smollm, default]
port: 8000
max-model-len: 4K
enable-prompt-tokens-details: true
override-generation-config:
  temperature: 0.7
