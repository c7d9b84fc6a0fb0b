"""The engine of an embedder or a reranker: one pass over packed texts, and no cache."""
