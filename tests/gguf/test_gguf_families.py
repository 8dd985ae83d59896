"""Each family's file, in llama-server and in Ollama, against plain Transformers."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.families import LLAMA3_ROPE, LONG_ROPE
from support.llama import llama_server, ollama, post
from support.vocabularies import tokenizer_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from kfp_finetune.gguf import export_gguf
from kfp_finetune.records import Gguf
from kfp_finetune.settings import GgufSettings

pytestmark = pytest.mark.usefixtures("llama_cpp")

SHAPE = {"vocab_size": 608, "hidden_size": 128, "intermediate_size": 96, "initializer_range": 0.1}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LOCAL_AND_GLOBAL = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
}
# The tokenizer's kind, the template and their options, then the model's type and options.
FAMILIES = {
    "Llama 2": (("always", "mistral", {}), "llama", {"attention_bias": True, "shard_size": "1MB"}),
    "Llama 3": (
        ("llama3", "llama3_1", {}),
        "llama",
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}, "tie_word_embeddings": True},
    ),
    "Mistral": (("first", "mistral_v2", {}), "mistral", {"head_dim": 64}),
    "Mistral Nemo": (("tekken", "mistral_v3", {}), "mistral", {"sliding_window": None}),
    "Qwen2": (
        ("qwen", "qwen2_5", {"bos": False}),
        "qwen2",
        {"rope_parameters": YARN | {"rope_theta": 1e4}},
    ),
    "Qwen3": (("qwen", "qwen3", {"bos": False}), "qwen3", {"head_dim": 64}),
    "Gemma": (("never", "gemma", {}), "gemma", {"head_dim": 64}),
    "Gemma 2": (
        ("never", "gemma", {}),
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "Gemma 3": (
        ("never", "gemma3", {}),
        "gemma3_text",
        # Ollama's window has one token more than Transformers', which a tiny one would show.
        GEMMA
        | {"num_hidden_layers": 6, "rope_parameters": LOCAL_AND_GLOBAL, "sliding_window": 512},
    ),
    "Phi-2": (("gpt2", "smollm2", {"bos": False}), "phi", {"num_key_value_heads": 4}),
    "Phi-3": (("always", "phi3", {"strips": True}), "phi3", {"sliding_window": 300}),
    "Phi-4": (("phi4", "phi4", {"bos": False}), "phi3", {}),
    "Phi-4 mini": (
        ("o200k", "phi4_mini", {"bos": False}),
        "phi3",
        {
            "rope_parameters": LONG_ROPE
            | {"short_factor": [1 + n / 8 for n in range(12)], "long_factor": [9.0] * 12},
            "original_max_position_embeddings": 512,
            "tie_word_embeddings": True,
        },
    ),
}
QUESTION = {
    "role": "user",
    "content": "It's my bike's 12345th puncture!\n\n  PayPal, caf\xe9 \u4f60?",
}
ANSWER = {"role": "assistant", "content": "Bring it in."}
LAST = {"role": "user", "content": "When? \n"}
SYSTEM = {"role": "system", "content": "You work in a bike shop."}
NEW_TOKENS = 6


def make(folder, family):
    (kind, template, options), model_type, shape = FAMILIES[family]
    tokenizer = tokenizer_of(kind, template, **options)
    tiny.make_model(folder, tokenizer=tokenizer, model_type=model_type, **SHAPE | shape)
    # The servers give no probabilities at a token that ends within a character, so none may win.
    texts = tokenizer.batch_decode([[number] for number in range(SHAPE["vocab_size"])])
    is_word = torch.tensor([text.isascii() and text.strip().isalnum() for text in texts])
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        for name in filter(re.compile(r".*(lm_head|embed_tokens)\.weight").fullmatch, tensors):
            tensors[name][~is_word] *= 0.2
        save_file(tensors, path, {"format": "pt"})
    return folder


def exported(model, kind="f16"):
    return export_gguf(model, GgufSettings(gguf=kind)) / "gguf"


def reference(model, messages, **variables):
    """The prompt's ids, and the log-probabilities of the tokens after it."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    network = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    with torch.no_grad():
        logits = network(torch.tensor([ids["input_ids"]])).logits[0, -1]
    return ids["input_ids"], logits.log_softmax(-1)


