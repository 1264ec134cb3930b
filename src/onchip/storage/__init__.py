"""Buckets, remote files and output paths. Nothing here imports JAX."""
