"""All that torch does not promise: its private names, and what differs between its releases."""
