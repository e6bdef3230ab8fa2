"""Retrieve passages by their embeddings, then rerank them with a cross-encoder."""

import numpy as np

from minivllm import LLM

query = "Where does the French government sit?"
passages = [
    "Paris is the capital of France, and the seat of its government.",
    "Berlin is the seat of the German government.",
    "French toast is bread that is soaked in egg and fried.",
    "Octopuses have three hearts.",
]

embedder = LLM("sentence-transformers/all-MiniLM-L6-v2")
vectors = np.array([output.outputs.embedding for output in embedder.embed([query, *passages])])
nearest = [passages[index] for index in np.argsort(-vectors[1:] @ vectors[0])[:3]]

reranker = LLM("cross-encoder/ms-marco-MiniLM-L6-v2")
scores = [output.outputs.score for output in reranker.score(query, nearest)]
print(nearest[np.argmax(scores)])
