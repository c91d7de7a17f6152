"""Clustering: a hierarchy over the neighbour graph, and a cut through it that adapts to each branch."""
