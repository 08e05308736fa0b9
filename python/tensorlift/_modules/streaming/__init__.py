"""Runs a model that is larger than its device: `stream_weights`."""
