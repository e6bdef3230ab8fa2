"""From logits to tokens and logprobs. A draw depends only on its own request."""
