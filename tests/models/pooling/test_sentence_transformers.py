"""Published checkpoints through the HTTP API, and fresh ones, against sentence-transformers."""

import numpy as np
import pytest
import torch

from benchmarks.embeddings import mixed_texts
from benchmarks.servers import serve
from tests.models.pooling.models import TEXTS, assert_close, encode, load, save

pytestmark = pytest.mark.full

QUERY = "Why do the particles of salt attract water?"
ODD = ["", "  Café NAÏVE 龜 🫠\n", "[SEP] in a text"]
DOCUMENTS = [*mixed_texts(16), " ".join(mixed_texts(20)), *ODD]  # one is too long for any


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_match(name):
    with serve(name, wait=False) as server:
        from sentence_transformers import SentenceTransformer

        wanted = SentenceTransformer(name, device="cpu").encode([QUERY, *DOCUMENTS], batch_size=2)
        server.wait_until_ready()
        with server.client() as client:
            cut = {"truncate_prompt_tokens": -1}
            reply = client.embeddings.create(model=name, input=[QUERY, *DOCUMENTS], extra_body=cut)
    ours = np.array([entry.embedding for entry in reply.data])

    print(f"The least cosine is {(ours * wanted).sum(1).min():.7f}.")
    np.testing.assert_allclose(ours, wanted, atol=1e-5)
    assert (ours * wanted).sum(1).min() > 0.999
    assert np.argsort(ours @ ours[0]).tolist() == np.argsort(wanted @ wanted[0]).tolist()


def test_reranking_matches():
    name, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [each for each in DOCUMENTS if each]
    with serve(name, wait=False) as server:
        from sentence_transformers import CrossEncoder

        wanted = CrossEncoder(name, device="cpu").rank(QUERY, documents, batch_size=2)
        server.wait_until_ready()
        body = {"query": QUERY, "documents": documents, "truncate_prompt_tokens": -1}
        ours = server.post("/v1/rerank", body).json()["results"]

    assert [entry["index"] for entry in ours] == [entry["corpus_id"] for entry in wanted]
    scores = [float(entry["score"]) for entry in wanted]
    assert [entry["relevance_score"] for entry in ours] == pytest.approx(scores, abs=1e-3)


def test_what_the_installed_release_saves_is_read(tmp_path):
    from sentence_transformers import CrossEncoder, SentenceTransformer, models

    for name, architecture in ("a", "BertModel"), ("b", "BertForSequenceClassification"):
        save(tmp_path / name, architecture, num_labels=1)
        (tmp_path / name / "chat_template.jinja").unlink()
    modules = [
        models.Transformer(str(tmp_path / "a"), max_seq_length=20),
        models.Pooling(48, pooling_mode="max"),
        models.Dense(48, 16, activation_function=torch.nn.GELU()),
        models.Normalize(),
    ]
    (embedder := SentenceTransformer(modules=modules, device="cpu")).save(str(tmp_path / "c"))
    ours = encode(load(tmp_path / "c"), TEXTS, truncate_prompt_tokens=-1)
    assert_close(torch.stack(ours), embedder.encode(TEXTS, convert_to_tensor=True))

    scorer = CrossEncoder(str(tmp_path / "b"), device="cpu", activation_fn=torch.nn.Identity())
    scorer.save(str(tmp_path / "d"))
    (result,) = load(tmp_path / "d").score("a b", "c d e", use_tqdm=False)
    assert result.outputs.score == pytest.approx(scorer.predict([("a b", "c d e")])[0], abs=1e-5)
