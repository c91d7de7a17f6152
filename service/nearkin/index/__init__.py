"""Nearest-neighbour indexes (exact, FAISS, HNSW and sharded), their calibration, and the k-NN graph."""
