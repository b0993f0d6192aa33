"""On-the-fly features for lhotse in several training processes that share one service.

fbankd serve &
torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    examples/lhotse_torchrun.py http://127.0.0.1:8000
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from lhotse import CutSet, Recording
from lhotse.dataset import DynamicCutSampler, OnTheFlyFeatures
from torch.utils.data import DataLoader, Dataset

from fbankd.lhotse import ServiceFbank


class Features(Dataset):
    """With transcripts, pass the same strategy as `K2SpeechRecognitionDataset(input_strategy=...)`."""

    def __init__(self, url: str) -> None:
        self.strategy = OnTheFlyFeatures(ServiceFbank(url=url))

    def __getitem__(self, cuts: CutSet) -> tuple[torch.Tensor, torch.Tensor]:
        return self.strategy(cuts)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("url", help="of fbankd serve")
    dataset = Features(parser.parse_args().url)
    dist.init_process_group("gloo")

    paths = sorted(Path(__file__).with_name("audio").iterdir())
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut() for path in paths).cut_into_windows(1.5)
    sampler = DynamicCutSampler(cuts, max_duration=3)  # it gives each rank its own batches
    for features, frames in DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=2):
        print(f"rank {dist.get_rank()}: features {tuple(features.shape)}, frames {frames.tolist()}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
