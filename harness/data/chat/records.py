"""Parses the common layouts of conversation datasets into the messages that chat templates take.

The layouts are lists of messages (OpenAI's and ShareGPT's), prompt and completion, instruction and output (Alpaca's),
and preference pairs of chosen and rejected. A record's keys match in any letter case and spacing, because they first
pass through `text_files.normalize_name`.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.data.formats import arrow_files, tables, text_files
from harness.data.formats import records as record_files
from harness.data.tokenizers import without_surrogates
from harness.errors import Refusal, listing

Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLE_ALIASES = {"human": "user", "observation": "tool", "function": "tool"}
_ROLE_ALIASES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
_CONTENT_KEYS = {"content", "value", "refusal", "tool_calls", "function_call"}  # A message has at least one of these.
# For each key that may hold a prompt, the keys that may hold the reply to it.
_MESSAGE_KEYS = ("messages", "conversations", "conversation")
_REPLY_KEYS = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
_CSV_LAYOUTS = [["prompt", "chosen", "rejected"], ["prompt", "completion"], ["prompt", "response"]]
_CSV_LAYOUTS += [["instruction", "output"], ["instruction", "response"]]
_OPTIONAL_COLUMNS = ("system", "system_prompt", "input", "context", "history", "tools", "functions", "label")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")  # as OpenAI, LangChain, Llama and Anthropic name them
_LAYOUTS = "messages; conversations; prompt and completion; instruction and output; or chosen and rejected"


@dataclass
class Conversation:
    """One conversation, in the form that chat templates take.

    Attributes:
        messages: Each has a `role` and a text as its `content`, and may have `tool_calls` and other fields.
        trained: The indices of the replies that the loss covers.
        options: Further arguments for the template, such as the tools.
        plain: The prompt and the completion, if the record gives them as two texts, which need no template.
        has_prompt: Whether the record gives its prompt and its reply separately, and not as one list of messages.
    """

    messages: list[Message]
    trained: list[int]
    options: dict[str, Any] = field(default_factory=dict)
    plain: tuple[str, str] | None = None
    has_prompt: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether all trained replies are blank, or there are messages from the user and all of those are blank."""
        questions = [message["content"].strip() for message in self.messages if message["role"] == "user"]
        if questions and not any(questions):
            return True
        replies = [self.messages[index] for index in self.trained]
        return not any(reply.get("tool_calls") or reply["content"].strip() for reply in replies)


def read(path: Path, encoding: str | None) -> Iterator[tuple[str, list[Conversation]]]:
    """Yield each record of the file at `path`, read in `encoding`, as its place and its conversations.

    A record has one conversation, or two if it is a preference pair: the chosen and the rejected one. Raises `Refusal`
    at a record that fits no layout.
    """
    for place, record in raw_records(path, encoding, _CSV_LAYOUTS):
        with refusals_at(place):
            yield place, _parse_record(_fields_of(record))


def awaiting_reply(record: dict[str, Any]) -> Conversation:
    """Return the conversation in `record`, with a last message that stands for the reply to generate.

    If the record ends with a reply, that reply is the last message. Otherwise an empty reply is appended. Raises
    `Refusal` if the record fits no layout, or has no message before that reply.
    """
    fields = _fields_of(record)
    if "text" in fields and not _first_key(fields, (*_MESSAGE_KEYS, *_REPLY_KEYS)):
        # The record has no other prompt, so `text` serves as one. Any other prompt is preferred, because Alpaca's
        # records have a `text` too, and that text includes the reply.
        fields["prompt"] = fields["text"]
    # Add an empty `response` only if the record has no reply. Otherwise a record with `instruction`, `output`, and a
    # `prompt` that already contains the output would be read by its `prompt`.
    has_reply = any(key in fields and _first_key(fields, reply_keys) for key, reply_keys in _REPLY_KEYS.items())
    conversation = _parse_record(fields if has_reply else {"response": ""} | fields)[0]
    if not conversation.messages or conversation.messages[-1]["role"] != "assistant":
        conversation.messages.append({"role": "assistant", "content": ""})
    if len(conversation.messages) < 2:
        raise Refusal("the conversation has no message to reply to.", "Begin it with a user's message.")
    return conversation


