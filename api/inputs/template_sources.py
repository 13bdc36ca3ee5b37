"""Finds the text of a model's chat templates: in its files, or among Shoal's own if it was published with none."""

from pathlib import Path

from shoal.configs.errors import StartupError
from shoal.models.loading.hub import read_json

_OWN_TEMPLATES = Path(__file__).with_name("templates")
# By model type, the files that make up its template.
_OWN_TEMPLATE_FILES = {
    "deepseek_v32": ("dsml.jinja", "deepseek_v32.jinja"),
    "deepseek_v4": ("dsml.jinja", "deepseek_v4.jinja"),
    "deepseek_ref": ("dsml.jinja", "deepseek_v4.jinja"),
}
_TEKKEN_VERSIONS = {"v7": 7, "v11": 11, "v13": 13}  # those that tekken.jinja writes


def find_template_sources(folder: Path, from_tokenizer: dict[str, str], has_vision: bool) -> dict[str, str]:
    """Returns a model's templates by name, given those that transformers found for its tokenizer.

    As in transformers, a vision model's processor takes precedence.
    """
    if has_vision or not from_tokenizer:
        for name in ("processor_config.json", "chat_template.json"):
            if found := _by_name(read_json(folder / name, required=False).get("chat_template")):
                return from_tokenizer | found
    return from_tokenizer or _by_name(_own_template(folder))


def read_tokenizer_templates(folder: Path) -> dict[str, str]:
    """Returns the default template or the named ones that a tokenizer would have, where it cannot be loaded."""
    if (folder / "chat_template.jinja").exists():
        return {"default": read_template_file(folder / "chat_template.jinja")}
    return _by_name(read_json(folder / "tokenizer_config.json", required=False).get("chat_template"))


def read_template_file(path: Path) -> str:
    """Returns a template's text, or raises StartupError."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from None


def _by_name(saved: object) -> dict[str, str]:
    """Returns the templates of a `chat_template` field, which is one text, texts by name, or a list of named texts."""
    if isinstance(saved, list):
        saved = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    named = saved if isinstance(saved, dict) else {"default": saved}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}


def _own_template(folder: Path) -> str:
    """Returns Shoal's template for a model whose publisher builds its prompts with code, or else ""."""
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type in _OWN_TEMPLATE_FILES:
        return "".join(read_template_file(_OWN_TEMPLATES / name) for name in _OWN_TEMPLATE_FILES[model_type])
    tekken_config = read_json(folder / "tekken.json", required=False).get("config")
    version = _TEKKEN_VERSIONS.get(str(tekken_config.get("version"))) if isinstance(tekken_config, dict) else None
    if version:
        return f"{{%- set version = {version} -%}}{read_template_file(_OWN_TEMPLATES / 'tekken.jinja')}"
    return ""