def conversations(family):
    has_system = FAMILIES[family][0][1] not in ("gemma", "mistral", "mistral_v3")
    greeted = [[SYSTEM, ANSWER, QUESTION]] * family.startswith(("Llama 3", "Qwen", "Phi"))
    return [[QUESTION], [*[SYSTEM] * has_system, QUESTION, ANSWER, LAST], *greeted]


def served_ids(client, messages):
    prompt = post(client, "/apply-template", messages=messages)["prompt"]
    return post(client, "/tokenize", content=prompt, add_special=True)["tokens"]


@pytest.fixture(scope="module")
def ollama_server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.parametrize("family", FAMILIES)
def test_both_servers_give_the_tokens_and_probabilities_of_transformers(
    tmp_path, family, ollama_server
):
    model = make(tmp_path, family)
    folder = exported(model)
    ollama_server.create(folder)

    with llama_server(folder) as client:
        for messages in conversations(family):
            ids, expected = reference(model, messages)
            best = expected.topk(5).values.tolist()

            assert served_ids(client, messages) == ids
            (step,) = post(client, "/completion", prompt=ids, n_predict=1, n_probs=5)[
                "completion_probabilities"
            ]
            assert step["id"] == expected.argmax()  # It is greedy without being asked to.
            likeliest = {each["id"]: each["logprob"] for each in step["top_logprobs"]}
            assert likeliest == pytest.approx({n: expected[n].item() for n in likeliest}, abs=0.02)

            reply = ollama_server.chat(messages, NEW_TOKENS, logprobs=True, top_logprobs=5)
            assert reply["prompt_eval_count"] == len(ids)
            found = [each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]]
            assert found == pytest.approx(best, abs=0.02)


def test_the_system_prompt_and_the_variables_are_built_in_as_text(tmp_path, ollama_server):
    model = make(tmp_path, "Qwen3")
    prompt = 'Say """ {{ .Prompt }} {% raw %} \\n \\ "no"\r\n\t\xa0\u200d\U0001f6b2 %} #} '
    (model / "system_prompt.txt").write_bytes(prompt.encode())
    variables = {"enable_thinking": False}
    notes = {"system_prompt_file": "system_prompt.txt", "chat_template_kwargs": variables}
    (model / "serving.json").write_text(json.dumps(notes))
    tokenizer = AutoTokenizer.from_pretrained(model)

    folder = exported(model)

    ollama_server.create(folder)
    with llama_server(folder) as client:
        for sent, first in (([], SYSTEM | {"content": prompt}), ([SYSTEM], SYSTEM)):
            ids, _ = reference(model, [first, QUESTION], **variables)
            assert served_ids(client, [*sent, QUESTION]) == ids
            assert ollama_server.prompt([*sent, QUESTION]) == tokenizer.decode(ids)


def test_a_system_prompt_loses_the_whitespace_that_its_special_tokens_swallow(tmp_path):
    tokenizer = tokenizer_of("phi4", "phi4", bos=False, lstrip=True)
    model = tiny.make_model(tmp_path, tokenizer=tokenizer, **SHAPE)
    prompts = {"system_prompt": " Be brief.\n"}

    folder = export_gguf(model, GgufSettings(gguf="f16"), prompts=prompts) / "gguf"

    ids, _ = reference(model, [SYSTEM | {"content": prompts["system_prompt"]}, QUESTION])
    with llama_server(folder) as client:
        assert served_ids(client, [QUESTION]) == ids


@pytest.mark.parametrize(("kind", "bits"), [("bf16", 16), ("q8_0", 8.5), ("Q4_K_M", 4.9)])
def test_a_quantised_file_is_smaller_and_near_the_model(tmp_path, kind, bits):
    shape = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.03}
    model = tiny.make_model(tmp_path, **shape)
    weights = sum(each.numel() for each in AutoModelForCausalLM.from_pretrained(model).parameters())
    ids, expected = reference(model, [QUESTION])

    folder = exported(model, kind)

    assert sorted(p.name for p in folder.iterdir()) == ["Modelfile", f"model-{kind.lower()}.gguf"]
    assert 8 * Gguf.read(folder.parent).size / weights == pytest.approx(bits, abs=0.4)
    with llama_server(folder) as client:
        request = {"prompt": ids, "n_predict": 1, "n_probs": 320, "grammar": 'root ::= "a"'}
        (step,) = post(client, "/completion", **request)["completion_probabilities"]
    found = [(each["logprob"], expected[each["id"]].item()) for each in step["top_logprobs"]]
    assert sum(math.exp(theirs) * (theirs - ours) for ours, theirs in found) < 0.01