def _fields_of(record: dict[str, Any]) -> dict[str, Any]:
    return {text_files.normalize_name(key): value for key, value in record.items() if value is not None}


@contextlib.contextmanager
def refusals_at(place: str) -> Iterator[None]:
    """Put `place`, such as "a.jsonl, line 3", in front of the message of any `Refusal` that the block raises."""
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{place}: {error.cause}", error.cure) from None


def map_tool_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """Return `message` with `convert` applied to each tool call's arguments.

    The result is stored under the key "arguments", whichever key the call had. Raises `Refusal` if a call is malformed.
    """

    def convert_call(call: Any) -> dict[str, Any]:
        call = _parse_json(call, dict, "a tool call")
        if "function" in call:
            return call | {"function": convert_call(call["function"])}
        key = _first_key(call, _ARGUMENT_KEYS)
        if not key and (unknown := call.keys() - {"name", "id", "type"}):
            raise Refusal(f"a tool call has {listing(unknown)}, but no arguments.", "Put them under `arguments`.")
        return {name: value for name, value in call.items() if name != key} | {"arguments": convert(call.get(key))}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(convert_call, message["tool_calls"]))}


def common_prefix_length(first: Any, second: Any) -> int:
    """Return the number of items at the start of the sequences `first` and `second` that are equal."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def raw_records(path: Path, encoding: str | None, layouts: list[list[str]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the fields of each record at `path`, read in `encoding`, as if the file were JSON.

    Each of the `layouts` is a list of column names. A CSV or TSV file is read with the first layout whose columns it
    has, together with any optional columns such as `system`. The file is refused if no layout fits.
    """
    suffix = text_files.suffix(path)
    if suffix in (".csv", ".tsv"):
        columns = tables.first_present(path, layouts, encoding)
        if columns is None:
            cure = f"Use {listing(map(' + '.join, layouts))}."
            raise Refusal(f"{path} has no columns of a conversation.", cure)
        yield from tables.read_as_records(path, columns, _OPTIONAL_COLUMNS, encoding)
        return
    for place, record in record_files.read(path, encoding):
        if suffix in arrow_files.SUFFIXES:
            record = _undo_arrow_schema(record)
        if isinstance(record.get("json"), list):  # a tar file's .json member that is a bare list of messages
            record = {"messages": record["json"]}
        yield place, record


