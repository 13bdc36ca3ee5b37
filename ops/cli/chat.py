"""`shoal chat` holds a conversation in the terminal with any OpenAI-compatible server."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from shoal.client.http_client import normalize_base_url
from shoal.configs.errors import StartupError
from shoal.ops.http_client import http_request, strip_control_characters


def chat(
    message: str | None, url: str, model: str | None, api_key: str | None, system_prompt: str | None, **sampling: Any
) -> None:
    """Prints the reply to `message`, or, if there is none, to each line of standard input in turn.

    In an interactive session, a failed or interrupted turn is left out of the history and the chat goes on.
    """
    base_url = f"{normalize_base_url(url)}/v1"
    with http_request(f"{base_url}/models", api_key) as reply:
        model = model or json.load(reply)["data"][0]["id"]
    interactive = message is None and sys.stdin.isatty()
    if interactive:
        print(f"Talking to {model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    options = {"model": model, "stream": True} | {key: value for key, value in sampling.items() if value is not None}
    history = [{"role": "system", "content": system_prompt}] if system_prompt else []
    user_messages = _read_user_messages(interactive) if message is None else [message]
    for text in user_messages:
        messages = [*history, {"role": "user", "content": text}]
        try:
            answer = _print_reply(f"{base_url}/chat/completions", api_key, options | {"messages": messages})
        except (StartupError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            print(f"\n{error}")
        else:
            history = [*messages, {"role": "assistant", "content": answer}]


def _read_user_messages(interactive: bool) -> Iterator[str]:
    """Yields the non-blank lines of standard input until it ends."""
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its line editing)
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if interactive else "").lstrip("\ufeff").strip()
            if line:
                yield line


def _print_reply(url: str, api_key: str | None, body: dict[str, Any]) -> str:
    """Streams one chat completion to standard output, and returns its whole text."""
    answer = ""
    with http_request(url, api_key, body) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise StartupError(chunk["error"]["message"])
                text = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                print(strip_control_characters(text), end="", flush=True)
                answer += text
    print()
    return answer
