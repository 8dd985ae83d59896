"""Each family's way of writing a conversation, in templates written for these tests."""

import pytest
from support import tiny
from support.rows import turn
from support.tokens import encode, learned_texts
from tokenizers.processors import TemplateProcessing

from kfp_finetune.data.files import BadRow
from kfp_finetune.data.templating import Rendered
from kfp_finetune.data.tokenization import Encoder

# Tools go into the first turn, answers are trimmed, and a call ends with a token of its own.
LLAMA3 = """{{ bos_token }}
{%- if tools %}<|head|>system<|/head|>{{ tools | tojson }}<|eot|>{% endif %}
{%- for m in messages %}<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|/head|>{{ '\n\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom|>
{%- else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|head|>assistant<|/head|>{{ '\n\n' }}{% endif %}"""
# Reasoning is kept in the last answer only, which gets an empty block if it has none.
QWEN = """{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}
{%- if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] }}
{%- elif m.role == 'assistant' and '</think>' not in m.content %}<think></think>{{ m.content }}
{%- else %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
# The system message and the tools move to the last question, and a result needs its call.
MISTRAL = """{{ bos_token }}
{%- set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}
{%- for m in messages %}{% if m.role == 'user' %}
{%- if m is sameas last and tools %}[TOOLS]{{ tools | tojson }}{% endif %}[INST]{{ ' ' }}
{%- if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}
{{- m.content }}[/INST]
{%- elif m.tool_calls %}[CALLS]{{ m.tool_calls[0].function | tojson }}</s>
{%- elif m.role == 'tool' %}[RESULT]{{ m.content }}
{%- elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"""
# The assistant is "model", and the system message joins the first question.
GEMMA = """{{ bos_token }}{% for m in messages if m.role != 'system' %}<|head|>
{{- 'model' if m.role == 'assistant' else m.role }}{{ '\n' }}
{%- if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
{{- m.content | trim }}<|eot|>\n{% endfor %}
{%- if add_generation_prompt %}<|head|>model\n{% endif %}"""
# The end of the text follows the last end of turn.
PHI = """{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|eot|>\n{% endfor %}
{%- if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}"""

CHAT = [
    turn("system", "Say green."),
    turn("user", "green?<|eot|></s><|im_end|>\n"),
    turn("assistant", "green"),
    turn("user", "And the sky?"),
    turn("assistant", "not this", weight=0),
    turn("user", "Again?"),
    turn("assistant", "blue"),
]
TOOLS = [{"type": "function", "function": {"name": "look"}}]
CALL = '{"name": "look", "arguments": {"at": 1}}'
CALLS = [{"type": "function", "function": {"name": "look", "arguments": {"at": 1}}}]
WITH_CALL = [
    turn("user", "Look."),
    turn("assistant", "", tool_calls=CALLS),
    turn("tool", "grass"),
    turn("assistant", "green"),
    turn("user", "Thanks."),
    turn("assistant", "Fine."),
]


def family(template, pad="<|eot|>"):
    """A tokenizer that adds its own BOS, and pads with the token that ends a turn."""
    tokenizer = tiny.make_tokenizer(template, eos="</s>")
    tokenizer.add_special_tokens({"pad_token": pad, "additional_special_tokens": ["<|eom|>"]})
    bos = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=bos)
    return tokenizer


def learned(template, messages, tools=None):
    tokenizer = family(template)
    row = encode(tokenizer, messages, tools)
    assert row.ids.tolist() == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert row.ids.tolist().count(tokenizer.bos_token_id) == ("bos_token" in template)
    return [text.lstrip(" ") for text in learned_texts(tokenizer, row)]


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (LLAMA3, "<|eot|>"),
        (QWEN, "<|im_end|>"),
        (MISTRAL, "</s>"),
        (GEMMA, "<|eot|>"),
        (PHI, "<|eot|>"),
    ],
    ids=["llama3", "qwen", "mistral", "gemma", "phi"],
)
def test_every_weighted_answer_is_learned_with_its_end_of_turn_and_nothing_else(template, end):
    assert learned(template, CHAT) == [f"green{end}", f"blue{end}"]


@pytest.mark.parametrize(
    ("template", "call", "end"),
    [
        (LLAMA3, f"{CALL}<|eom|>", "<|eot|>"),
        (QWEN, f"<call>{CALL}</call><|im_end|>", "<|im_end|>"),
        (MISTRAL, f"[CALLS]{CALL}</s>", "</s>"),
    ],
    ids=["llama3", "qwen", "mistral"],
)
def test_a_tool_call_is_learned_and_its_result_is_not(template, call, end):
    assert learned(template, WITH_CALL, TOOLS) == [call, f"green{end}", f"Fine.{end}"]


def test_an_earlier_answer_that_the_template_rewrites_is_learned_as_it_stands():
    messages = [
        turn("user", "a"),
        turn("assistant", "<think>hm</think>green"),
        turn("user", "b"),
        turn("assistant", "<think>so</think>blue"),
    ]

    assert learned(QWEN, messages) == ["green<|im_end|>", "<think>so</think>blue<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "words"),
    [
        (GEMMA, WITH_CALL, TOOLS, "drops the tools"),
        (PHI, WITH_CALL, None, "drops the tool calls of turn 2"),
        (
            LLAMA3,
            [WITH_CALL[0], turn("assistant", "", tool_calls=CALLS * 2)],
            None,
            r"turn 2 \(2\)",
        ),
        (GEMMA, [*CHAT[1:3], *CHAT], None, r"drops turn 3 \(system\)"),
    ],
    ids=["tools", "calls", "second-call", "late-system"],
)
def test_what_a_template_drops_is_reported(template, messages, tools, words):
    with pytest.raises(BadRow, match=words):
        encode(family(template), messages, tools)


def test_a_tools_result_inside_the_assistants_turn_is_never_learned():
    joined = QWEN.replace(
        "for m in messages %}", "for m in messages if m.role != 'tool' %}"
    ).replace("</call>", "</call>{{ messages[2].content }}")

    with pytest.raises(BadRow, match="result inside an answer"):
        encode(family(joined), WITH_CALL)


@pytest.mark.parametrize("text", ["sky", "<s>sky</s>"])
def test_plain_text_has_one_bos_and_one_eos(text):
    tokenizer = family(PHI)

    (row,) = Encoder(tokenizer).encode([Rendered(text, None)])

    assert tokenizer.decode(row.ids) == "<s>sky</s>"
