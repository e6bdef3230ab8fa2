"""How llama.cpp stores each family in GGUF: its settings, tensor names and changes to weights.

A module lists its Architectures and Projectors in ENTRIES, and is found without being named
anywhere. The API server reads these files, so they never import torch.
"""
