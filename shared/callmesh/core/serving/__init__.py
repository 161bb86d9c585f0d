"""The callee's side, common to agents and workflows: repeats, replies and approvals."""
