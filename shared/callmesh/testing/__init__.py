"""Test services without Kafka: the workers' own core, on an in-memory log and a fake clock."""

from callmesh.testing.handles import MeshHandle, Stalled
from callmesh.testing.mesh import Mesh

__all__ = ["Mesh", "MeshHandle", "Stalled"]
