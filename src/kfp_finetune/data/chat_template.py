"""Applying a chat template, and finding out how it writes an assistant's turn.

Nothing here knows a model family. Each fact comes from a probe: a short conversation whose texts
are markers, so that the rendering shows what the template puts round each of them.
"""

import inspect
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jinja2

from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.errors import ModelError, SettingsError, suggestion

HINT = "chat_template=default can write it"
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError)
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")


def marker(name: object) -> str:
    """Return a word that no template writes, and that no filter or escaping changes."""
    return f"qzxj{name}jxzq"


_QUESTION, _ANSWER, _REASONING, _NEXT = map(marker, ("question", "answer", "reasoning", "next"))
_SYSTEM = Turn("system", "Help.")
_CALL_ID = "a1b2c3d4e"  # Mistral's templates demand nine letters or digits.
_CALL = Turn("assistant", "", ({"name": _ANSWER, "arguments": {}},), links={"ids": [_CALL_ID]})
_RESULT = Turn("tool", _NEXT, links={"tool_call_id": _CALL_ID, "name": _ANSWER})
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {"name": "probe", "description": "A tool.", "parameters": _NO_PARAMETERS}


@dataclass(frozen=True)
class ReasoningTags:
    """The texts before and after a model's reasoning."""

    opening: str
    closing: str

    def split(self, text: str, *, is_open: bool = False) -> tuple[str, str] | None:
        """Split a turn that starts with reasoning into that and the rest. Otherwise return None.

        ``is_open`` says that the prompt ends with the opening tag. Rows that were saved from such
        a model lack it too, so a lone closing tag counts, unless it stands as a word in a sentence.
        """
        opening = self.opening.strip()
        reasoning, closed, rest = text.partition(self.closing.strip())
        is_word = re.match(r"[ \"'`(]", reasoning[-1:]) and not re.match(r"[\w\n]", rest)
        is_mention = not is_open and not self.opens(text) and (is_word or opening in reasoning)
        if not closed or is_mention:
            return None
        return reasoning.lstrip().removeprefix(opening).strip(), rest.lstrip()

    def opens(self, text: str) -> bool:
        """Whether a text starts with the opening tag."""
        return text.lstrip().startswith(self.opening.strip())


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of some texts. With no texts, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatTemplate:
    """A tokenizer's chat template, with the user's ``template_args`` and the model's stop ids."""

    def __init__(
        self, tokenizer: Tokenizer, arguments: Mapping[str, Any], stop_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._arguments = arguments
        added = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items()}
        self._model_stops = {added[id_] for id_ in stop_ids if id_ in added} | {tokenizer.eos_token}
        self._added = any_of(filter(str.strip, {*added.values(), tokenizer.eos_token}))
        self._check_arguments()

    def apply(self, conversation: Conversation, *, prompt: bool = False, **forms: bool) -> str:
        """Render a conversation, with the generation prompt if ``prompt`` is set.

        ``forms`` are options of :func:`as_message`; by default, those that the template needs.

        Raises:
            BadRow: if the template refuses the conversation.
        """
        turns = conversation.turns
        forms = forms or {
            "as_parts": any(turn.reasoning for turn in turns) and self._takes_thinking_parts,
            "text_arguments": any(turn.calls for turn in turns) and self._takes_text_arguments,
        }
        try:
            # As a batch of one, because Transformers cannot tell what an empty list is.
            (text,) = self._tokenizer.apply_chat_template(
                [[as_message(turn, **forms) for turn in conversation.turns]],
                tools=conversation.tools,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._arguments,
            )
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The model's chat template is broken: {error}.") from None
        except _TEMPLATE_ERRORS as error:
            raise BadRow(
                f"the model's chat template refuses the conversation ({error}; {HINT})"
            ) from None
        return str(text)

    def probe(self, *turns: Turn, prompt: bool = False, **forms: bool) -> str:
        """Return what is written after a first question, or nothing if the turns are refused."""
        try:
            written = self.apply(self.probe_conversation(*turns), prompt=prompt, **forms)
        except BadRow:
            return ""
        return written.partition(_QUESTION)[2]

    def probe_conversation(self, *turns: Turn) -> Conversation:
        """Put a question before some turns, and give the conversation a tool if they call one."""
        has_calls = any(turn.calls for turn in turns)
        tools = [{"type": "function", "function": _TOOL}] if has_calls else None
        return Conversation([*self._opening, *turns], tools)

    @cached_property
    def _takes_thinking_parts(self) -> bool:
        """Whether reasoning is written only if it is a part of the content, as by Mistral's."""
        turn = Turn("assistant", _ANSWER, reasoning=_REASONING)
        # A template that expects text would print the list of parts, with its keys.
        as_parts = self.probe(turn, as_parts=True)
        is_written = _REASONING in as_parts and _ANSWER in as_parts and "type" not in as_parts
        return is_written and _REASONING not in self.probe(turn, as_parts=False)

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """Whether a call's arguments are refused as an object, and written as JSON text."""
        as_object, as_text = (self.probe(_CALL, text_arguments=each) for each in (False, True))
        return bool(as_text) and not as_object

    @cached_property
    def _opening(self) -> list[Turn]:
        question = Turn("user", _QUESTION)
        try:
            self.apply(Conversation([question]), prompt=True)
        except BadRow:  # A template may demand a system turn.
            return [_SYSTEM, question]
        return [question]

    @cached_property
    def variables(self) -> set[str]:
        """The words in the template's source, among which are all the variables that it reads."""
        source = self._tokenizer.chat_template
        return set(re.findall(r"\w+", source if isinstance(source, str) else str(source.values())))

    @cached_property
    def prompt_end(self) -> str:
        """The text between a question and the first token that the model generates."""
        return self.probe(prompt=True)

    @cached_property
    def generation_prompt(self) -> str:
        """The end of ``prompt_end`` that ``add_generation_prompt`` adds."""
        return self.prompt_end.removeprefix(self.probe())

    @cached_property
    def header(self) -> str:
        """The start of ``prompt_end`` that also stands before an answer in a whole conversation."""
        length = len(os.path.commonprefix([self.prompt_end, self._plain]))  # noqa: RUF071
        for tag in re.finditer(rf"{self._added.pattern}|</?\w+>", self.prompt_end):
            if tag.start() < length < tag.end():
                length = tag.start()
        return self.prompt_end[:length]

    @cached_property
    def prefill(self) -> str:
        """The rest of ``prompt_end``, which only inference sees. Usually it concerns reasoning."""
        prefill = self.prompt_end.removeprefix(self.header)
        if prefill and self._before_answer.strip() not in ("", self.tags.closing.strip()):
            raise ModelError(
                "The model's chat template starts an answer otherwise than its generation prompt "
                "does, so it is unclear what the model must generate. Set chat_template=default."
            )
        return prefill

    @cached_property
    def tags(self) -> ReasoningTags:
        """The template's own way to mark reasoning, or else ``<think>``."""
        for turn in (Turn("assistant", _ANSWER), _CALL):  # Some write it only before a call.
            written = self.probe(replace(turn, reasoning=_REASONING))
            opening, found, rest = written.removeprefix(self.header).partition(_REASONING)
            if found and THINK.closing.strip() not in rest:
                without = self.probe(turn).removeprefix(self.header).partition(_ANSWER)[0]
                closing = rest.partition(_ANSWER)[0].removesuffix(without)
                if without == opening + closing:  # The tags are written even with nothing inside.
                    closing = "".join(self._tokens_in(closing)[:1])
                if opening.strip() and closing.strip():
                    return ReasoningTags(opening, closing)
        return THINK

    @cached_property
    def takes_think_text(self) -> bool:
        """Whether ``<think>`` text may stay in an answer. Otherwise it must move to its field."""
        written = self.probe(
            Turn("assistant", THINK.opening + _REASONING + THINK.closing + _ANSWER)
        )
        return self.tags is THINK and written.count(THINK.closing.strip()) <= 1

    @cached_property
    def stops(self) -> re.Pattern[str]:
        """Matches the tokens at which generation ends.

        These are the model's own. A base model's often lack the template's end-of-turn tokens,
        which are then added here, and the export gets those that the rows teach.
        """
        stops = set(self._model_stops)
        last = self._tokens_in(self._after_answer)
        earlier = self._tokens_in(self._between_turns)
        # A token that also closes the reasoning would end generation before the answer.
        endings = [token for token in last if token not in self.tags.closing]
        own = next((token for token in last if token in stops), None)
        if endings and not own:
            stops.add(endings[0])
        elif endings and own not in earlier and endings[0] in earlier:
            stops.add(endings[0])  # The model's own token follows only a conversation's last turn.
        if not last and not stops.intersection(earlier[:1]):
            raise ModelError(
                "The model's chat template puts no special token after an answer, so the model "
                "could not learn to stop. Set chat_template=default."
            )
        call = self.probe(_CALL).partition(_ANSWER)[2].rstrip()
        tokens = self._tokens_in(call)
        is_stopped = stops.intersection(tokens + self._tokens_in(self._between_call_and_result)[:1])
        if last and tokens and call.endswith(tokens[-1]) and not is_stopped:
            stops.add(tokens[-1])
        return any_of(stops)

    def stop_from_next_turn(self, *, after_call: bool) -> str | None:
        """Return the stop token that opens the next turn, in templates that close no turn."""
        following = self._between_call_and_result if after_call else self._between_turns
        token = self._added.search(following)
        if not token or not self.stops.fullmatch(token[0]):
            return None
        return following[: token.end()]

    @cached_property
    def control_tokens(self) -> set[str]:
        """The tokens that a row's text must not become: special ones, and those between turns."""
        added = self._tokenizer.added_tokens_decoder.values()
        turns = [Turn("user", _QUESTION), Turn("assistant", _ANSWER), Turn("user", _NEXT)]
        tokens = {token.content for token in added if token.special} | self._model_stops
        for start in ([], [_SYSTEM]):
            try:
                tokens.update(self._tokens_in(self.apply(Conversation(start + turns), prompt=True)))
            except BadRow:
                continue
        return tokens - {THINK.opening.strip(), THINK.closing.strip()}

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the model is already reasoning when it starts to generate after a prompt."""
        return prompt.rstrip().endswith(self.tags.opening.strip())

    def split_reasoning(self, prompt: str, generated: str) -> tuple[str, str] | None:
        """Split a generated text into its finished reasoning and the rest, if it has any."""
        is_open = self.opens_reasoning(prompt)
        # In some templates, the tag that closes the reasoning also stands between two calls.
        if is_open or self.tags is THINK or self.tags.opens(generated):
            return self.tags.split(generated, is_open=is_open)
        return None

    def final_answer(self, prompt: str, generated: str) -> str | None:
        """Remove the reasoning and the template's own text from what a model has generated.

        Returns:
            The answer, or None if the reasoning is never closed.
        """
        generated = generated.removeprefix(self.generation_prompt)  # It may follow a tool's result.
        _, closed, before = self._before_answer.rpartition(self.tags.closing.strip())
        if not closed:
            generated = generated.removeprefix(before)
        if parts := self.split_reasoning(prompt, generated):
            generated = parts[1]
        elif self.opens_reasoning(prompt) or self.tags.opens(generated):
            return None
        after = self.stops.split(self._after_answer)[0]
        return generated.strip().removeprefix(before.strip()).removesuffix(after.strip()).strip()

    @cached_property
    def call_opening(self) -> str:
        """The last characters before a tool's name, or "" if the template writes no calls."""
        before, is_written, _ = self.probe(_CALL).removeprefix(self.header).partition(_ANSWER)
        return before.rpartition(self.tags.closing.strip())[2][-10:].lstrip() if is_written else ""

    def last_question(self, prompt: str) -> str:
        """Extract the last user message from a rendered prompt, or else return the whole prompt."""
        turns = [Turn("user", _QUESTION), Turn("assistant", _ANSWER), Turn("user", _NEXT)]
        try:
            before_first, _, rest = self.apply(Conversation(turns), prompt=True).partition(
                _QUESTION
            )
        except BadRow:
            return prompt
        before_second, _, closing = rest.partition(_ANSWER)[2].partition(_NEXT)
        # A user's header is the common suffix of the texts before the two user messages.
        opening = os.path.commonprefix([before_first[::-1], before_second[::-1]])[::-1]  # noqa: RUF071
        if opening and opening in prompt:
            prompt = prompt.rpartition(opening)[2]
        return prompt.rstrip().removesuffix(closing.rstrip())

    @cached_property
    def _plain(self) -> str:
        return self.probe(Turn("assistant", _ANSWER))

    @property
    def _before_answer(self) -> str:
        return self._plain.removeprefix(self.header).partition(_ANSWER)[0]

    @property
    def _after_answer(self) -> str:
        return self._plain.partition(_ANSWER)[2]

    @cached_property
    def _between_turns(self) -> str:
        written = self.probe(Turn("assistant", _ANSWER), Turn("user", _NEXT), prompt=True)
        return written.partition(_ANSWER)[2].partition(_NEXT)[0]

    @cached_property
    def _between_call_and_result(self) -> str:
        call = self.probe(_CALL).partition(_ANSWER)[2]
        written = self.probe(_CALL, _RESULT, prompt=True).partition(_ANSWER)[2]
        return written[len(call) :].partition(_NEXT)[0] if written.startswith(call) else ""

    def _tokens_in(self, text: str) -> list[str]:
        return self._added.findall(text)

    def _check_arguments(self) -> None:
        ours = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        for name in self._arguments:
            if name in ours or name in self._tokenizer.special_tokens_map:
                raise SettingsError(
                    f"template_args has {name}, which Transformers sets itself. Remove it."
                )
            if name not in self.variables:
                raise SettingsError(
                    f"template_args has {name}, which the model's chat template does not use."
                    + (suggestion(name, self.variables) or " Remove it.")
                )


def as_message(
    turn: Turn, *, as_parts: bool = False, text_arguments: bool = False
) -> dict[str, Any]:
    """Return a turn as chat templates expect it. They differ in their name for the reasoning."""
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning and as_parts:
        thinking = {"type": "thinking", "thinking": turn.reasoning}
        message["content"] = [thinking, {"type": "text", "text": turn.content}]
    elif turn.reasoning:
        message |= dict.fromkeys(_REASONING_FIELDS, turn.reasoning)
    if not turn.calls:
        return message | turn.links
    message["tool_calls"] = []
    for call, id_ in zip(turn.calls, turn.links["ids"], strict=True):
        function = dict(call)
        if text_arguments:
            function["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
        entry = {"type": "function", "function": function}
        message["tool_calls"].append(entry | {"id": id_} if id_ else entry)
    return message
