"""Arrays, distances and threads, which indexes and re-ranking share."""
