"""From logits to tokens and logprobs. A sampled token depends only on its own request."""
