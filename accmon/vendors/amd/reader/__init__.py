"""Reads AMD's GPUs and their processes. It runs only in the collector."""
