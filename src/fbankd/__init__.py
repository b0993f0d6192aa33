from fbankd.local import fbank
