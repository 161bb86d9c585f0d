"""The core's front: one partition, one worker, and the order in which inputs are taken."""
