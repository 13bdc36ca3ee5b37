"""`shoal chat`: a conversation in the terminal, with any OpenAI-compatible server."""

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
    base = f"{normalize_base_url(url)}/v1"
    with http_request(f"{base}/models", api_key) as reply:
        model = model or json.load(reply)["data"][0]["id"]
    interactive = message is None and sys.stdin.isatty()
    if interactive:
        print(f"Talking to {model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    options = {"model": model, "stream": True} | {key: value for key, value in sampling.items() if value is not None}
    history = [{"role": "system", "content": system_prompt}] if system_prompt else []
    for text in [message] if message is not None else _lines(interactive):
        asked = [*history, {"role": "user", "content": text}]
        try:
            answer = _print_reply(f"{base}/chat/completions", api_key, options | {"messages": asked})
        except (StartupError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            print(f"\n{error}")
        else:
            history = [*asked, {"role": "assistant", "content": answer}]


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its line editing)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").lstrip("\ufeff").strip():
                yield line


def _print_reply(url: str, api_key: str | None, body: dict[str, Any]) -> str:
    answer = ""
    with http_request(url, api_key, body) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise StartupError(chunk["error"]["message"])
                text = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                print(strip_control_characters(text), end="", flush=True)
                answer += text
    print()
    return answer
