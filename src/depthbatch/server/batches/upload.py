"""Takes a multipart upload straight to its place on disk. Starlette's form has no size limit."""

import asyncio
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from depthbatch.core.errors import RequestError
from depthbatch.server.batches.disk import storage_errors
from depthbatch.server.batches.files import Draft

MAX_FILE_BYTES = 200 << 20
_MAX_FORM_BYTES = 64 << 10  # everything but the file
_MAX_NAME_CHARACTERS = 1024


class Upload:
    def __init__(self, request: Request) -> None:
        """Refuses what the headers alone show to be wrong."""
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise RequestError("send multipart/form-data with the fields file and purpose")
        if int(request.headers.get("content-length", 0)) > MAX_FILE_BYTES + _MAX_FORM_BYTES:
            raise _too_large()
        self.filename = ""
        self.fields: dict[str, Any] = {}
        self._request, self._boundary = request, options[b"boundary"]
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._name = ""
        self._has_file = self._ended = False

    async def receive(self, draft: Draft) -> None:
        self._draft, received = draft, 0
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": lambda data, a, b: self._header.extend(data[a:b]),
                    "on_header_value": lambda data, a, b: self._value.extend(data[a:b]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_data,
                    "on_part_data": lambda data, a, b: self._take(data[a:b]),
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )
            with storage_errors():
                async for piece in self._request.stream():
                    await asyncio.to_thread(parser.write, piece)
                    received += len(piece)
                    if received - draft.size > _MAX_FORM_BYTES:
                        message = f"the form's other fields are over {_MAX_FORM_BYTES:,} bytes"
                        raise RequestError(message, status=413)
                await asyncio.to_thread(draft.sync)
        except FormParserError as error:
            raise RequestError(f"the form is malformed: {error}") from None
        except ClientDisconnect:
            raise RequestError("the client left before it had sent the file") from None
        if not self._ended:
            raise RequestError("the form was cut short: it has no closing boundary")
        if not self._has_file:
            raise RequestError("the form has no field named file", "file")

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_data(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._name, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        if self._name == "file":
            if self._has_file:
                raise RequestError("send one file at a time", "file")
            self._has_file = True
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")
            if len(self.filename) > _MAX_NAME_CHARACTERS:
                message = f"the file's name is over {_MAX_NAME_CHARACTERS:,} characters"
                raise RequestError(message, "file")

    def _take(self, data: bytes) -> None:
        if self._name != "file":
            self._value += data
        elif self._draft.size + len(data) > MAX_FILE_BYTES:
            raise _too_large()
        else:
            self._draft.write(data)

    def _end_part(self) -> None:
        value = self._value.decode(errors="replace")
        self._value.clear()
        if self._name == "purpose":
            self.fields["purpose"] = value
        elif self._name.startswith("expires_after"):  # as expires_after[seconds]
            inner = self._name.removeprefix("expires_after").strip("[]")
            self.fields.setdefault("expires_after", {})[inner] = value

    def _end(self) -> None:
        self._ended = True


def _too_large() -> RequestError:
    message = f"the file is over the limit of {MAX_FILE_BYTES:,} bytes: split it"
    return RequestError(message, "file", "file_too_large", 413)
