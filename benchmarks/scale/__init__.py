"""Whether a mesh's cost follows its open work: `make bench-scale`."""
