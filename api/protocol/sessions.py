"""The bodies of SGLang's sessions, in which a prompt continues from the tokens of an earlier turn."""

from typing import Annotated, Literal

from pydantic import Field

from shoal.api.protocol.openai import ModelScopedBody, StrictSchema

SessionName = Annotated[str, Field(min_length=1, max_length=1024)]


class OpenSessionBody(ModelScopedBody):
    """The body of `/open_session`."""

    session_id: SessionName | None = None
    capacity_of_str_len: int | None = None  # a hint, which SGLang does not use either
    streaming: bool = False  # each turn continues from the last one
    timeout: float | None = Field(None, gt=0)  # the seconds without a turn after which it closes


class CloseSessionBody(ModelScopedBody):
    """The body of `/close_session`."""

    session_id: SessionName


class SessionParams(StrictSchema):
    """The `session_params` of `/generate`: the session, and the turn (`rid`) to continue from."""

    id: SessionName
    rid: SessionName | None = None
    offset: int | None = Field(None, gt=-(2**31), lt=2**31)
    drop_previous_output: bool | None = None
    replace: Literal[False] | None = None

    def select_history(self, prompt: list[int], output: list[int]) -> list[int]:
        """Returns the tokens of the earlier turn that the new prompt follows."""
        return (prompt if self.drop_previous_output else prompt + output)[: self.offset or None]
