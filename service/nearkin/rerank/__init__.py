"""Re-ranking: the methods, the data that they read, and the steps of k-reciprocal encoding."""
