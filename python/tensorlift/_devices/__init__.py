"""Devices by name, what each can hold, and the route by which data reaches it."""
