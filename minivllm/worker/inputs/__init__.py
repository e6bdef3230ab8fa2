"""What a model takes beside token ids: LoRA adapters, images and audio."""
