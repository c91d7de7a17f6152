"""Readers and writers of users' files: vectors, ids, tables and archives."""
