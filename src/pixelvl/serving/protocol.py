"""The body of a request to /v1/chat/completions. Any field may be null, and an unsupported one may have its default."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pixelvl.engine.grammar import Grammar
from pixelvl.engine.sampling_params import REASONING_TOKENS, SamplingParams
from pixelvl.tasks import Task
from pixelvl_core.errors import InputError

_DEFAULT_ANSWER_TOKENS = 1024


class _Body(BaseModel):
    """Refuses unknown fields, except for nulls and for the `neutral_values` of unsupported ones."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_neutral_values(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value not in (None, *cls.neutral_values.get(name, ()))}


class MediaUrl(_Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"  # a hint: the model's own image settings apply


class TextPart(_Body):
    type: Literal["text"]
    text: str


class ImagePart(_Body):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoPart(_Body):
    type: Literal["video_url"]
    video_url: MediaUrl


class Message(_Body):
    neutral_values = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]] = ""
    reasoning_content: str = ""
    name: str = ""  # no chat template has a position for it
    parsed: Any = None  # the client's own copy of `content`, in a reply that it sends back


class _StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class _JsonSchema(_Body):
    json_schema: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is always enforced


class _ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StructuredOutputs(_Body):
    """vLLM's extension of the protocol."""

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None


class ChatRequest(_Body):
    neutral_values = {
        "function_call": ("none", "auto"),
        "functions": ([],),
        "metadata": ({},),
        "modalities": (["text"],),
        "parallel_tool_calls": (True, False),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "reasoning_effort": ("medium",),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
    }

    messages: list[Message] = Field(min_length=1)
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = None
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stop: str | Annotated[list[str], Field(max_length=16)] = []
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    chat_template_kwargs: dict[str, bool | int | str] = Field({}, max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # Labels for OpenAI's own accounting, which change no answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    def create_sampling_params(self, default_max_tokens: int | None, task: Task | None) -> SamplingParams:
        """Return the request's settings. `task` supplies the format and the limit of a request that names none."""
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs is set, and logprobs is not. Set logprobs to true.")
        max_tokens = self.max_completion_tokens or self.max_tokens or default_max_tokens
        has_format = self.response_format is not None or self.structured_outputs is not None
        sampling_names = {"temperature", "top_p", "min_p", "seed", "logit_bias", "logprobs", "top_logprobs"}
        penalty_names = {"frequency_penalty", "presence_penalty", "repetition_penalty"}
        return SamplingParams(
            max_new_tokens=max_tokens or max(_DEFAULT_ANSWER_TOKENS, task.max_answer_tokens if task else 0),
            extra_reasoning_tokens=0 if max_tokens else REASONING_TOKENS,
            top_k=max(0, self.top_k),
            stop=[stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop],
            grammar=task.grammar if task and not has_format else self._create_grammar(),
            **self.model_dump(include=sampling_names | penalty_names),
        )

    def _create_grammar(self) -> Grammar | None:
        response_format, outputs = self.response_format, self.structured_outputs
        if response_format is None or response_format.type == "text":
            return Grammar(outputs.json_schema, outputs.regex, outputs.choice) if outputs else None
        if outputs is not None:
            raise InputError("response_format and structured_outputs are both set. Remove one of them.")
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            raise InputError("response_format has a json_schema only if its type is 'json_schema'. Correct it.")
        schema = response_format.json_schema
        return Grammar(json_schema=schema.json_schema if schema else {"type": "object"})
