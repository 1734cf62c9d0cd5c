"""Times a step of the Fashion-MNIST LSTM on one and on two one-thread replicas, in Tenon and in PyTorch.

python tests/bench/replicas.py [tenon | pytorch]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BATCH = 64
WARM_UP = 30
STEPS = 200


def time_tenon(replicas, folder):
    """From the log, and so with the gathering of each batch."""
    settings = [f"replicas={replicas}", f"train.steps={WARM_UP + STEPS}", f"output={folder}/out", "data.validation="]
    command = [ROOT / "build/bin/tenon", "train", ROOT / "configs/fashion_lstm.yaml", "--threads=1"]
    subprocess.run(command + [f"--set={setting}" for setting in settings], check=True, capture_output=True)
    records = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    return statistics.median(BATCH / record["samples_per_second"] for record in records if record["step"] > WARM_UP)


def pytorch_replica(rank, replicas, folder):
    import torch

    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = torch.nn.LSTM(28, 128), torch.nn.Linear(128, 10)

        def forward(self, image):
            _, (last_state, _) = self.lstm(image.transpose(0, 1) / 255)
            return self.head(last_state[0])

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    model = Reader()
    if replicas > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=replicas)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    image = torch.randint(256, (BATCH // replicas, 28, 28), dtype=torch.uint8)
    label = torch.randint(10, (BATCH // replicas,))
    seconds = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(image), label).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    (folder / f"seconds{rank}").write_text(str(statistics.median(seconds[WARM_UP:])))
    if replicas > 1:
        torch.distributed.destroy_process_group()


def time_pytorch(replicas, folder):
    import torch

    torch.multiprocessing.start_processes(pytorch_replica, (replicas, folder), replicas, start_method="fork")
    return float((folder / "seconds0").read_text())


if __name__ == "__main__":
    contenders = {"tenon": time_tenon, "pytorch": time_pytorch}
    for name in sys.argv[1:] or contenders:
        with tempfile.TemporaryDirectory() as scratch:
            one, two = (contenders[name](replicas, Path(scratch)) for replicas in (1, 2))
        print(f"{name}: one replica {one * 1e3:.2f} ms, two {two * 1e3:.2f} ms, {one / two:.2f} times as fast")
