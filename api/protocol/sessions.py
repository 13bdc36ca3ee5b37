"""SGLang's sessions: a prompt goes on from the tokens of an earlier turn."""

from typing import Annotated, Literal

from pydantic import Field

from shoal.api.protocol.openai import ModelScopedBody, StrictSchema

SessionName = Annotated[str, Field(min_length=1, max_length=1024)]


class OpenSessionBody(ModelScopedBody):
    session_id: SessionName | None = None
    capacity_of_str_len: int | None = None  # a hint, which SGLang does not use either
    streaming: bool = False  # each turn goes on from the last
    timeout: float | None = Field(None, gt=0)  # seconds without a turn that close it


class CloseSessionBody(ModelScopedBody):
    session_id: SessionName


class SessionParams(StrictSchema):
    id: SessionName
    rid: SessionName | None = None
    offset: int | None = Field(None, gt=-(2**31), lt=2**31)
    drop_previous_output: bool | None = None
    replace: Literal[False] | None = None

    def select_history(self, prompt: list[int], output: list[int]) -> list[int]:
        return (prompt if self.drop_previous_output else prompt + output)[: self.offset or None]
