"""Train a small denoiser on points of a ring with Accelerate, and resume from the newest saved state."""

import argparse
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output-dir", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=200)
parser.add_argument("--save-every", type=int, default=20, help="Epochs between saves.")
args = parser.parse_args()

# Without a GPU, Accelerate joins several processes only when it is told to use the CPU.
accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0)
points = nn.functional.normalize(torch.randn(2048, 2))
model = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = DataLoader(TensorDataset(points), batch_size=64, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

saved = sorted(args.output_dir.glob("epoch_*"))
done = int(saved[-1].name.removeprefix("epoch_")) if saved else 0
if saved:
    accelerator.load_state(saved[-1])
    accelerator.print(f"Resumed after epoch {done}")

for epoch in range(done + 1, args.epochs + 1):
    for (clean,) in loader:
        noise = torch.randn_like(clean)
        loss = nn.functional.mse_loss(model(clean + 0.2 * noise), noise)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if epoch % args.save_every == 0:
        accelerator.print(f"Epoch {epoch}: loss {loss.item():.3f}")
        accelerator.save_state(args.output_dir / f"epoch_{epoch:06d}")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            for old in sorted(args.output_dir.glob("epoch_*"))[:-2]:
                shutil.rmtree(old)

accelerator.save_model(model, args.output_dir / "final")
accelerator.end_training()
