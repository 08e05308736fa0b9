"""Python objects to and from pickles: safe mode, and torch's rebuild functions."""
