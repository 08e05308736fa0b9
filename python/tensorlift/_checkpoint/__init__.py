"""Whole files: load, save and safe_open. Of these, safe_open can do without torch."""
