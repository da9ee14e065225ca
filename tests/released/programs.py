"""Programs that follow the manual. A release runs each halfway; a later version must take it to the same end.

Each takes a folder and whether to stop halfway, and returns a Trace. They avoid what PyTorch draws or rounds in another
way on another CPU by more than the last bits: dropout, normal numbers, and gradients that are zero but for rounding.
"""

import argparse
import collections
import functools
import pathlib
import random

import numpy as np
import torch
from released.observe import short
from support.cli import need_module
from support.package import ckpt
from support.torch_checks import raw
from torch import nn


def filled(model, seed):
    """With numbers in which no version of PyTorch has a say."""
    numbers = random.Random(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.tensor([numbers.randint(-31, 31) / 64 for _ in range(weight.numel())]).view_as(weight))
    return model


def network(seed):
    """Two layers of one shape, a tie, buffers, and a weight that gets no gradient."""
    layers = {"embed": nn.Embedding(9, 4), "a": nn.Linear(4, 4), "squash": nn.Tanh()}
    layers |= {"b": nn.Linear(4, 4, bias=False), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 9, bias=False)}
    model = nn.Sequential(collections.OrderedDict(layers))
    model.head.weight = model.embed.weight
    model.unused = nn.Parameter(torch.zeros(2))
    return filled(model, seed)


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens % 9), (tokens * 2 + 1) % 9)


def bits(model, *optimizers):
    """A digest of the weights, the buffers, each weight's rate, and the tensors of its state, all by name."""
    parts = [(name, str(tensor.dtype), raw(tensor)) for name, tensor in model.state_dict().items()]
    names = {weight: name for name, weight in model.named_parameters()}
    for number, optimizer in enumerate(optimizers):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                state = optimizer.state.get(weight, {})
                held = [(key, str(value.dtype), raw(value)) for key, value in state.items() if torch.is_tensor(value)]
                parts.append((f"{number}/{names[weight]}", float(group["lr"]).hex(), sorted(held)))
    return short(ascii(sorted(parts)).encode())


class Trace:
    """The bits at the halfway point, what was drawn after it, and the weights at the end."""

    def __init__(self):
        self.halfway, self.draws, self.end = None, [], None

    def ended(self, model):
        learning = [weight.detach().flatten() for weight in model.parameters() if weight.requires_grad]
        self.end = torch.cat(learning).tolist()
        return self


def one_file(make_optimizers, folder, stop, frozen=True):
    model, trace = network(0 if stop else 1), Trace()
    if not frozen:
        filled(model.embed, 2).requires_grad_(False)
    optimizers = make_optimizers(model)
    each = list(optimizers.values()) if isinstance(optimizers, dict) else optimizers
    given = each[0] if len(each) == 1 else optimizers
    if not stop:
        trace.draws.append(ckpt.load(folder / "model.ckpt", model, given))
        trace.halfway = bits(model, *each)
    for _ in range(3):
        model.zero_grad()
        loss_of(model, torch.arange(8)).backward()
        for optimizer in each:
            optimizer.step()
    if stop:
        ckpt.save(folder / "model.ckpt", model, given, extra={"epoch": 3}, frozen=frozen)
        trace.halfway = bits(model, *each)
    return trace.ended(model)


def adamw_from_last_to_first(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad][::-1]
    groups = [{"params": weights[::2], "lr": 0.02}, {"params": weights[1::2], "weight_decay": 0.5}]
    return [torch.optim.AdamW(groups, 0.01)]


def two_in_a_list(model):
    weights = list(model.parameters())
    return [torch.optim.SGD(weights[:3], 0.1, momentum=0.9), torch.optim.Adam(weights[3:], 0.01, amsgrad=True)]


def five_by_name(model):
    kinds = ("RMSprop", "NAdam", "Adagrad", "Adamax", "Adafactor")
    weights = list(model.parameters())
    return {kind: getattr(torch.optim, kind)(weights[place::5], lr=0.01) for place, kind in enumerate(kinds)}


