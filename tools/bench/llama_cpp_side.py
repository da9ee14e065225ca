"""llama.cpp's side of generation: it converts a Llama to GGUF, or prints greedy tokens and their milliseconds."""

import argparse
import importlib
import json
import time
from pathlib import Path

CONTEXT = 512


def convert(folder: Path, out: Path, kind: str) -> None:
    gguf, torch_files = (importlib.import_module(name) for name in ("gguf", "safetensors.torch"))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary = gguf.BpeVocab(folder)
    tokens, _, types = zip(*vocabulary.all_tokens(), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in torch_files.load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp has a rotary pair's rows side by side
            values = values.reshape(-1, 2, half_head, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(path: Path, prompt: list[int], count: int, threads: int) -> dict[str, object]:
    """Takes each token straight from the logits, so that none of the Python package's sampling is timed."""
    llama_cpp, numpy = (importlib.import_module(name) for name in ("llama_cpp", "numpy"))
    model = llama_cpp.Llama(str(path), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False)

    def greedy(length: int) -> list[int]:
        model.reset()
        tokens: list[int] = []
        while len(tokens) < length:
            model.eval(tokens[-1:] or prompt)
            logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            tokens.append(int(logits.argmax()))
        return tokens

    greedy(2)  # its weights are mapped, and read only when they are first used
    started = time.perf_counter()
    tokens = greedy(count)
    return {"tokens": tokens, "ms": 1000 * (time.perf_counter() - started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--convert", nargs=2, metavar=("FOLDER", "TYPE"))
    parser.add_argument("--prompt", type=json.loads, help="tokens, as a JSON list")
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.convert:
        convert(Path(args.convert[0]), args.gguf, args.convert[1])
    else:
        print(json.dumps(generate(args.gguf, args.prompt, args.tokens, args.threads)))


if __name__ == "__main__":
    main()
