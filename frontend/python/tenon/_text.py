"""Generating text, and the chat templates that lead up to it."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from tenon import _native
from tenon._sessions import _as_text

Message = Mapping[str, Any]


def _refuse(message: str) -> NoReturn:
    raise _native.Error(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, **options: Any) -> str:
    """Unlike Jinja's own, it neither sorts keys nor escapes for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (TypeError, ValueError) as error:
        raise _native.Error(f"{file}: not a valid JSON object: {error}") from error


class _ChatTemplate:
    """A folder's template, in the environment that transformers gives it."""

    def __init__(self, folder: Path) -> None:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError as error:
            raise _native.Error("chat templates need Jinja2: pip install jinja2") from error

        config = _read_json(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        source = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not isinstance(source, str):
            raise _native.Error(f"{folder} has no chat template, in chat_template.jinja or tokenizer_config.json")
        self._source = source

        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.filters["tojson"] = _to_json
        self._variables: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": time.strftime}
        for name, token in (_read_json(folder / "special_tokens_map.json") | config).items():
            if name.endswith("_token") and token:
                self._variables[name] = token["content"] if isinstance(token, dict) else token

    def render(self, messages: Sequence[Message]) -> str:
        from jinja2 import TemplateError

        try:
            template = self._environment.from_string(self._source)
            return template.render(self._variables, messages=list(messages), add_generation_prompt=True)
        except TemplateError as error:
            raise _native.Error(f"the chat template failed: {error}") from error


def _pieces(generation: _native.Generation) -> Iterator[str]:
    while (piece := generation.next()) is not None:
        if piece:
            yield piece


class Generator(_native.Generator):
    """Generates text from a folder with an ONNX decoder and a tokenizer.json. Any number of threads may use it.

    `model` picks one of several decoders. Other keyword arguments are the session file's keys, such as `threads`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, model: str | os.PathLike[str] | None = None, **keywords: Any
    ) -> None:
        super().__init__(folder, _native.Settings().with_keywords(_as_text(keywords)), os.fspath(model or ""))
        self._folder = Path(folder).absolute()

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yields the pieces of text that follow a prompt, or its tokens. No piece ends inside a character.

        It takes the likeliest token each time, unless `temperature`, `top_k` or `top_p` asks for sampling.
        """
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return _pieces(self._start(tokens, max_tokens, temperature, top_k, top_p, seed))

    def chat(self, messages: Sequence[Message], **options: Any) -> Iterator[str]:
        """Yields the answer to messages with a `role` and a `content`. The options are those of `generate`."""
        return self.generate(self.tokenizer.encode(self.chat_prompt(messages), add_special_tokens=False), **options)

    def chat_prompt(self, messages: Sequence[Message]) -> str:
        """What the folder's chat template makes of the messages, up to where the answer starts. It needs Jinja2."""
        return self._template.render(messages)

    @cached_property
    def _template(self) -> _ChatTemplate:
        return _ChatTemplate(self._folder)