def run_with_a_loader(folder, stop):
    """It stops in the middle of the second epoch."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0 if stop else 1)
    model, trace = network(0 if stop else 1), Trace()
    [optimizer] = adamw_from_last_to_first(model)
    loader = ckpt.ResumableLoader(torch.utils.data.DataLoader(torch.arange(24), 6, shuffle=True))
    objects = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.875), "loader": loader}
    objects |= {"ours": torch.Generator().manual_seed(int(stop)), "theirs": np.random.default_rng(int(stop))}
    objects |= {"dice": random.Random(int(stop)), "teacher": filled(nn.Linear(2, 2), int(stop))}
    with ckpt.Run(folder / "run", keep=1) as run:
        step = run.resume(model, optimizer, **objects)
        trace.halfway = bits(model, optimizer)
        trace.draws += [step, run.extra, objects["teacher"].weight.tolist()]
        while loader.epoch < 3:
            for batch in loader:
                numbers = [
                    torch.randint(99, ()),
                    torch.randint(99, (), generator=objects["ours"]),
                    random.random() * 99,
                ]
                numbers += [np.random.randint(99), objects["theirs"].random() * 99, objects["dice"].random() * 99]
                trace.draws.append([*batch.tolist(), *map(int, numbers)])
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                objects["scheduler"].step()
                step += 1
                run.log(step, first=int(batch[0]))
                if step % 3 == 0:
                    run.save(step, model, optimizer, extra={"best": step / 8}, **objects)
                if stop and step == 6:
                    trace.halfway = bits(model, optimizer)
                    return trace
    trace.draws.append((folder / "run/log.jsonl").read_text())
    return trace.ended(model)


def llama(seed, **options):
    transformers = need_module("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **options)
    return filled(transformers.LlamaForCausalLM(config), seed)


def trainer_of(kind, model, folder, **options):
    numbers = random.Random(0)
    rows = [torch.tensor([int(numbers.random() * 16) for _ in range(8)]) for _ in range(20)]
    options |= {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = need_module("transformers").TrainingArguments(str(folder), learning_rate=0.01, **options)
    return kind(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])


def hugging_face(folder, stop, lora=False):
    transformers = need_module("transformers")
    from ckpt.transformers import Trainer

    model, trace = llama(0 if stop or lora else 1), Trace()
    if lora:
        peft = need_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        filled(nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad), int(stop))

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if not stop:
                trace.halfway = trace.halfway or bits(model, optimizer)
                trace.draws.append(state.global_step)

        def on_step_end(self, args, state, control, optimizer, **_):
            if stop and state.global_step == 7:
                trace.halfway = bits(model, optimizer)
                control.should_training_stop = True

    trainer = trainer_of(Trainer, model, folder / "run", max_steps=12, save_steps=7)
    trainer.add_callback(Watch())
    trainer.train()
    return trace.ended(model)


def lightning_task(folder, stop):
    lightning, trace = need_module("lightning"), Trace()
    from ckpt.lightning import CheckpointIO

    class Task(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(seed)

        def training_step(self, tokens):
            trace.halfway = trace.halfway or bits(self, *self.trainer.optimizers)
            trace.draws.append([self.current_epoch, self.global_step])
            return loss_of(self.net, tokens)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    # Its ModelCheckpoint would store the folder's absolute path.
    trainer = lightning.Trainer(
        plugins=[CheckpointIO()], enable_checkpointing=False, max_epochs=2 if stop else 4, **quiet
    )
    task, path = Task(0 if stop else 1), folder / "last.ckpt"
    trainer.fit(task, torch.utils.data.DataLoader(torch.arange(12), 6), ckpt_path=None if stop else path)
    if stop:
        trainer.save_checkpoint(path, weights_only=False)
        trace.halfway = bits(task, *trainer.optimizers)
    return trace.ended(task)


PROGRAMS = {
    "adamw": functools.partial(one_file, adamw_from_last_to_first),
    "without_the_base": functools.partial(one_file, adamw_from_last_to_first, frozen=False),
    "two_in_a_list": functools.partial(one_file, two_in_a_list),
    "five_by_name": functools.partial(one_file, five_by_name),
    "loader": run_with_a_loader,
    "trainer": hugging_face,
    "trainer_lora": functools.partial(hugging_face, lora=True),
    "lightning": lightning_task,
}


def every_type():
    """A tree with every type that can be stored."""
    floats = ("float64", "float32", "float16", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2")
    floats += ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
    whole = [f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)]
    grid = torch.arange(24.0).view(1, 2, 3, 4)
    numbers = [*whole, "bool", "float16", "float32", "float64", "complex64", "complex128"]
    return {
        "scalars": [None, True, -7, 10**30, 0.1, -0.0, float("inf"), float("nan"), 1 - 2j, "naïve 重み\n\0", b"\0\xff"],
        "sequences": (bytearray(b"ab"), range(1, 9, 2), {3, 1}, frozenset("a"), collections.deque([1, (2,)], 5), []),
        "maps": [
            {1: "one", "1": "text"},
            {(1, 2): None, None: 0.5},
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
        ],
        "others": [pathlib.Path("data/a.txt"), argparse.Namespace(lr=0.1, name="a")],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), nn.Parameter(grid[0, 0] / 2)],
        "dtypes": {name: torch.tensor([1, 2, 4]).to(getattr(torch, name)) for name in (*floats, *whole, "bool")},
        "views": [grid, grid, grid[0, 1].t(), grid.to(memory_format=torch.channels_last), grid[0, 0, 0, 1], grid[:0]],
        "arrays": {name: np.arange(4).reshape(2, 2).astype(name) for name in numbers},
        "numpy_scalars": [np.dtype(name).type(1) for name in numbers],
        "state_dict": network(0).state_dict(),
    }
