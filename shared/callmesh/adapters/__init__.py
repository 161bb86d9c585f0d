"""Outside things as agents. Import the one that you need.

`http`, `mcp`, `a2a` and `models` reach a server. `langgraph`, `pydantic_ai` and `openai_agents` run
an agent that was written for that framework.
"""

from callmesh.adapters._auth import Auth

__all__ = ["Auth"]
