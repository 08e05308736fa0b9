"""Tests of loading onto devices other than the CPU. conftest.py says how they run."""
