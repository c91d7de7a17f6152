"""The automatic index: a FAISS HNSW index over 8-bit codes of a PCA projection, searched by our kernels."""
