"""The external service with its agent in the worker, where each of its nodes is a step."""

import os

from callmesh import Service
from callmesh.adapters import langgraph
from callmesh_triage.consulting import consult
from callmesh_triage.external.agent import CONFIG, MODEL_VARIABLE, advice_in, build

service = Service("external")
agent = build(os.environ.get(MODEL_VARIABLE) or None)
langgraph.serve(service, consult, agent, answer=advice_in, arguments={"config": CONFIG})
