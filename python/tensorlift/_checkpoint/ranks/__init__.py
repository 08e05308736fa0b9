"""What the ranks of a distributed job do together."""
