"""Answering queries against a snapshot: plan, prepare, search, score, select and present."""
