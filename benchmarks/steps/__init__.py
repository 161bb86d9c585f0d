"""The cost of a durable step, beside DBOS and LangGraph's Postgres saver."""
