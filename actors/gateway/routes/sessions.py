"""SGLang's /generate and its sessions. The tokens of each turn are stored, so any gateway can take the next."""

import time
import uuid
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.call import InferenceCall
from shoal.actors.gateway.conversation_client import ConversationClient
from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.generation_response import GenerationResponse
from shoal.actors.gateway.server.http import BodyReader, get_call_resources, json_response
from shoal.actors.protocol import engine_messages
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol.sessions import CloseSessionBody, OpenSessionBody, SessionParams
from shoal.api.serialization.validation import validate_body
from shoal.api.sglang_generate import GenerateReply


class SessionRoutes:
    """The handlers of /generate, /open_session and /close_session."""

    def __init__(self, fleet: FleetView, body_reader: BodyReader, conversations: ConversationClient) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._conversations = conversations

    async def open(self, request: Request) -> Response:
        """Opens a session, and returns its id."""
        body = await self._body_reader.read(
            request, lambda content: validate_body(OpenSessionBody, content), optional=True
        )
        name = body.session_id or uuid.uuid4().hex
        key = self._key(request, name)
        await self._find(key)  # closes an expired session of that name
        session = {"streaming": body.streaming, "timeout": body.timeout, "used": time.time()}
        if not await self._conversations.put(key, {"": session}, exists=False):
            raise ApiError(f"the session {quote_for_error(name)} is open already", param="session_id")
        return json_response(name)

    async def close(self, request: Request) -> Response:
        """Deletes a session, and lets the engines evict its cached prefix."""
        body = await self._body_reader.read(request, lambda content: validate_body(CloseSessionBody, content))
        await self._close(self._key(request, body.session_id))
        return Response()

    async def generate(self, request: Request) -> Response:
        """Runs a prompt, either alone or as a turn of a session."""

        def prepare(content: dict[str, Any]) -> GenerateReply | tuple[SessionParams, dict[str, Any]]:
            params = content.pop("session_params", None)
            if params is None:
                return GenerateReply(self._fleet.frontend_for(content, request.state.context.tenant), content)
            if not isinstance(params, dict):
                raise ApiError("session_params must be an object", param="session_params")
            return validate_body(SessionParams, params), content

        prepared = await self._body_reader.read(request, prepare, timed=True)
        if isinstance(prepared, GenerateReply):
            return GenerationResponse(self._call(request, prepared), self._fleet.sse_writer)
        return await self._run_turn(request, *prepared)

    async def _run_turn(self, request: Request, params: SessionParams, content: dict[str, Any]) -> Response:
        """Runs a prompt after the tokens of an earlier turn, and stores the new turn when it finishes."""
        key = self._key(request, params.id)
        frontend = self._fleet.frontend_for(content, request.state.context.tenant)
        session = await get_call_resources(request.scope).run_with_deadline(self._find(key))
        if not session:
            raise ApiError(f"the session {quote_for_error(params.id)} is not open", param="session_params")
        streaming = session["streaming"]
        resources = get_call_resources(request.scope)
        record = "last" if streaming else f"turn {params.rid or ''}"
        turn = await resources.run_with_deadline(self._conversations.get(key, record, resources.memory_reservation))
        if params.rid and not (turn and turn["rid"] == params.rid):
            which = "is not the last turn" if streaming else "is no finished turn"
            raise ApiError(f"{quote_for_error(params.rid)} {which} of that session", param="session_params")
        if turn and turn["model"] != frontend.model_name:
            raise ApiError(f"that turn was with the model {turn['model']}", param="model")
        history = params.select_history(turn["prompt"], turn["output"]) if turn else []
        reply = await self._body_reader.run_preprocessing(
            request, lambda: GenerateReply(frontend, content, history), len(history)
        )
        choice, *others = reply.output_processor.choices.values()
        if others:
            raise ApiError("a session's turn has one prompt, and n must be 1", param="session_params")
        choice.request = replace(choice.request, session=key)
        rid = reply.get_rid(choice)

        async def store_turn() -> None:
            done = {
                "rid": rid,
                "model": frontend.model_name,
                "prompt": choice.prompt.tokens,
                "output": choice.delta.tokens,
            }
            records = {"": session | {"used": time.time()}, "last" if streaming else f"turn {rid}": done}
            stored = await self._conversations.put(key, records, exists=True)
            if not stored:  # the session has grown too large, and a later turn must not run without this one
                await self._close(key)

        return GenerationResponse(self._call(request, reply), self._fleet.sse_writer, store_turn)

    def _call(self, request: Request, reply: GenerateReply) -> InferenceCall:
        return InferenceCall(self._fleet, reply, request.state.context, get_call_resources(request.scope))

    async def _find(self, key: str) -> Any:
        """Returns an open session's record, or None. It closes a session that has expired."""
        session = await self._conversations.get(key)
        if session and session["timeout"] and time.time() - session["used"] > session["timeout"]:
            await self._close(key)
            return None
        return session

    async def _close(self, key: str) -> None:
        if await self._conversations.delete(key):
            for engine in (engine for model in self._fleet.models.values() for engine in model.router.engines):
                engine.connection.send(engine_messages.CloseSession(key))

    def _key(self, request: Request, name: str) -> str:
        return ConversationClient.conversation_key(
            self._fleet.accounts[request.state.context.tenant or ""], "session", name
        )
