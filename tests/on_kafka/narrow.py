"""The supervisor, with room for two runs of each workflow."""

from on_kafka.services import supervisor

supervisor.max_active_runs = 2
