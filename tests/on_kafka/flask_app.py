"""A web app with one client for the whole program, as gunicorn loads it."""

import os

from flask import Flask

from callmesh import BlockingClient, SetupError
from on_kafka.services import Ticket, handle

app = Flask(__name__)
client = BlockingClient()

if os.environ.get("TEST_CALL_AT_IMPORT"):
    client.call(handle, Ticket(id="warm", steps=["warm up"]))


@app.get("/<text>")
def shout(text):
    return {"pid": os.getpid(), "output": client.call(handle, Ticket(id=text, steps=[text]))}


@app.errorhandler(SetupError)
def explain(error):
    return {"error": str(error)}, 500
