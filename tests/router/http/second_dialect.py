"""The `tokenyard` command, with one more dialect in the router's list."""

from pydantic import BaseModel

from tokenyard.cli.main import main
from tokenyard.common.requests.limits import MAX_TEXT_BYTES
from tokenyard.protocol.inference_pb2 import GenerateRequest
from tokenyard.router.http.dialect import Dialect
from tokenyard.router.http.reading.declaration import Declaration, read
from tokenyard.router.http.reading.json_types import Integer
from tokenyard.router.http.route import Route
from tokenyard.router.http.server import DIALECTS
from tokenyard.router.http.writing.responses import json_response
from tokenyard.router.records.unstreamed import gather_answers


class Message(Declaration):
    """OpenAI's dialect has a declaration of the same name."""

    words: str
    length: Integer


class Complaint(BaseModel):
    complaint: str


def parse(body, ignored):
    fields = read(Message, body, ignored)
    return GenerateRequest(prompt=fields.words, sampling={"max_tokens": fields.length, "temperature": 0})


class Second(Dialect):
    error_schema = Complaint

    def routes(self):
        return [Route("POST", "/second", self.answer, "More words.", Message)]

    def error_body(self, error, status):
        return {"complaint": str(error)}

    def authorization(self, http):
        return f"Bearer {http.headers.get('X-Key', '')}"

    async def answer(self, http):
        request = await self.reader.read(http, parse, MAX_TEXT_BYTES)
        async with self.generate(http, [request], "second-") as record:
            (answer,) = await gather_answers(record)
            return json_response({"id": record.telemetry.id, "words": answer.text})


if __name__ == "__main__":
    DIALECTS.append(Second)
    main()
