"""Model inputs other than token ids: LoRA adapters, images and audio."""
