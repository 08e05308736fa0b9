"""What works on an nn.Module: deferred, load_into, offload and misplaced."""
