"""What outlives a worker's process: a disk and a clock."""

from dataclasses import dataclass, field

from callmesh.testing.store import MemoryStore


@dataclass(eq=False)
class Machine:
    clock_skew: float
    store: MemoryStore = field(default_factory=MemoryStore)
    backups: list[dict] = field(default_factory=list)

    def back_up(self):
        self.backups.append(dict(self.store.values))

    def survive(self, rng):
        """What becomes of the disk between two workers. Returns the word for it."""
        fate = rng.choices(["kept", "lost", "restored from a backup"], [5, 3, 2])[0]
        if fate == "lost" or (fate != "kept" and not self.backups):
            self.store = MemoryStore()
            return "lost"
        if fate != "kept":
            self.store = MemoryStore(rng.choice(self.backups))
        return fate
