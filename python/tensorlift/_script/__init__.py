"""TorchScript archives. This folder is imported only when one is loaded."""
