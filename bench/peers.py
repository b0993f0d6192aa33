"""Each implementation as a function from float32 samples to 80-bin features, imported only when asked for."""

import sys

import numpy as np


def fbankd(rate=16000, **options):
    import fbankd

    return lambda samples: fbankd.fbank(samples, sample_frequency=rate, **options)


def _one_torch_thread():
    import torch

    torch.set_num_threads(1)
    return torch


def lhotse(rate=16000, dither=0.0):
    _one_torch_thread()
    from lhotse import Fbank, FbankConfig

    extractor = Fbank(FbankConfig(sampling_rate=rate, dither=dither))
    return lambda samples: extractor.extract(samples, rate)


def kaldifeat():
    torch = _one_torch_thread()
    import kaldifeat

    options = kaldifeat.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    extractor = kaldifeat.Fbank(options)
    return lambda samples: extractor(torch.from_numpy(samples)).numpy()


def torchaudio():
    torch = _one_torch_thread()
    import torchaudio_peer

    kaldi = torchaudio_peer.load()
    return lambda samples: kaldi.fbank(torch.from_numpy(samples)[None], num_mel_bins=80).numpy()


def kaldi_native_fbank():
    import kaldi_native_fbank as knf

    options = knf.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80

    def extract(samples):
        extractor = knf.OnlineFbank(options)
        extractor.accept_waveform(16000, samples)
        extractor.input_finished()
        return np.stack([extractor.get_frame(frame) for frame in range(extractor.num_frames_ready)])

    return extract


def asrfront():
    from asrfront.sensevoice import fbank_raw

    return fbank_raw


MAKERS = {maker.__name__: maker for maker in (fbankd, asrfront, lhotse, kaldifeat, torchaudio, kaldi_native_fbank)}
KALDI = ["compute-fbank-feats", "--dither=0", "--num-mel-bins=80"]


def installed():
    found = {}
    for name, maker in MAKERS.items():
        try:
            found[name] = maker()
        except ImportError as error:
            print(f"leaving out {name}: {error}", file=sys.stderr)
    return found
