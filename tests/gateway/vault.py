"""A service with subjects and big values, and ways to look into an index's files."""

from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from pydantic import BaseModel, SecretStr

from callmesh import Capability, Service, TerminalError

PAGE, RESERVED, SALT, WAL_HEAD, FRAME_HEAD = 4096, 80, 16, 32, 24


class Case(BaseModel):
    customer: str
    verb: str
    text: str


class Document(BaseModel):
    text: str
    pin: SecretStr


case = Capability("case", Case, dict[str, Any])
speak = Capability("speak", Case, str)
echo = Capability("echo", Any, Any)
repeat = Capability("repeat", int, str)
sign = Capability("sign", Document, Document)

service = Service("vault")
service.agent(echo)(lambda ctx, value: value)
service.agent(repeat)(lambda ctx, count: "x" * count)
service.agent(sign, approval="signers")(lambda ctx, document: document)


@service.workflow(case, subject=lambda given: given.customer)
async def handle_case(ctx, given):
    if given.verb == "ask":
        return {"reply": await ctx.ask(f"Is {given.text} right?", int, context=given.text)}
    if given.verb == "mimic":
        return {"reply": await ctx.ask("Well?", int, context=await ctx.receive("go", Any))}
    if given.verb == "receive":
        return {"reply": await ctx.receive("go", Any)}
    if given.verb == "raise":
        raise ValueError(given.text)
    return {"reply": await ctx.call(speak, given), "decision": given.text}


@service.agent(speak)
async def speak_or_fail(ctx, given):
    ctx.progress(given.text)
    ctx.token(given.text)
    if given.verb == "fail":
        raise TerminalError(f"cannot say {given.text}")
    return given.text


def files_of(index):
    """The bytes of the index and of its WAL."""
    paths = index, index.with_name(f"{index.name}-wal")
    return [path.read_bytes() if path.exists() else b"" for path in paths]


def decrypted(index, key):
    """Every byte that the key can recover, including what no query would give."""
    file, wal = files_of(index)
    pages = [file[at : at + PAGE] for at in range(0, len(file), PAGE)]
    pages += [
        wal[at : at + PAGE] for at in range(WAL_HEAD + FRAME_HEAD, len(wal), PAGE + FRAME_HEAD)
    ]

    def clear(page):
        # In CBC, the first page's salt garbles only itself and the block after it.
        mode = modes.CBC(page[-RESERVED:][:SALT])
        return Cipher(algorithms.AES(key), mode).decryptor().update(page[:-RESERVED])

    return b"".join(clear(page) for page in pages if len(page) == PAGE)
