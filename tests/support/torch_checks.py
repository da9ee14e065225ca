"""Comparing what the command reads with live PyTorch objects. Import it only once torch is known to be there."""

import torch
from support.cli import cat, ckpt, inspect
from support.foreign import by_name, moments


def raw(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(a, b):
    """Equal types and bits, all the way down."""
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.requires_grad, raw(a)) == (b.dtype, b.shape, b.requires_grad, raw(b))
    elif isinstance(a, dict):
        assert a.keys() == b.keys()
        assert getattr(a, "_metadata", None) == getattr(b, "_metadata", None)
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    else:
        assert repr(a) == repr(b)


def assert_paired(path, model, optimizer, rename=lambda name: name):
    """Each parameter of the optimizer has its own weights, group, step and moments in the file."""
    storages = by_name(inspect(path))
    names = {parameter: rename(name) for name, parameter in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            name, state = names[parameter], optimizer.state.get(parameter)
            assert cat(path, name) == raw(parameter)
            assert (storages[name]["group"], storages[name]["step"]) == (number, int(state["step"]) if state else None)
            if state:
                assert moments(path, name) == [raw(state[key].float()) for key in ("exp_avg", "exp_avg_sq")]


def there_and_back(path, target, *flags):
    """The path of what comes back from a .ckpt file."""
    middle, back = path.with_name(path.name + ".ckpt"), path.with_name("back-" + path.name)
    ckpt("convert", path, middle, "--force", *flags)
    ckpt("convert", middle, back, "--to", target, "--force")
    return back
