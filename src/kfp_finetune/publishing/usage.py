"""The part of a model card that shows how to run the model in Transformers, vLLM and Ollama."""

import json
import re
from typing import Any

from kfp_finetune.records import Result

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank takes."""


def how_to_run(
    result: Result, folder: str, variables: dict[str, Any], *, has_model: bool, has_gguf: bool
) -> str:
    """Return Markdown with commands that are run in the folder of the card."""
    sections = {
        "Transformers": _transformers(result, folder, variables, has_model),
        "vLLM": _vllm(result, folder, has_model),
        "Ollama": _ollama(result, folder, has_model, has_gguf),
    }
    text = "".join(f"### {title}\n\n{body}\n" for title, body in sections.items())
    return f"Run these in the folder of this file.\n\n{text}"


def _transformers(result: Result, folder: str, variables: dict[str, Any], has_model: bool) -> str:
    trust = ", trust_remote_code=True" * bool(result.settings.get("trust_remote_code"))
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f'model = AutoModelForCausalLM.from_pretrained("{folder}"{trust})',
    ]
    if not has_model:  # The adapter's generation config has the stop tokens that it has learned.
        lines = [
            "from peft import PeftModel",
            f"{lines[0]}, GenerationConfig",
            "",
            f'base = AutoModelForCausalLM.from_pretrained("{_base(result)}"{trust})',
            f'base.generation_config = GenerationConfig.from_pretrained("{folder}")',
            f'model = PeftModel.from_pretrained(base, "{folder}")',
        ]
    lines.append(f'tokenizer = AutoTokenizer.from_pretrained("{folder}")')
    if result.settings.get("text_column"):
        lines.append('inputs = tokenizer("The start of a text", return_tensors="pt")')
    else:
        messages = [{"role": "user", "content": "Your question"}]
        if result.settings.get("system_prompt"):
            messages.insert(0, {"role": "system", "content": "The system prompt of the training"})
        given = f", **{variables!r}" if variables else ""
        lines += [
            f"messages = {json.dumps(messages)}",
            "inputs = tokenizer.apply_chat_template(",
            f'    messages, add_generation_prompt=True, return_tensors="pt"{given}',
            ")",
        ]
    lines += [
        "output = model.generate(**inputs, max_new_tokens=256)",
        'answer = output[0, inputs["input_ids"].shape[1] :]',
        "print(tokenizer.decode(answer, skip_special_tokens=True))",
    ]
    return code_block("python", "\n".join(lines))


def _vllm(result: Result, folder: str, has_model: bool) -> str:
    advice = (
        "Send `temperature: 0` to get the answers that were measured. If the context does not fit "
        "the GPU, add `--max-model-len`.\n"
    )
    if has_model:
        command = f"vllm serve {folder} --served-model-name {result.name}"
    elif "dora" in result.settings["method"]:
        return "vLLM does not load DoRA adapters. Train with `export=both`, and serve the model.\n"
    else:
        rank = result.settings["lora_rank"]
        limit = next((each for each in _VLLM_RANKS if each >= rank), rank)
        command = f"vllm serve {_base(result)} --enable-lora --max-lora-rank {limit}"
        command += f" --lora-modules {result.name}={folder}"
    command += " --trust-remote-code" * bool(result.settings.get("trust_remote_code"))
    return f"{code_block('sh', command)}\n{advice}"


def _ollama(result: Result, folder: str, has_model: bool, has_gguf: bool) -> str:
    if not has_model:
        return "Ollama needs a merged model. Train with `export=both` and `gguf=q8_0`.\n"
    name, place = result.name.lower(), "." if has_gguf else "/tmp/exported"
    commands = [f"ollama create {name} -f {place}/gguf/Modelfile", f"ollama run {name}"]
    if not has_gguf:
        export = f"kfp-finetune export --model {folder} --gguf q8_0 --output {place}"
        needed = filter(result.settings.get, ("system_prompt", "template_args"))
        flags = (f" --{name.replace('_', '-')} 'as in the training'" for name in needed)
        commands.insert(0, export + "".join(flags))
    return code_block("sh", "\n".join(commands))


def _base(result: Result) -> str:
    uri = result.inputs["model"].uri
    return uri.removeprefix("hf://") if uri.startswith("hf://") else "BASE_MODEL"


def code_block(language: str, text: str) -> str:
    """Fence a text. It may hold backticks, so the fence must be longer than any run of them."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}\n{fence}\n"
