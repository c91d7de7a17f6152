"""Changing a gallery: committing writes, compacting them, rebuilding and backing up."""
