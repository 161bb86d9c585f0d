"""Where there is no registry: plain topics, and the test kit."""

import subprocess
import sys

import pytest

from callmesh import Topic
from callmesh.testing import Mesh
from manual import blocks
from schema_registry.peer import service_with

FRAMED = b"\0\0\0\0\x07\x02a"


async def test_the_manuals_example_runs_in_the_test_kit_on_plain_json():
    exec(blocks("schema-registry.md", "python")[0], manual := {"__name__": "manual"})
    async with Mesh(manual["service"]) as mesh:
        mesh.produce(manual["orders"], {"id": "a", "total": "1000.01"})
        await mesh.advance()
        assert [result["output"] for result in mesh.read(manual["reviews"])] == [
            {"approved": False}
        ]
        assert mesh.read(manual["alerts"]) == [{"order_id": "a"}]
        with pytest.raises(ValueError, match="the test kit has no Schema Registry"):
            mesh.produce(manual["orders"], FRAMED)


async def test_a_framed_record_on_a_plain_topic_names_the_option():
    in_header = {"__value_schema_id": FRAMED[:5]}
    async with Mesh(service_with(input=Topic("plain"))) as mesh:
        mesh.produce("plain", FRAMED)
        mesh.produce("plain", FRAMED[5:], headers=in_header)
        mesh.produce("plain", 17, headers=in_header)
        await mesh.advance()
        messages = sorted(letter.failure.message for letter in mesh.dead_letters)
    assert messages[0] == "the input of work is not valid: Input should be a valid string"
    assert [m.partition("(schema 7): ")[2] for m in messages[1:]] == 2 * [
        'give its Topic format="avro", "protobuf" or "json-schema"'
    ]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"format": "json"}, "format must be 'avro', 'protobuf' or 'json-schema'"),
        ({"schema": "latest"}, "give format=... too"),
        ({"format": "avro", "schema": '{"type": "string"}'}, "must be a type or 'latest'"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, why):
    with pytest.raises(ValueError, match=why):
        Topic("orders", **options)


WITHOUT_THE_EXTRA = """
import sys
from callmesh import Capability, Service, Topic
from callmesh.kafka import inspector, worker
from callmesh.kafka.schemas.formats import Formats
from callmesh.settings import Settings

async def work(ctx, text): ...

def start(topic):
    service = Service("ours")
    service.workflow(Capability("work", str, str), input=topic)(work)
    Formats(service, Settings(), [])

start(Topic("plain"))
optional = "authlib", "confluent_kafka.schema_registry", "fastavro", "google.protobuf"
print([name for name in optional if name in sys.modules])
sys.modules["fastavro"] = None
start(Topic("orders", format="avro"))
"""


def test_the_libraries_are_imported_only_for_a_format_and_a_missing_one_names_the_extra():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert done.stderr.endswith("is missing: install callmesh[schema-registry]\n")
