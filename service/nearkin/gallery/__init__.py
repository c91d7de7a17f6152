"""A gallery in use: building, searching, ranking and writing."""
