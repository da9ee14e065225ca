"""A training loop that draws on every generator. With KILL_AFTER it dies that many seconds into some step.

loop.py RUN STEPS [KILL_STEP KILL_AFTER]
"""

import os
import random
import signal
import sys
import threading

import ckpt
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

folder, steps = sys.argv[1], int(sys.argv[2])
kill_step, kill_after = (int(sys.argv[3]), float(sys.argv[4])) if len(sys.argv) > 3 else (None, 0)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
rows = data.TensorDataset(torch.randn(70, 5), torch.randn(70, 1))
model = nn.Sequential(nn.Linear(5, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.ReLU(), nn.Linear(32, 1))
for seed in (torch.manual_seed, np.random.seed, random.seed):
    seed(1 + rank)
if ranks > 1:
    model = nn.parallel.DistributedDataParallel(model)
    loader = ckpt.ResumableLoader(data.DataLoader(rows, 5, sampler=data.DistributedSampler(rows)))
else:
    loader = ckpt.ResumableLoader(data.DataLoader(rows, 10, shuffle=True))
groups = [
    {"params": [p for p in model.parameters() if (p.dim() == 2) == flat], "weight_decay": flat / 9} for flat in (0, 1)
]
optimizer = torch.optim.AdamW(groups)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps + 1)
noise = np.random.default_rng(rank)

with ckpt.Run(folder, keep=2) as run:
    objects = {"scheduler": scheduler, "loader": loader, "noise": noise}
    step = run.resume(model, optimizer, **objects)
    while step < steps:
        for inputs, targets in loader:
            jitter = random.random() + np.random.rand() + noise.normal()
            loss = nn.functional.mse_loss(model(inputs + jitter / 10), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            run.log(step, loss=loss)
            if step == kill_step:
                threading.Timer(kill_after, os.kill, [os.getpid(), signal.SIGKILL]).start()
            if step % 2 == 0:
                run.save(step, model, optimizer, **objects)
            if step == steps or run.stop_requested:
                break
if ranks > 1:
    dist.destroy_process_group()
