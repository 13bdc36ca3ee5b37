"""Finds options that have no effect on a model.

Clients send the same ones to every model, so they are only reported.
"""

import logging
import urllib.parse
from collections.abc import Iterable, Iterator

from shoal.api.inputs.chat_template import ChatTemplate
from shoal.api.parsers.dropped_content import TEMPLATE_CONTENT_KEYS
from shoal.api.parsers.history import NO_THINKING_VARIABLES
from shoal.api.protocol.openai import CONTENT_FIELDS, REASONING_FIELDS, ChatBody, Conversation

MAX_REPORTED = 16  # names for one call
MAX_LOGGED = 256  # names for one model
MAX_NAME_LENGTH = 96

_SET_BY_THE_BODY = ("messages", "add_generation_prompt")
# Fields that replies have, and clients therefore send back. Templates drop old reasoning on purpose.
_HISTORY_FIELDS = {"name", "tool_call_id", "id", "refusal", "annotations", "parsed", *REASONING_FIELDS}


def find_ignored_options(conversation: Conversation, template: ChatTemplate) -> Iterator[str]:
    """Yields the name of each option or message field that the template does not read."""
    for key, value in conversation.chat_template_kwargs.items():
        if value is None or key in TEMPLATE_CONTENT_KEYS:
            continue
        if key in _SET_BY_THE_BODY or key not in template.variables:
            yield f"chat_template_kwargs.{key}"
    effort_variables = {"reasoning_effort", "enable_thinking"}
    if conversation.reasoning_effort == "none":
        effort_variables.update(NO_THINKING_VARIABLES)
    if conversation.reasoning_effort and template.variables.isdisjoint(effort_variables):
        yield "reasoning_effort"
    if isinstance(conversation, ChatBody) and conversation.verbosity:
        yield "verbosity"
    for message in conversation.messages:
        for key, value in (message.model_extra or {}).items():
            if value and not (key in _HISTORY_FIELDS or key in CONTENT_FIELDS or key in template.source_words):
                yield f"messages.{key}"


class IgnoredOptionLog:
    """Logs each of a model's ignored options once."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._logged: set[str] = set()

    def report(self, names: Iterable[str]) -> list[str]:
        """Logs the names that are new.

        Returns the first `MAX_REPORTED`, escaped for a header, since a client wrote them.
        """
        reported: list[str] = []
        for name in dict.fromkeys(names):
            if len(reported) == MAX_REPORTED:
                break
            safe = urllib.parse.quote(name[:MAX_NAME_LENGTH], safe="", errors="replace")[:MAX_NAME_LENGTH]
            reported.append(safe)
            if safe not in self._logged and len(self._logged) < MAX_LOGGED:
                self._logged.add(safe)
                logging.getLogger("shoal").warning("shoal: warning: %s does not read %s", self._model, safe)
        return reported
