"""Models of transformers as GGUF files, written by llama.cpp's Python package."""

import gguf
import torch

Type = gguf.GGMLQuantizationType


def pair_rows(matrix, head_size):
    """llama.cpp turns neighbouring channels, where transformers turns a head's two halves."""
    halves = torch.arange(len(matrix)).view(-1, head_size).chunk(2, dim=1)
    return matrix[torch.stack(halves, dim=-1).flatten()]


def describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_vocab_size(config.vocab_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    if hasattr(config, "head_dim"):
        writer.add_key_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write_gguf(path, model, kind=Type.F32, more=lambda writer: None):
    """Also rounds the model's matrices as the file has them."""
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.data.t() if ".h." in name and parameter.dim() == 2 else parameter.data
        own = kind if values.dim() == 2 else Type.F32
        interleaved = config.model_type == "llama" and ("q_proj" in name or "k_proj" in name)
        paired = pair_rows(values, config.head_dim) if interleaved else values
        stored = gguf.quantize(paired.numpy().copy(), own)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored, raw_dtype=own)
        values.copy_(torch.tensor(gguf.dequantize(gguf.quantize(values.numpy().copy(), own), own)))
    if config.model_type == "llama" and config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    more(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
