"""How users' values are kept: encrypted, in the blob store, and under keys that can be erased."""