def _undo_arrow_schema(value: Any) -> Any:
    """Return a value from a Parquet or Arrow file as JSON would have it.

    All rows of such a file share one schema. So a row has a null for each field that only other rows use, and 3 may
    have become 3.0. Both changes are undone here.
    """
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's map type
        value = dict(value)
    if isinstance(value, dict):
        return {key: _undo_arrow_schema(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_undo_arrow_schema, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_record(record: dict[str, Any]) -> list[Conversation]:
    """Return the one or two conversations of a record that has normalised keys, and no value that is None."""
    options = _template_options(record)
    system = record.get("system") or record.get("systemprompt")
    context = [{"role": "system", "content": _as_text(system)}] if system else []
    if "completion" in record and str(record.get("label")).lower() == "false":
        raise Refusal("its label marks the completion as a bad one.", "Keep only the good ones, or make pairs for dpo.")
    messages = record.get(_first_key(record, _MESSAGE_KEYS))
    if "chosen" in record and "rejected" in record:
        prompt = _prompt_with_extras(record, _first_key(record, _REPLY_KEYS))
        prompt = messages if prompt is None else prompt
        return _preference_pair(context + _history(record), prompt, record["chosen"], record["rejected"], options)
    if messages is not None:
        return [_conversation(context, [], _parse_json(messages, list, "messages"), options)]
    for prompt_key, reply_keys in _REPLY_KEYS.items():
        if prompt_key in record and (reply_key := _first_key(record, reply_keys)):
            context += _history(record)
            return [_conversation(context, _prompt_with_extras(record, prompt_key), record[reply_key], options)]
    raise Refusal(f"no conversation, only the keys {listing(record)}.", f"Each record needs {_LAYOUTS}.")


def _history(record: dict[str, Any]) -> list[Message]:
    """Return the messages of the earlier turns that the record lists under `history`."""
    messages = []
    for turn in _parse_json(record.get("history") or [], list, "history"):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise Refusal("history must be a list of [prompt, reply] pairs.")
        messages += _messages(turn[0], "user") + _messages(turn[1], "assistant")
    return messages


def _template_options(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record's arguments for the template: its chat_template_kwargs, and its tools or legacy functions."""
    options = _parse_json(record.get("chattemplatekwargs") or {}, dict, "chat_template_kwargs")
    tools = [_parse_json(tool, dict, "a tool") for tool in _parse_json(record.get("tools") or [], list, "tools")]
    for function in _parse_json(record.get("functions") or [], list, "functions"):
        tools.append({"type": "function", "function": _parse_json(function, dict, "a function")})
    return options | {"tools": tools} if tools else options


def _prompt_with_extras(record: dict[str, Any], key: str) -> Any:
    """Return the record's prompt under `key`, or None if it has none.

    If the prompt is a text, the record's input and context are appended. Some datasets have built them into the prompt
    already, and then they are not repeated. An instruction always gets them, as in the Alpaca format.
    """
    extras = [_as_text(record[name]) for name in ("input", "context") if name in record]
    if isinstance(record.get(key), list | dict | None) or not any(map(str.strip, extras)):
        return record.get(key)
    prompt = _as_text(record[key])
    if key != "instruction":
        # A short extra could occur in the prompt by chance, so it counts as included only if it is a whole line.
        built_in = [extra for extra in extras if extra in (prompt if len(extra) > 30 else prompt.splitlines())]
        extras = [extra for extra in extras if extra not in built_in]
    return "\n\n".join(filter(str.strip, [prompt, *extras]))


def _preference_pair(
    context: list[Message], prompt: Any, chosen: Any, rejected: Any, options: dict[str, Any]
) -> list[Conversation]:
    """Return the chosen and the rejected conversation.

    If `chosen` and `rejected` both include the prompt, their common start is taken as the prompt. Any other messages in
    `prompt`, such as a system message, come before it.
    """
    if isinstance(chosen, list) and isinstance(rejected, list):
        chosen, rejected = _messages(chosen, ""), _messages(rejected, "")
        if chosen and chosen[0]["role"] != "assistant":
            cut = min(common_prefix_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
            given = _messages(prompt, "") if isinstance(prompt, list) else []
            earlier = given[: len(given) - cut] if given[-cut:] == chosen[:cut] else given
            earlier = [] if all(message in chosen for message in earlier) else earlier
            prompt, chosen, rejected = earlier + chosen[:cut], chosen[cut:], rejected[cut:]
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        # These are two whole transcripts, which get no template. The prompt ends at the last space in their common
        # prefix.
        cut = max(0, chosen.rfind(" ", 0, common_prefix_length(chosen, rejected)))
        halves = [(text[:cut], text[cut:]) for text in (chosen, rejected)]
        return [Conversation([{"role": "assistant", "content": plain[1]}], [0], plain=plain) for plain in halves]
    if not prompt:
        raise Refusal("chosen and rejected have no prompt.", "Add one, or begin both with the same messages.")
    return [_conversation(context, prompt, reply, options) for reply in (chosen, rejected)]


def _conversation(context: list[Message], prompt: Any, reply: Any, options: dict[str, Any]) -> Conversation:
    """Join a record's parts into a conversation whose loss covers the assistant's messages in `reply`.

    `context` is the record's system message and history. `prompt` and `reply` are each a text or messages.
    """
    prompt_messages, reply_messages = _messages(prompt, "user"), _messages(reply, "assistant")
    are_texts = not context and not isinstance(prompt, list | dict) and not isinstance(reply, list | dict)
    if any(message["role"] == "system" for message in prompt_messages + reply_messages):
        context = [message for message in context if message["role"] != "system"]
    before = context + prompt_messages
    trained = [index for index, message in enumerate(reply_messages, start=len(before)) if _is_trained(message)]
    plain = (_as_text(prompt), _as_text(reply)) if are_texts else None
    return Conversation(before + reply_messages, trained, options, plain, has_prompt=bool(prompt))


def _is_trained(message: Message) -> bool:
    """Return whether the message is a reply whose `weight` or `train` flag does not exclude it from the loss."""
    if message["role"] != "assistant":
        return False
    flag = str(message.get("weight", message.get("train", 1))).lower()
    if flag not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise Refusal(f"a reply has the weight {flag}.", "Use 1 to train on a reply, and 0 to leave it out.")
    return flag in ("1", "1.0", "true")


def _messages(value: Any, role: str) -> list[Message]:
    """Return the messages in `value`, which is a list of messages, one message, or a text.

    A text becomes one message with the given `role`.
    """
    if isinstance(value, list):
        return list(map(_message, value))
    return [_message(value) if isinstance(value, dict) else {"role": role, "content": _as_text(value)}]


def _message(item: Any) -> Message:
    """Normalise one message, which has a role and content, or ShareGPT's from and value."""
    if isinstance(item, str) and item.startswith("{"):
        item = _parse_json(item, dict, "a message")
    if not (isinstance(item, dict) and _CONTENT_KEYS & item.keys()):
        raise Refusal(f"{str(item)[:60]!r} is not a message.", "Give each a role and content, or from and value.")
    role = str(item.get("role", item.get("from"))).strip().lower()
    message = {key: value for key, value in item.items() if value is not None and key not in ("from", "value")}
    content = message.get("content", item.get("value", message.get("refusal")))
    calls = message.pop("tool_calls", None)
    if role == "function_call":  # In ShareGPT's layout, the content of such a message is the call, or a list of calls.
        is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
        functions = _parse_json(content, list, "function_call") if is_list else [content]
        calls = [{"function": function} for function in functions]
        role, content = "assistant", None
    legacy_call = message.pop("function_call", None)  # OpenAI's form from before tool_calls
    if legacy_call and not calls:
        calls = [{"function": _parse_json(legacy_call, dict, "function_call")}]
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise Refusal(f"a message has the role {role!r}.", "Use system, user, assistant or tool.")
    if calls := _parse_json(calls or [], list, "tool_calls"):
        message["tool_calls"] = calls
    return map_tool_arguments(message, _as_object) | {"role": role, "content": _as_text(content)}


def _as_object(arguments: Any) -> Any:
    """Parse a tool call's arguments if they are JSON text, as in OpenAI's format.

    Most templates encode the arguments as JSON, so arguments that were left as text would be encoded twice.
    """
    try:
        return _parse_json(arguments or {}, dict, "arguments")
    except Refusal:
        return arguments


def _as_text(value: Any) -> str:
    """Return a message's content as text. `value` may be a text, a list of text parts, a scalar, or None."""
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if isinstance(value, list | dict):
        raise Refusal(f"a message holds {str(value)[:60]}, which is not text.", "Only text can be trained on.")
    if value is None:
        return ""
    return without_surrogates(value) if isinstance(value, str) else json.dumps(value, default=str)


def _parse_json(value: Any, kind: type, name: str) -> Any:
    """Return `value`, which must be a list or a dict as `kind` says. JSON text is parsed first."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, kind):
        raise Refusal(f"{name} is not a JSON {'list' if kind is list else 'object'}.")
    return value


def _first_key(record: dict[str, Any], keys: Iterable[str]) -> Any:
    """Return the first of `keys` that the record has, or None."""
    return next((key for key in keys if key in record), None)
