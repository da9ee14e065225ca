"""Small random models of transformers, and comparing them with what the trainer makes of them."""

import copy
import random

import pytest
import torch
import transformers
from support.cli import ckpt
from support.runs import log, train, write_shard

VOCAB, SEQ = 50, 12
TOKENS = random.Random(0).choices(range(VOCAB), k=2 * SEQ + 1)
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 16, "bos_token_id": 3, "eos_token_id": 4}
# A head of 8 then has a pair of channels on each of the scaling's three stretches.
SCALED = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}
SCALED["original_max_position_embeddings"] = 24


def random_model(kind, **options):
    """Every weight is far from its usual start, so that each one shows in the loss."""
    torch.manual_seed(0)
    sizes = SIZES | ({} if kind == "gpt2" else {"intermediate_size": 64})
    sizes |= ({"num_key_value_heads": 2} if kind.startswith("qwen") else {}) | copy.deepcopy(options)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if parameter.dim() == 1 and name.endswith("weight") else 0, 0.3)
    return model.eval()


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def logits(model, tokens=TOKENS, seq=SEQ):
    return model(torch.tensor(tokens[:-1]).view(-1, seq)).logits


def loss(model, tokens=TOKENS, seq=SEQ):
    """In f64, since PyTorch's f32 sum over a large vocabulary would be the largest error in a comparison."""
    rows = logits(model, tokens, seq).flatten(0, 1).double()
    return torch.nn.functional.cross_entropy(rows, torch.tensor(tokens[1:]))


def start(run, *flags, steps=0, **options):
    """Trains on TOKENS, and validates on them."""
    data = write_shard(run.parent / "tokens.bin", TOKENS)
    batches = ["--batch", 2, "--seq", SEQ, "--val-batches", 1, "--val-every", 1, "--sample-every", 0]
    return train(run, "--train", data, "--val", data, *batches, "--steps", steps, *flags, **options)


def assert_same_loss(run, model):
    ours = [line["val_loss"] for line in log(run) if "val_loss" in line][-1]
    assert ours == pytest.approx(loss(model).item(), rel=2e-6)


def export(path):
    folder = path.with_name(path.name + "-hf")
    ckpt("convert", path, folder, "--to", "hf")
    return folder


def assert_comes_back(path, model):
    """The trainer computes the model that is at `path`, and transformers computes the same from its export."""
    run = path.with_name(path.name + "-run")
    start(run, "--init", path)
    assert_same_loss(run, model)
    back = load(export(run))
    assert back.dtype == torch.float32
    assert torch.equal(logits(back), logits(model))
    return back


def refusal(path):
    run = path.with_name(path.name + "-run")
    message = start(run, "--init", path, code=1).stderr
    assert not run.exists()
    return message
