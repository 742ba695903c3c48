"""The gateway's own errors, in a shape that both Anthropic's and OpenAI's clients read."""

import orjson

KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    431: "request_too_large",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message

    @property
    def body(self) -> bytes:
        kind = KINDS.get(self.status, "invalid_request_error")
        error = {"type": kind, "message": f"supervisor: {self.message}", "code": kind, "param": None}
        return orjson.dumps({"type": "error", "error": error})

    @property
    def fields(self) -> dict[str, str]:
        again = self.status == 408 or self.status >= 500
        return {"Content-Type": "application/json", "x-should-retry": str(again).lower(), "Connection": "close"}

    @property
    def whole(self) -> bytes:
        fields = "".join(f"{name}: {value}\r\n" for name, value in self.fields.items())
        return (
            f"HTTP/1.1 {self.status} Refused\r\n{fields}Content-Length: {len(self.body)}\r\n\r\n".encode() + self.body
        )
