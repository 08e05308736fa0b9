"""Tensor data on its way to a device and back. Nothing here knows of pickles or modules."""
