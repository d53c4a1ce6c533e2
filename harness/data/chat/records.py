"""Reading conversations in the layouts that people publish them in."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.data.formats import records as record_files
from harness.data.formats import tables, text_files
from harness.errors import Refusal, listing

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"observation": "tool"} | {it: it for it in ("system", "developer", "user", "assistant", "tool", "ipython")}
_REPLY_KEYS = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
_COLUMNS = [["prompt", "chosen", "rejected"], ["prompt", "completion"], ["prompt", "response"]]
_COLUMNS += [["instruction", "input", "output"], ["instruction", "output"], ["instruction", "response"]]
_LAYOUTS = "messages; conversations; prompt and completion; instruction and output; or chosen and rejected"


@dataclass
class Conversation:
    """`trained` has the places of the replies that count. `plain` is a prompt and its completion, given as texts."""

    messages: list[Message]
    trained: list[int]
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as the tools
    plain: tuple[str, str] | None = None
    has_prompt: bool = False  # whether the record gives one apart from the replies

    @property
    def is_empty(self) -> bool:
        """Whether none of those replies says anything, or the user is there and says nothing."""
        asked = [it["content"].strip() for it in self.messages if it["role"] == "user"]
        replies = [self.messages[at] for at in self.trained]
        return not any(it.get("tool_calls") or it["content"].strip() for it in replies) or (
            bool(asked) and not any(asked)
        )


def read(path: Path, encoding: str | None) -> Iterator[tuple[str, list[Conversation]]]:
    """Each record's place, with its conversation; or with two, the chosen and the rejected one."""
    for place, record in _records(path, encoding):
        try:
            yield (
                place,
                _conversations({text_files.plain_name(key): it for key, it in record.items() if it is not None}),
            )
        except Refusal as error:
            raise Refusal(f"{place}: {error.cause}", error.cure) from None


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    if text_files.suffix(path) in (".csv", ".tsv"):
        columns = tables.first_present(path, _COLUMNS, encoding)
        if columns is None:
            raise Refusal(f"{path} has no columns of a conversation.", f"Use {listing(map(' + '.join, _COLUMNS))}.")
        columns = tables.first_present(path, [[*columns, "system"]], encoding) or columns
        for place, cells in tables.read_columns(path, columns, encoding, None):
            yield place, dict(zip(columns, cells, strict=True))
        return
    for place, record in record_files.read(path, encoding):
        yield place, {"messages": record["json"]} if isinstance(record.get("json"), list) else record  # in a tar file


def _conversations(record: dict[str, Any]) -> list[Conversation]:
    options = _parsed(record.get("chattemplatekwargs") or {}, dict, "chat_template_kwargs")
    options = options | ({"tools": tools} if (tools := _parsed(record.get("tools") or [], list, "tools")) else {})
    system = [{"role": "system", "content": _text(record["system"])}] if record.get("system") else []
    listed = next((record[key] for key in ("messages", "conversations", "conversation") if key in record), None)
    if "chosen" in record and "rejected" in record:
        prompt = next((it for it in (record.get("prompt"), _instruction(record), listed) if it is not None), None)
        return _pair(system, prompt, record["chosen"], record["rejected"], options)
    if listed is not None:
        return [_joined(system, [], _parsed(listed, list, "messages"), options)]
    for key, names in _REPLY_KEYS.items():
        if key in record and (name := next((it for it in names if it in record), None)):
            for turn in _parsed(record.get("history") or [], list, "history"):
                if not (isinstance(turn, list) and len(turn) == 2):
                    raise Refusal("history must be a list of [prompt, reply] pairs.")
                system += [*_messages(turn[0], "user"), *_messages(turn[1], "assistant")]
            return [_joined(system, record[key] if key == "prompt" else _instruction(record), record[name], options)]
    raise Refusal(f"no conversation, only the keys {listing(record)}.", f"Each record needs {_LAYOUTS}.")


def _instruction(record: dict[str, Any]) -> str | None:
    parts = (
        [_text(record.get(key, "")) for key in ("instruction", "input", "context")] if "instruction" in record else None
    )
    return parts and "\n\n".join(it for it in parts if it.strip())  # type: ignore[return-value]


def _pair(
    system: list[Message], prompt: Any, chosen: Any, rejected: Any, options: dict[str, Any]
) -> list[Conversation]:
    """Where both hold the whole conversation, the prompt is what they begin with alike."""
    if isinstance(chosen, list) and isinstance(rejected, list):
        chosen, rejected = _messages(chosen, ""), _messages(rejected, "")
        if chosen and chosen[0]["role"] != "assistant":
            shared = min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        shared = len(chosen[: common_length(chosen, rejected)].rpartition(" ")[0])
        halves = [(it[:shared], it[shared:]) for it in (chosen, rejected)]
        return [Conversation([{"role": "assistant", "content": it[1]}], [0], plain=it) for it in halves]
    if not prompt:
        raise Refusal("chosen and rejected have no prompt.", "Add one, or begin both with the same messages.")
    return [_joined(system, prompt, reply, options) for reply in (chosen, rejected)]


def _joined(before: list[Message], prompt: Any, reply: Any, options: dict[str, Any]) -> Conversation:
    start, rest = _messages(prompt, "user"), _messages(reply, "assistant")
    has_system = any(it["role"] == "system" for it in (*start, *rest))
    start = [it for it in before if it["role"] != "system" or not has_system] + start
    trained = [len(start) + at for at, it in enumerate(rest) if it["role"] == "assistant" and it.get("weight", 1) != 0]
    are_texts = not before and not any(isinstance(it, list | dict) for it in (prompt, reply))
    return Conversation(
        start + rest, trained, options, (_text(prompt), _text(reply)) if are_texts else None, bool(prompt)
    )


def _messages(value: Any, role: str) -> list[Message]:
    """A list of messages, or one; or a text, which is said in this role."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": _text(value)}]
    messages = []
    for item in [value] if isinstance(value, dict) else value:
        if not isinstance(item, dict) or not ({"content", "value", "tool_calls"} & item.keys()):
            raise Refusal(f"{str(item)[:60]!r} is not a message.", "Give each a role and content, or from and value.")
        speaker = str(item.get("role", item.get("from"))).strip().lower()
        if speaker not in _ROLES:
            raise Refusal(f"a message has the role {speaker!r}.", "Use system, user, assistant or tool.")
        own = {key: it for key, it in item.items() if it is not None and key not in ("from", "value")}
        messages.append(own | {"role": _ROLES[speaker], "content": _text(item.get("content", item.get("value")))})
    return messages


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(it, dict) and isinstance(it.get("text"), str) for it in value):
        value = "".join(it["text"] for it in value)
    if isinstance(value, list | dict):
        raise Refusal(f"a message holds {str(value)[:60]}, which is not text.", "Only text can be trained on.")
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
    return text.encode(errors="replace").decode()  # JSON can spell lone surrogates


def _parsed(value: Any, kind: type, name: str) -> Any:
    """Some datasets hold a list or an object as JSON in a text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise Refusal(f"{name} is not a JSON {'list' if kind is list else 'object'}.")
    return value


def common_length(first: Any, second: Any) -> int:
    """How many items two sequences begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
