"""The rows for generation. Run as a program, this is transformers' side: it prints its tokens and their time."""

import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from rows import Figures, Row, Settings, alternate, run

PROMPT = "The lighthouse keeper counted the ships, and"
TOKENS = 128
GGUF_TYPES = ("F16", "BF16")


def generate_with_transformers(folder: str) -> None:
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    greedy = partial(model.generate, **prompt, do_sample=False, pad_token_id=model.config.eos_token_id)
    greedy(max_new_tokens=2)  # its weights are mapped, and read only when they are first used
    started = time.perf_counter()
    tokens = greedy(max_new_tokens=TOKENS)[0, prompt.input_ids.size(1) :].tolist()
    print(json.dumps({"tokens": tokens, "ms": 1000 * (time.perf_counter() - started)}))


def download(model: str) -> str:
    hub = importlib.import_module("huggingface_hub")
    return str(hub.snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))


def our_command(settings: Settings, folder: str) -> list[object]:
    flags = ["--prompt", PROMPT, "--tokens", TOKENS, "--temperature", 0, "--no-stop", "--threads", settings.threads]
    return [settings.ckpt, "generate", folder, *flags, "--json"]


def race(settings: Settings, *commands: Sequence[object]) -> tuple[list[Figures], list[list[int]]]:
    """The figures of each side, and its tokens."""
    texts: dict[int, list[int]] = {}

    def side(place: int) -> Figures:
        finished = run(settings, commands[place])
        result = finished.json()
        texts[place] = result["tokens"]
        return {"rate": 1000 * len(result["tokens"]) / result["ms"], "mb": finished.peak_mb}

    return alternate(settings, *(partial(side, place) for place in range(len(commands)))), list(texts.values())


def row_of(model: str, ours: Figures, peer: str, theirs: Figures) -> Row:
    return Row(
        f"{TOKENS} greedy tokens of {model}",
        f"{ours['rate']:.1f} tokens/s, {ours['mb']:,.0f} MB",
        f"{peer}: {theirs['rate']:.1f} tokens/s, {theirs['mb']:,.0f} MB",
        f"{ours['rate'] / theirs['rate']:.2f}x the speed, {ours['mb'] / theirs['mb']:.2f}x the memory",
    )


def beside_transformers(settings: Settings) -> Row:
    folder = download("openai-community/gpt2")
    (ours, theirs), texts = race(settings, our_command(settings, folder), [sys.executable, __file__, folder])
    if texts[0] != texts[1]:
        sys.exit("compare.py: the two sides generated different texts")
    return row_of("GPT-2 124M, f32", ours, "transformers", theirs)


def beside_llama_cpp(settings: Settings) -> Row:
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    commands = [our_command(settings, folder)]
    prompt = run(settings, commands[0]).json()["prompt_tokens"]
    for kind in GGUF_TYPES:
        side = [sys.executable, Path(__file__).with_name("llama_cpp_side.py"), settings.scratch / f"{kind}.gguf"]
        run(settings, [*side, "--convert", folder, kind])
        commands.append([*side, "--prompt", prompt, "--tokens", TOKENS, "--threads", settings.threads])
    (ours, *theirs), texts = race(settings, *commands)
    # llama.cpp rounds its activations to 16 bits too, so in the end its text goes another way.
    if any(text[:8] != texts[0][:8] for text in texts):
        sys.exit("compare.py: the sides' texts differ from the start")
    kind, fastest = max(zip(GGUF_TYPES, theirs, strict=True), key=lambda pair: pair[1]["rate"])
    return row_of("SmolLM2 135M, bf16", ours, f"llama.cpp, {kind.lower()}", fastest)


def generate_rows(settings: Settings) -> Iterator[Row]:
    for package, make_row in (("transformers", beside_transformers), ("llama_cpp", beside_llama_cpp)):
        if importlib.util.find_spec(package) is None:
            print(f"compare.py: a row for generation is left out, since {package} is not installed", file=sys.stderr)
        else:
            yield make_row(settings)


if __name__ == "__main__":
    generate_with_transformers(sys.argv[1])
