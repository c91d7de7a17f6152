"""A gallery on disk: a manifest, one immutable generation of files, and the log of later writes."""
