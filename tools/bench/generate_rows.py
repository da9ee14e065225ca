"""The row for generation. Run as a program, this is transformers' side: it prints the tokens and their milliseconds."""

import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterator
from functools import partial

from rows import Figures, Row, Settings, alternate, run

MODEL = "openai-community/gpt2"
PROMPT = "The lighthouse keeper counted the ships, and"
TOKENS = 128


def generate_with_transformers(folder: str) -> None:
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    greedy = partial(model.generate, **prompt, do_sample=False, pad_token_id=model.config.eos_token_id)
    greedy(max_new_tokens=2)  # its weights are mapped, and read only when they are first used
    started = time.perf_counter()
    tokens = greedy(max_new_tokens=TOKENS)[0, prompt.input_ids.size(1) :].tolist()
    print(json.dumps({"tokens": tokens, "ms": 1000 * (time.perf_counter() - started)}))


def generate_rows(settings: Settings) -> Iterator[Row]:
    if importlib.util.find_spec("transformers") is None:
        print("compare.py: there is no row for generation, since transformers is not installed", file=sys.stderr)
        return
    hub = importlib.import_module("huggingface_hub")
    folder = hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    texts = set()

    def side(*command: object) -> Figures:
        finished = run(settings, command)
        result = finished.json()
        texts.add(tuple(result["tokens"]))
        return {"rate": 1000 * len(result["tokens"]) / result["ms"], "mb": finished.peak_mb}

    flags = ["--prompt", PROMPT, "--tokens", TOKENS, "--temperature", 0, "--threads", settings.threads, "--json"]
    ours, theirs = alternate(
        settings,
        partial(side, settings.ckpt, "generate", folder, *flags),
        partial(side, sys.executable, __file__, folder),
    )
    if len(texts) != 1:
        sys.exit("compare.py: the two sides generated different texts")
    yield Row(
        f"{TOKENS} greedy tokens of GPT-2 124M",
        f"{ours['rate']:.1f} tokens/s, {ours['mb']:,.0f} MB",
        f"transformers: {theirs['rate']:.1f} tokens/s, {theirs['mb']:,.0f} MB",
        f"{ours['rate'] / theirs['rate']:.2f}x the speed, {ours['mb'] / theirs['mb']:.2f}x the memory",
    )


if __name__ == "__main__":
    generate_with_transformers(sys.argv[1])
