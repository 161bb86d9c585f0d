"""The LangChain agent behind one HTTP route."""

from fastapi import FastAPI
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage

from callmesh_triage.consulting import Advice, Consultation
from callmesh_triage.external.agent import CONFIG, advice_in, build


def create_app(model: str | BaseChatModel | None = None) -> FastAPI:
    agent = build(model)
    app = FastAPI(title="External agent", docs_url=None, redoc_url=None)

    @app.post("/consult")
    async def consult(consultation: Consultation) -> Advice:
        asked = HumanMessage(consultation.model_dump_json())
        return advice_in(await agent.ainvoke({"messages": [asked]}, CONFIG))

    @app.get("/healthz")
    async def health() -> str:
        return "ok"

    return app
