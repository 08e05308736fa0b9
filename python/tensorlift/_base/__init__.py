"""Errors, settings, progress, scratch files and the operating system. Nothing here needs torch."""
