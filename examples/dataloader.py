"""Features from the service in a plain PyTorch DataLoader.

fbankd serve &
python examples/dataloader.py http://127.0.0.1:8000
"""

from __future__ import annotations

import argparse
from pathlib import Path

import soundfile
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import fbankd


class Waveforms(Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> NDArray:
        return soundfile.read(self.paths[index], dtype="int16")[0]  # half the bytes of float32


class Collate:
    """Runs in the loader's workers, so each batch is one request and the trainer never waits for it."""

    def __init__(self, url: str) -> None:
        self.client = fbankd.Client(url)

    def __call__(self, waveforms: list[NDArray]) -> tuple[torch.Tensor, torch.Tensor]:
        features = [torch.from_numpy(one) for one in self.client.fbank_batch(waveforms, sample_rate=16000)]
        return pad_sequence(features, batch_first=True), torch.tensor([len(one) for one in features])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("url", help="of fbankd serve")
    collate = Collate(parser.parse_args().url)
    dataset = Waveforms(Path(__file__).with_name("audio"))
    for features, frames in DataLoader(dataset, batch_size=2, num_workers=2, collate_fn=collate):
        print(f"features {tuple(features.shape)}, frames {frames.tolist()}")


if __name__ == "__main__":
    main()
