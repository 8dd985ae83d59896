"""What a model must generate for one assistant's turn, after the prompt that inference gives it.

That is what the template writes after its generation prompt when the turn is the last one, up to
and with the first stop token. Two habits of templates need more than that. Some end their prompt
with a prefill, such as ``<think>``, that they do not write in a finished turn. And some never
write reasoning, although the model generates it.
"""

import dataclasses
import functools
import re

from kfp_finetune.data.chat_template import HINT, THINK, ChatTemplate, marker
from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files.source import BadRow, TemplateDrops

_EMPTY_REASONING = re.compile(r"^\s*<think>\s*</think>\s*")


class Completions:
    """Works out completions under one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._lost_part = functools.lru_cache(64)(self._find_lost_part)

    def of_last_turn(self, conversation: Conversation, prompt: str) -> str:
        """Return the completion of a conversation's last turn, given that turn's prompt.

        Raises:
            BadRow: if the model could not generate the whole turn and then stop.
        """
        turn, number = conversation.turns[-1], len(conversation.turns)
        completion = self._through_stop(conversation, prompt)
        reasoning, answer = self.parts(turn)
        if lost := self._lost_part(bool(reasoning), bool(answer.strip()), len(turn.calls)):
            raise TemplateDrops(f"the model's chat template drops {lost.format(number)} ({HINT})")
        if answer.strip() not in completion and _squeezed(answer) not in _squeezed(completion):
            raise BadRow(f"the model's chat template changes the text of turn {number} ({HINT})")
        return completion

    def parts(self, turn: Turn) -> tuple[str, str]:
        """Return an assistant's reasoning and answer, wherever the reasoning stands.

        Raises:
            BadRow: if the reasoning is cut off, or if there are two that differ.
        """
        reasoning = turn.reasoning.strip()
        for tags in (THINK, self._template.tags):
            inline = tags.split(turn.content)
            if tags.opens(turn.content) and not inline:
                raise BadRow("the reasoning of an answer is never closed")
            if inline and not reasoning:
                return inline
            if inline and tags.opens(turn.content):
                if inline[0] not in ("", reasoning):
                    raise BadRow("an answer has one reasoning in a field and another in its text")
                return reasoning, inline[1]
        return reasoning, turn.content

    def _through_stop(self, conversation: Conversation, prompt: str) -> str:
        text = self._generated(conversation, prompt)
        if stop := self._template.stops.search(text):
            return text[: stop.end()]
        has_calls = bool(conversation.turns[-1].calls)
        if ending := self._template.stop_from_next_turn(after_call=has_calls):
            return text + ending
        raise BadRow(
            f"the model's chat template ends turn {len(conversation.turns)} with no token that "
            f"stops the model ({HINT})"
        )

    def _generated(self, conversation: Conversation, prompt: str) -> str:
        """Return the last turn from the end of the prompt on, with its reasoning."""
        template, turn = self._template, conversation.turns[-1]
        tags, closing = template.tags, template.tags.closing.strip()
        reasoning, answer = self.parts(turn)
        is_open, is_closed = template.opens_reasoning(prompt), prompt.rstrip().endswith(closing)

        # The template may write the reasoning itself, as the row has it or from a field.
        plain = dataclasses.replace(turn, content=answer, reasoning="")
        forms = (turn, dataclasses.replace(plain, reasoning=reasoning)) if reasoning else ()
        for form in forms:
            text, follows_prompt = self._written(conversation, form, prompt)
            thought = text.rpartition(closing)[0]
            is_opened_twice = is_open and tags.opens(thought)
            if follows_prompt and reasoning in thought and not is_opened_twice:
                return text
        # An empty pair of tags in the row stays, unless the prompt has begun one.
        is_verbatim = not (reasoning or is_open or is_closed or template.prefill)
        text, follows_prompt = self._written(conversation, turn if is_verbatim else plain, prompt)
        if not text:
            raise BadRow(
                f"the model's chat template does not write turn {len(conversation.turns)} after "
                f"its generation prompt ({HINT})"
            )
        if is_open:
            return reasoning + (text if text.lstrip().startswith(closing) else tags.closing + text)
        if not reasoning:
            return text.removeprefix(closing) if is_closed else text
        if not follows_prompt or is_closed:
            switch = "enable_thinking" if "enable_thinking" in template.variables else "thinking"
            fix = f"template_args={switch}=true" if switch in template.variables else ""
            raise BadRow(
                f"turn {len(conversation.turns)} has reasoning, but the model's generation prompt "
                f"turns reasoning off (set {fix or 'chat_template=default'}, or remove it)"
            )
        if text.startswith("<think></think>"):  # This template puts no line breaks round it.
            return text.replace("</think>", f"{reasoning}</think>", 1)
        return tags.opening + reasoning + tags.closing + _EMPTY_REASONING.sub("", text).lstrip()

    def _written(self, conversation: Conversation, turn: Turn, prompt: str) -> tuple[str, bool]:
        """Render a turn in the last one's place.

        Returns:
            The turn's text, and whether that directly follows the prompt and not just its header.
            The text is empty if it follows neither.
        """
        template = self._template
        whole = template.apply(Conversation([*conversation.turns[:-1], turn], conversation.tools))
        if whole.startswith(prompt):
            return whole[len(prompt) :], True
        for prefill in (template.prefill, template.tags.opening):
            if whole.startswith(header := prompt.removesuffix(prefill)):
                return whole[len(header) :], False
        # The earlier turns are written otherwise once this one follows. Render it by itself.
        if prompt.endswith(template.generation_prompt) and (alone := template.probe(turn)):
            for start in (template.prompt_end, template.header):
                if alone.startswith(start):
                    return alone[len(start) :], start == template.prompt_end
        return "", False

    def _find_lost_part(self, has_reasoning: bool, has_answer: bool, call_count: int) -> str | None:
        """Name the part of such a turn that is missing from its completion, if there is one."""
        calls = tuple(
            {"name": marker(f"name{i}"), "arguments": {"key": marker(f"value{i}")}}
            for i in range(call_count)
        )
        turn = Turn(
            "assistant",
            marker("answer") if has_answer else "",
            calls,
            links={"ids": [f"{i:09}" for i in range(call_count)]} if calls else {},
            reasoning=marker("reasoning") if has_reasoning else "",
        )
        conversation = self._template.probe_conversation(turn)
        earlier = Conversation(conversation.turns[:-1], conversation.tools)
        text = self._through_stop(conversation, self._template.apply(earlier, prompt=True))
        parts = {turn.reasoning: "the reasoning of turn {}", turn.content: "turn {} (assistant)"}
        for i in range(call_count):
            lost = f"the tool calls of turn {{}} ({i + 1})"
            parts |= {marker(f"name{i}"): lost, marker(f"value{i}"): lost}
        return next((name for part, name in parts.items() if part not in text), None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
